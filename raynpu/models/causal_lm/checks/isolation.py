"""Keeps the documents of a packed batch from seeing each other, and refuses a model in which they would.

Every model gets positions that restart in each document, from which transformers builds a mask. A model that uses
raynpu's attention also gets the documents' ends, and needs no mask. Layers of linear attention get both.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from raynpu.errors import InputError
from raynpu.models.causal_lm.checks.causality import Restore, trial_weights
from raynpu.models.causal_lm.checks.patches import has_own_attention, patched_code
from raynpu.models.causal_lm.fused import linear_attention
from raynpu.models.causal_lm.fused.apply_kernels import is_known_family
from raynpu.models.causal_lm.fused.attention import DOCUMENTS, Documents, takes_documents
from raynpu.models.causal_lm.fused.experts import expert_stacks
from raynpu.models.causal_lm.fused.loss_head import logits_of
from raynpu.models.changes import has_hooks, runs_code_of

_SETTING = "data.document_mask=true and data.format=chat keep documents apart"
# Other kinds of layer go by a token's place in its row, which a trial on a few tokens might not show.
_KINDS_OF_LAYER = {"full_attention", "sliding_attention", "attention"}
# The lengths of the trial's two documents, and the share of the largest output by which rounding may move the others.
_FIRST = 5
_SECOND = 7
_TOLERANCE = 1e-3
# A stand-in of more elements than this has overlapping rows.
_LARGEST_STAND_IN = 1 << 28

_innermost: ContextVar[Documents | None] = ContextVar("documents", default=None)


@contextmanager
def isolating(model: nn.Module, positions: Tensor, document_ends: np.ndarray) -> Iterator[None]:
    """Makes each call of the model on this batch attend within documents only. Of nested uses the innermost counts."""
    documents = Documents(tuple(document_ends.tolist()))
    with ExitStack() as stack:
        stack.callback(_innermost.reset, _innermost.set(documents))
        # Each may be called directly: the model, its body, or a teacher that it holds.
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                hook = partial(_isolate_call, positions, documents, linear_attention.take_restarts(module))
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
        yield


@torch.compiler.disable
def _isolate_call(
    positions: Tensor,
    documents: Documents,
    has_linear_attention: bool,
    module: PreTrainedModel,
    arguments: tuple[Tensor, ...],
    keywords: dict[str, Any],
) -> tuple[tuple[Tensor, ...], dict[str, Any]] | None:
    if _innermost.get() is not documents:
        return None
    if len(arguments) > 1:
        names = list(inspect.signature(module.forward).parameters)
        arguments, keywords = arguments[:1], dict(zip(names[1:], arguments[1:], strict=False)) | keywords
    if conflict := _conflict(positions, arguments, keywords):
        raise InputError(f"{_SETTING}, so the model cannot be called with {conflict}.")
    # With a cache or a mask, even one of all ones, transformers would overlook that the positions start anew.
    keywords = keywords | {"position_ids": positions, "use_cache": False, "attention_mask": None}
    if has_linear_attention:
        keywords[linear_attention.RESTARTS] = linear_attention.Restarts(positions, documents.ends)
    return arguments, keywords | ({DOCUMENTS: documents} if takes_documents(module) else {})


def _conflict(positions: Tensor, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> str | None:
    """Describes the argument that rules out isolating the documents, or returns None.

    Only a call with its own mask or positions waits for the device here.
    """
    for tokens in (*arguments, keywords.get("input_ids"), keywords.get("inputs_embeds")):
        if tokens is not None and tokens.shape[:2] != positions.shape:
            return f"tokens of the shape {list(tokens.shape[:2])}, where the batch has {list(positions.shape)}"
    mask = keywords.get("attention_mask")
    own_positions = keywords.get("position_ids")
    if mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2 and mask.all()):
        return "an attention_mask of its own. Leave that out"
    if own_positions is not None and own_positions is not positions and not own_positions.equal(positions):
        return 'other position_ids than batch["positions"]. Leave them out'
    if any(keywords.get(name) is not None for name in ("cache", "past_key_values")):
        return "a cache"
    return None


def check_isolation(meta_model: nn.Module, fault: str | None, longest: int | None = None) -> None:
    """Refuses a model in which a packed document, of at most `longest` tokens, would not give what it gives alone.

    `fault` is what `packing_fault` has found.
    """
    if fault:
        raise InputError(f"{_SETTING}, and {fault}.")
    for part in _language_models(meta_model).values():
        if reason := _fault_in_rope(part.config, longest):
            raise InputError(f"{_SETTING}, and {_cannot(part, reason)}.")


def packing_fault(meta_model: nn.Module, restore: Restore, vocabulary: int) -> str | None:
    """Returns why the documents of a row would meet in this model, or None if they stay apart."""
    if not isinstance(meta_model, PreTrainedModel):
        return f"packing works in a model of transformers only, unlike {type(meta_model).__name__}"
    held = _language_models(meta_model)
    for part in held.values():
        if reason := _fault_in_layers(part):
            return _cannot(part, reason)
    if all(is_known_family(part) and _is_unchanged(part) for part in held.values()):
        return None
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = restore(_stand_ins(meta_model)).requires_grad_(False)
        for name, part in held.items():
            if reason := _fault_in_trial(model.get_submodule(name), vocabulary):
                return _cannot(part, reason)
    return None


def _language_models(model: nn.Module) -> dict[str, PreTrainedModel]:
    """Returns the model and the language models that it holds, such as a teacher, by their names in it."""
    return {name: part for name, part in model.named_modules() if not name or _is_language_model(part)}


def _is_language_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and isinstance(module, GenerationMixin)


def _is_unchanged(model: PreTrainedModel) -> bool:
    """Whether all of the model's code is the family's own or torch's."""
    family = type(model.base_model).forward.__module__
    packages = (family, "transformers.activations", "transformers.pytorch_utils", "torch.")
    is_stock = all(runs_code_of(module, packages) and not has_hooks(module) for module in model.modules())
    # A convolution of torch's own could stand where a linear layer did.
    convolutions = [layer.get_parameter("conv1d.weight") for layer in linear_attention.delta_layers(model)]
    others = set(model.parameters()).difference(expert_stacks(model), convolutions)
    has_matrices_only = all(weight.ndim <= 2 for weight in others)
    return is_stock and has_matrices_only and not has_own_attention(model) and not patched_code(model)


