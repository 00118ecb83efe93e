"""Steps into a transformers model's loop over its layers, to give each rank its own tokens and its own stage's layers.

From outside the model stays as it was: it takes whole rows and gives whole results, the same on each of those ranks. So
evaluation, generation and the user's own loss need not know of the division.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from raynpu.data.order import derive_seed
from raynpu.errors import InputError
from raynpu.models.causal_lm.fused.attention import needs_no_mask
from raynpu.models.causal_lm.parallel.stage import ModelStage, last_norm_of
from raynpu.models.causal_lm.token_split import SPLIT, TokenSplit
from raynpu.models.changes import is_library_code
from raynpu.models.division import HookAgreement


class LayerLoop:
    def __init__(self, model: Any) -> None:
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
        # The groups that divide the tokens, and this rank's stage. Each is None until that division is applied.
        self.context: Any = None
        self.tensor: Any = None
        self.stage: ModelStage | None = None
        # Of the latest call; None if each rank had all its tokens.
        self.split: TokenSplit | None = None
        self._gathers_result = True
        base_model.register_forward_pre_hook(self._begin, with_kwargs=True)
        base_model.register_forward_hook(self._end, always_call=True)

    @classmethod
    def of(cls, model: Any) -> "LayerLoop":
        if "layer_loop" not in vars(model.base_model):
            model.base_model.layer_loop = cls(model)
        return model.base_model.layer_loop

    @contextmanager
    def leaving_tokens_divided(self) -> Iterator[bool]:
        """Yields whether the model's body now returns only the part that `split` gives this rank."""
        self._gathers_result = not self._has_stock_norm or self.hooks.is_hooked("body")
        try:
            yield not self._gathers_result
        finally:
            self._gathers_result = True

    def own_tokens(self, is_real: Tensor) -> Tensor:
        """Where several ranks have the same tokens, the first of them answers for those."""
        if self.split:
            return self.split.own(is_real, False)
        return is_real & all(group.rank() == 0 for group in filter(None, (self.context, self.tensor)))

    def _begin(self, base_model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        def asks(name: str) -> bool:
            return bool(getattr(base_model.config, name, False) if keywords.get(name) is None else keywords[name])

        # transformers would record one rank's part only.
        records = asks("output_hidden_states") or asks("output_attentions")
        if self.stage:
            self.stage.check_call(records, keywords)
        if (self.context or self.stage) and torch.is_grad_enabled() and keywords.get("use_cache") is None:
            keywords["use_cache"] = False
        can_divide = needs_no_mask(base_model) and not records and not asks("use_cache")
        if self.context and not can_divide and torch.is_grad_enabled():
            raise InputError(
                "engine.context_parallel divides a plain call of the model only, and this one has a mask, positions, "
                "a cache or `output_hidden_states`. Leave those out, or set engine.context_parallel=1."
            )
        if self.context and "layers" not in self.hooks.agreed and self.hooks.is_hooked_here("layers"):
            raise InputError(
                "The task has put a hook on a layer, which under engine.context_parallel would see one worker's tokens "
                "only. Hook the model's last norm instead, or set engine.context_parallel=1."
            )
        # The user's hooks have always seen whole rows under tensor parallelism.
        tensor = self.tensor if self.tensor and not self.hooks.is_hooked("layers") else None
        given = (*arguments, keywords.get("input_ids"), keywords.get("inputs_embeds"))
        tokens = next(each for each in given if each is not None)
        is_split = can_divide and (self.context or tensor)
        self.split = TokenSplit(tokens.shape[1], self.context, tensor) if is_split else None
        # Attributes hide the modules of those names during the call.
        vars(base_model).update(self._stand_ins())

    def _end(self, base_model: Any, *_: Any) -> None:
        for name in self._stand_ins():
            vars(base_model).pop(name, None)

    def _stand_ins(self) -> dict[str, Any]:
        layers = [partial(self._run_layer, index) for index in range(len(self._layers))]
        return {"layers": layers} | (self.stage.stand_ins if self.stage else {})

    def _run_layer(self, index: int, hidden: Tensor, **keywords: Any) -> Tensor:
        split = self.split
        stage = self.stage
        if split and index == 0:
            hidden = split.own(hidden)
        if stage:
            hidden = stage.before_layer(index, hidden)
        if stage is None or stage.runs(index):
            if split:
                rotations = tuple(map(split.in_attention, keywords["position_embeddings"]))
                keywords |= {"position_embeddings": rotations, SPLIT: split}
            with self._own_randomness(index, hidden.device):
                hidden = self._layers[index](hidden, **keywords)
        if stage:
            stage.after_layer(index, hidden)
        is_last = index == len(self._layers) - 1
        return split.whole(hidden) if split and is_last and self._gathers_result else hidden

    @contextmanager
    def _own_randomness(self, layer: int, device: torch.device) -> Iterator[None]:
        """Every stage and part of a row starts from one seed, as the user's loss needs. Their dropout must differ."""
        if not (self.context or self.stage) or not torch.is_grad_enabled():
            yield
            return
        seed = derive_seed("layer", torch.initial_seed(), layer, self.context.rank() if self.context else 0)
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                torch.get_device_module(device.type).manual_seed(seed)
            yield
