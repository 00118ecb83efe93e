"""A published model that holds a text model beside other parts, such as Qwen3.5 or Gemma 3 with a vision tower.

Only the text model is built for training. The wrapper is built without weights, to learn from transformers where in it
the text model lies, and under which keys that is stored.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING

import torch
import transformers
from torch import Tensor, nn

from raynpu.config.layers import Tree
from raynpu.errors import InputError
from raynpu.models.causal_lm import families, transformers_private
from raynpu.models.causal_lm.transformers_private import RenamedKey
from raynpu.models.whole_numbers import with_floats

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

TEXT_CONFIG = "text_config"
TIED = "tie_word_embeddings"
_TRIAL_TOKENS = 4


def wrapper_of(stated: Tree) -> Wrapper | None:
    """Returns the wrapper that a config.json's values describe, or None for any other model."""
    return _wrapper_of(json.dumps(stated)) if families.is_wrapper(stated.get("model_type")) else None


@cache
def _wrapper_of(config_text: str) -> Wrapper:
    return Wrapper(json.loads(config_text))


class Wrapper:
    """Translates between a wrapper's settings and names, and those of its text model."""

    def __init__(self, stated: Tree) -> None:
        self.stated = stated
        self.family: str = stated["model_type"]
        config_class = transformers.CONFIG_MAPPING[self.family]
        values = transformers_private.decode_special_floats(config_class, without_foreign_keys(stated))
        self.config: PreTrainedConfig = config_class.from_dict(with_floats(config_class, copy.deepcopy(values)))
        self.text_config: PreTrainedConfig = self.config.get_text_config(decoder=True)
        if not families.is_causal_lm(type(self.text_config)) or self.config.is_encoder_decoder:
            raise self._refusal(f"transformers has no causal language model for {self.text_config.model_type}")

    def text_settings(self) -> Tree:
        """Returns the text model's settings as they are written, with those that the wrapper fills in or overrules."""
        stated = without_foreign_keys(self.stated).get(TEXT_CONFIG) or {}
        own = {name: value for name, value in stated.items() if name not in ("model_type", "dtype", "torch_dtype")}
        alone = families.build_config(type(self.text_config), own).to_dict()
        meant = {name: value for name, value in self.text_config.to_dict().items() if name[0] != "_"}
        overruled = {name: value for name, value in meant.items() if alone.get(name) != value and name != "dtype"}
        return stated | overruled | {"model_type": self.text_config.model_type}

    @cached_property
    def model(self) -> PreTrainedModel:
        """The whole wrapper, on the meta device."""
        return self._build(self.auto_class, self.config)

    @property
    def auto_class(self) -> type[transformers.AutoModelForCausalLM]:
        is_multimodal = type(self.config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
        return transformers.AutoModelForMultimodalLM if is_multimodal else transformers.AutoModelForCausalLM

    @property
    def ties_embeddings(self) -> bool:
        return self.model.get_output_embeddings().weight is self.model.get_input_embeddings().weight

    @cached_property
    def paths(self) -> dict[str, str]:
        """Maps each part of the text model, which are its body and its output layer, to that part's path in here."""
        text_model = self._build(transformers.AutoModelForCausalLM, self.text_config)
        head = self.model.get_output_embeddings()
        paths = {}
        for name, part in text_model.named_children():
            if not _shapes(part):
                continue
            is_head = part is text_model.get_output_embeddings()
            found = [
                path
                for path, module in self.model.named_modules()
                if type(module) is type(part) and (module is head or not is_head) and _shapes(module) == _shapes(part)
            ]
            if len(found) != 1:
                raise self._refusal(f"it has no part that is the `{name}` of a {self.text_config.model_type}")
            paths[name] = found[0]
        return paths

    def outer_name(self, text_name: str) -> str:
        """Returns the name in the wrapper of a module or tensor of the text model."""
        part, dot, rest = text_name.partition(".")
        return self.paths[part] + dot + rest

    def text_name(self, outer_name: str) -> str | None:
        """Reverses `outer_name`. Returns None for what lies outside the text model."""
        for part, path in self.paths.items():
            if outer_name.startswith(f"{path}."):
                return part + outer_name.removeprefix(path)
        return None

    def text_keys(self, stored: Iterable[str]) -> Iterator[RenamedKey]:
        """Yields the stored keys that lie within the text model, with their names in it."""
        needed = self.model.state_dict()
        for renamed in transformers_private.rename_stored_keys(stored, self.model):
            is_extra = renamed.name not in needed and transformers_private.is_ignored_on_load(renamed.name, self.model)
            if (name := self.text_name(renamed.name)) and not is_extra:
                yield renamed._replace(name=name)

    def to_stored_form(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns tensors of the text model as the wrapper's `save_pretrained` would write them."""
        return transformers_private.to_stored_form(self.model, {self.outer_name(n): t for n, t in tensors.items()})

    @cached_property
    def _computes_as_text_model(self) -> bool:
        """Whether the two give the same logits where their layers, which are the same code, are left out."""
        text_model = self._build(transformers.AutoModelForCausalLM, self.text_config)
        layers = transformers_private.block_class_names(text_model)
        try:
            alone = _logits_without_layers(text_model, layers)
            wrapped = _logits_without_layers(self._build(self.auto_class, self.config), layers)
        except InputError:
            raise
        except Exception as error:  # A model that cannot be tried is not trusted.
            raise self._refusal(f"a trial on text alone fails with {type(error).__name__}: {error}") from None
        return wrapped.shape == alone.shape and torch.allclose(wrapped, alone, rtol=1e-4, atol=1e-5)

    def check(self) -> None:
        """Refuses a wrapper that computes other logits from text than its text model, as one that skips a scale."""
        if self.paths and not self._computes_as_text_model:
            raise self._refusal(f"on text it gives other logits than a {self.text_config.model_type} does alone")

    def _build(self, auto_class: type[transformers.AutoModelForCausalLM], config: PreTrainedConfig) -> PreTrainedModel:
        try:
            with torch.device("meta"), torch.random.fork_rng([]), transformers_private.no_init_weights():
                model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False)
        except Exception as error:  # Its parts may need packages, and raise errors of their own kinds.
            raise self._refusal(f"transformers does not build it: {' '.join(str(error).split())[:300]}") from None
        model.tie_weights()
        return model.eval()

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"The text model of this {self.family} cannot be trained on its own: {reason}.")


def without_foreign_keys(stated: Tree) -> Tree:
    """Returns a wrapper's settings without those that ask for other code or for quantized weights."""
    kept = {name: value for name, value in stated.items() if name not in families.FOREIGN}
    return {name: without_foreign_keys(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


@torch.no_grad()
def _logits_without_layers(model: PreTrainedModel, layer_classes: Collection[str]) -> Tensor:
    """Runs a few tokens through a model that has no weights, at a cost that does not grow with its size."""
    stand_ins = {
        # Each row is the last one, shifted by one place.
        name: torch.arange(sum(tensor.shape) + 1).cos().to(tensor.dtype).as_strided(tensor.shape, [1] * tensor.ndim)
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]
    }
    for module in model.modules():
        if type(module).__name__ in layer_classes:
            module.forward = lambda hidden_states, *_, **__: hidden_states
    head = model.get_output_embeddings()
    # Large enough for a soft cap to show.
    head.forward = lambda hidden: 20 * hidden[..., torch.arange(head.out_features) % head.in_features]
    # The first ids are often those that stand for an image.
    inputs = {"input_ids": torch.arange(_TRIAL_TOKENS)[None] + 40, "use_cache": False}
    return torch.func.functional_call(model, stand_ins, (), inputs).logits
