"""Gives each rank its own tokens and its own stage's layers, through forward hooks on a transformers model.

The model still takes whole rows and returns whole results, the same on each of those ranks. So evaluation, generation
and the user's own loss need not know about the parallelism.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from raynpu.data.order import derive_seed
from raynpu.errors import InputError
from raynpu.models.causal_lm.fused.attention import needs_no_mask
from raynpu.models.causal_lm.parallel.stage import ModelStage, last_norm_of
from raynpu.models.causal_lm.token_split import SPLIT, TokenSplit
from raynpu.models.changes import is_library_code
from raynpu.models.division import HookAgreement

# The keyword that carries a `_Call` from the base model to each layer's hook.
_CALL = "raynpu_call"


@dataclass(frozen=True)
class _Call:
    """What the layers need to know about one call of the model.

    It travels as a keyword because some releases of transformers run a layer's hooks again when they recompute the
    layer, and other calls may have begun by then.
    """

    split: TokenSplit | None
    # Each layer's seed is derived from this. None leaves the random generators alone.
    seed: int | None


class LayerLoop:
    """Splits the tokens at the first layer, gathers them after the last, and seeds each layer's dropout."""

    def __init__(self, model: PreTrainedModel) -> None:
        base_model = model.base_model
        self._layers = base_model.layers
        self._last_norm = last_norm_of(base_model)
        self.hooks = HookAgreement(
            {
                "layers": lambda: list(self._layers.modules()),
                "body": lambda: [base_model, self._last_norm],
                "head": lambda: [model, model.get_output_embeddings()],
            }
        )
        # The user's own norm may look at all of a row's tokens.
        self._has_stock_norm = all(is_library_code(each.forward) for each in (self._last_norm, base_model))
        # The groups that split the tokens, and this rank's stage. Each is None until that parallelism is applied.
        self.context: ProcessGroup | None = None
        self.tensor: ProcessGroup | None = None
        self.stage: ModelStage | None = None
        # The split of the latest call, or None if each rank had all tokens.
        self.split: TokenSplit | None = None
        self._gathers_result = True
        self._must_fork_rng = False
        # Undoes what a call has set up, once its layers have run or it has raised.
        self._undo = ExitStack()
        base_model.register_forward_pre_hook(self._before_model, with_kwargs=True)
        base_model.register_forward_hook(self._after_model, always_call=True)
        for index, layer in enumerate(self._layers):
            layer.register_forward_pre_hook(partial(self._before_layer, index), with_kwargs=True, prepend=True)

    @classmethod
    def of(cls, model: PreTrainedModel) -> LayerLoop:
        """Returns the model's loop, and installs it on first use."""
        if "layer_loop" not in vars(model.base_model):
            model.base_model.layer_loop = cls(model)
        return model.base_model.layer_loop

    @contextmanager
    def without_gathering(self) -> Iterator[bool]:
        """Has the base model return only this rank's tokens, and yields True, unless the user's code needs them all."""
        self._gathers_result = not self._has_stock_norm or self.hooks.is_hooked("body")
        try:
            yield not self._gathers_result
        finally:
            self._gathers_result = True

    def own_tokens(self, is_real: Tensor) -> Tensor:
        """Returns the mask of the tokens that this rank counts. Of ranks with the same tokens, only the first does."""
        if self.split:
            return self.split.own(is_real, False)
        return is_real & all(group.rank() == 0 for group in filter(None, (self.context, self.tensor)))

    def _before_model(
        self, base_model: PreTrainedModel, arguments: tuple[Tensor, ...], keywords: dict[str, Any]
    ) -> None:
        def asks(name: str) -> bool:
            return bool(getattr(base_model.config, name, False) if keywords.get(name) is None else keywords[name])

        # transformers would record one rank's part only.
        records = asks("output_hidden_states") or asks("output_attentions")
        if self.stage:
            self.stage.check_call(records, keywords)
        # Every stage and part of a row starts from one seed, as the user's loss needs, but their dropout must differ.
        seeds_layers = bool(self.context or self.stage) and torch.is_grad_enabled()
        if seeds_layers and keywords.get("use_cache") is None:
            keywords["use_cache"] = False
        can_split = needs_no_mask(base_model) and not records and not asks("use_cache")
        if self.context and not can_split and torch.is_grad_enabled():
            raise InputError(
                "engine.context_parallel divides a plain call of the model only, and this one has a mask, positions, "
                "a cache or `output_hidden_states`. Leave those out, or set engine.context_parallel=1."
            )
        if self.context or (self.tensor and can_split):
            self._refuse_task_hooks()
        given = (*arguments, keywords.get("input_ids"), keywords.get("inputs_embeds"))
        rows, length = next(each for each in given if each is not None).shape[:2]
        is_split = can_split and (self.context or self.tensor)
        self.split = TokenSplit(length, self.context, self.tensor) if is_split else None
        keywords[_CALL] = _Call(self.split, torch.initial_seed() if seeds_layers else None)
        self._must_fork_rng = seeds_layers
        # Registered for this call only, so that it runs after the hooks of FSDP and of callbacks.
        self._undo.enter_context(self._layers[-1].register_forward_hook(self._after_last_layer))
        if self.stage:
            self._undo.enter_context(self.stage.running_call(rows, self.split.own_length if self.split else length))

    def _refuse_task_hooks(self) -> None:
        """Refuses a hook on a layer unless a callback has left it, since a loss would use it on a part of each row."""
        if "layers" in self.hooks.agreed or not self.hooks.is_hooked_here("layers"):
            return
        setting = "engine.context_parallel" if self.context else "engine.tensor_parallel"
        remedy = "engine.context_parallel=1" if self.context else "engine.fused_ops=false"
        raise InputError(
            f"The task has put a hook on a layer, which under {setting} would see one worker's tokens "
            f"only. Hook the model's last norm instead, or set {remedy}."
        )

    def _before_layer(
        self, index: int, layer: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        keywords = dict(keywords)
        call = keywords.pop(_CALL, None)
        if call is None:  # The user has called the layer directly.
            return arguments, keywords
        (hidden,) = arguments
        if split := call.split:
            hidden = split.own(hidden) if index == 0 else hidden
            keywords["position_embeddings"] = tuple(map(split.in_attention, keywords["position_embeddings"]))
            keywords[SPLIT] = split
        if call.seed is not None:
            seed = derive_seed("layer", call.seed, index, self.context.rank() if self.context else 0)
            self._seed_layer(seed, hidden.device)
        return (hidden,), keywords

    def _seed_layer(self, seed: int, device: torch.device) -> None:
        """Seeds the random generators. Their state from before the first layer is restored after the last."""
        if self._must_fork_rng:
            self._must_fork_rng = False
            devices = [] if device.type == "cpu" else [device]
            self._undo.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":
            torch.get_device_module(device.type).manual_seed(seed)

    def _after_last_layer(self, layer: nn.Module, arguments: object, hidden: Tensor) -> Tensor:
        self._undo.close()
        return self.split.whole(hidden) if self.split and self._gathers_result else hidden

    def _after_model(self, *_: object) -> None:
        self._must_fork_rng = False
        self._undo.close()