def _fault_in_layers(model: PreTrainedModel) -> str | None:
    """Returns why the kinds of the model's layers rule out isolating documents, or None."""
    config = model.config
    others = set(getattr(config, "layer_types", None) or ()) - _KINDS_OF_LAYER
    if (layers := linear_attention.delta_layers(model)) and all(map(linear_attention.restarts_at_documents, layers)):
        others.discard("linear_attention")
    if others:
        return f"its {min(others)} layers do not start anew in each document"
    if getattr(config, "attn_temperature_tuning", False):
        return "model.config.attn_temperature_tuning goes by a token's place in its row"
    return None


def _fault_in_rope(config: PreTrainedConfig, longest: int | None) -> str | None:
    """Returns why a document's rotary angles would depend on its row's length, as they would alone in a padded row."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            short = each["original_max_position_embeddings"]
            if (longest or config.max_position_embeddings) > short:
                return f"with data.seq_len above {short}, longrope turns all documents by the length of the longest"
    return None


def _fault_in_trial(model: PreTrainedModel, vocabulary: int) -> str | None:
    """Runs a document alone and after another one. Returns why the model fails that trial, or None."""
    tokens = (torch.arange(_FIRST + _SECOND)[None] + 10) % vocabulary
    positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)])[None]
    try:
        alone = _outputs(model, tokens[:, _FIRST:])
        with isolating(model, positions, np.array([_FIRST, _FIRST + _SECOND])):
            packed, influence = _second_document(model, tokens)
        is_same = not influence.any() and (packed - alone).abs().max() < _TOLERANCE * alone.abs().max()
    except InputError:
        return "its own code passes on a mask or positions that know nothing of them"
    except Exception as error:  # A model that cannot be tried is not trusted.
        return f"a trial on the CPU fails with {type(error).__name__}: {error}"
    return None if is_same else "a document gives other outputs after another one than it gives alone"


def _second_document(model: PreTrainedModel, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the second document's outputs, and their gradient with respect to the first one's embeddings.

    The gradient is exactly 0 unless there is a path between the documents, however weak.
    """
    shift = torch.zeros(*tokens.shape, 1, requires_grad=True)

    def add_shift(_: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
        return embedded + shift * torch.randn_like(embedded)

    with model.get_input_embeddings().register_forward_hook(add_shift), torch.enable_grad():
        outputs = _outputs(model, tokens)[:, _FIRST:]
        (gradient,) = torch.autograd.grad(outputs, shift, torch.randn_like(outputs))
    return outputs.detach(), gradient[:, :_FIRST]


def _outputs(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Returns the logits, or the hidden states if the output layer is very large.

    An unchanged output layer treats each token separately, so the trial can skip it.
    """
    head = model.get_output_embeddings()
    is_stock = all(runs_code_of(part, ("transformers.", "torch.")) and not has_hooks(part) for part in (model, head))
    if is_stock and type(head) is torch.nn.Linear and head.weight.numel() > _LARGEST_STAND_IN:
        return model.base_model(input_ids=tokens, use_cache=False)[0]
    return logits_of(model, tokens)


def _stand_ins(meta_model: PreTrainedModel) -> dict[str, Tensor]:
    """Returns weights for the trial. Those of one shape share memory, so any depth costs about one layer."""

    @cache
    def values_for(kind: str, shape: torch.Size) -> Tensor:
        if shape.numel() <= _LARGEST_STAND_IN or len(shape) < 2:
            return trial_weights(kind, shape)
        strides = (16, *torch.empty(shape, device="meta").stride()[1:])
        return (torch.randn(16 * shape[0] + shape[1:].numel()) / shape[-1] ** 0.5).as_strided(shape, strides)

    named = meta_model.named_parameters()
    return {name: values_for("bias" if "bias" in name else "weight", parameter.shape) for name, parameter in named}


def _cannot(model: PreTrainedModel, reason: str) -> str:
    return f"this {model.config.model_type} model cannot be packed: {reason}"
