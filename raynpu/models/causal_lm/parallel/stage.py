"""A pipeline stage's part of a transformers model.

Every stage calls the whole model, and so works out positions and masks by the model's own code. The layers of other
stages are skipped, and parameters keep their names.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.distributed.stage_links import FORWARD, StageLinks
from raynpu.errors import InputError
from raynpu.models.division import ChunkPass


class _ChunkEnded(Exception):
    """Leaves the model's call, and the loss around it, where the next stage takes over."""


class ModelStage:
    def __init__(self, model: Any, sizes: list[int], links: StageLinks, dtype: torch.dtype) -> None:
        """`sizes` counts the layers of each chunk. Chunk i belongs to stage i modulo the stages."""
        self.links = links
        self._dtype = dtype
        self._width = model.config.hidden_size
        self._stage = links.group.rank()
        self._stages = links.group.size()
        self._layers = sum(sizes)
        self._chunks = [range(*ends) for ends in pairwise([0, *accumulate(sizes)])][self._stage :: self._stages]
        # In training, the one chunk that a call runs. Otherwise a call goes through all stages.
        self._training: range | None = None
        self._received: Tensor | None = None
        self._output: Tensor | None = None
        # For modules of the model's body, during a call.
        self.stand_ins: dict[str, Any] = {}
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        is_tied = embedding.weight is head.weight
        self.tied = [name for name, weight in model.named_parameters() if is_tied and weight is head.weight]
        self._drop_others(model, is_tied)
        model.generation_config.use_cache = False

    def forward(self, chunk: int, loss_of: Callable[[nn.Module], Tensor], model: nn.Module) -> ChunkPass:
        self._training = self._chunks[chunk]
        try:
            output = loss_of(model)
            is_loss = True
        except _ChunkEnded as ended:
            # Its frames hold activations, and would wait for Python's collector.
            ended.__traceback__ = None
            assert self._output is not None
            output = self._output
            is_loss = False
        done = ChunkPass(self._received, output, is_loss)
        self._training = self._received = self._output = None
        return done

    def check_call(self, records: bool, keywords: dict[str, Any]) -> None:
        if records or any(keywords.get(name) is not None for name in ("cache", "past_key_values")):
            raise InputError(
                "Under engine.pipeline_parallel no rank has every layer, so the model cannot be called with a cache, "
                "`output_hidden_states` or `output_attentions`."
            )

    def runs(self, layer: int) -> bool:
        return any(layer in chunk for chunk in self._running)

    def before_layer(self, layer: int, hidden: Tensor) -> Tensor:
        if layer == 0 or all(chunk.start != layer for chunk in self._running):
            return hidden
        received = self.links.receive(hidden.shape, self._dtype, FORWARD)
        if self._training:
            self._received = received.requires_grad_()
        return received

    def after_layer(self, layer: int, hidden: Tensor) -> None:
        if layer + 1 == self._layers or all(chunk.stop != layer + 1 for chunk in self._running):
            return
        self.links.send(output := hidden.to(self._dtype), FORWARD)
        if self._training:
            self._output = output
            raise _ChunkEnded
        self.links.finish_sends()

    @property
    def _running(self) -> list[range]:
        return [self._training] if self._training else self._chunks

    def _drop_others(self, model: Any, is_tied: bool) -> None:
        base = model.base_model
        is_first = self._stage == 0
        is_last = self._stage == self._stages - 1
        for layer in range(self._layers):
            if not self.runs(layer):
                base.layers[layer] = nn.Identity()
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        norm = last_norm_of(base)
        # A tied weight stays with the embedding on the last stage too, so that it has one name everywhere.
        for module, is_held in ((embedding, is_first or (is_last and is_tied)), (norm, is_last), (head, is_last)):
            if not is_held:
                _drop_parameters(module)
        name = next(name for name, child in base.named_children() if child is embedding)
        self.stand_ins = {name: partial(self._embed, embedding)}
        norm.forward = partial(self._on_last_stage, norm.forward)
        head.forward = partial(self._on_last_stage, head.forward)

    def _embed(self, embedding: nn.Module, tokens: Tensor) -> Tensor:
        """Later chunks need the result's shape only. A call of the embedding would gather its weight."""
        if self.runs(0):
            return embedding(tokens)
        return torch.zeros((), dtype=self._dtype, device=tokens.device).expand(*tokens.shape, self._width)

    def _on_last_stage(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Outside training every stage gets the result."""
        if self._training:
            return forward(*arguments, **keywords)
        result = forward(*arguments, **keywords) if self._stage == self._stages - 1 else ()
        tensors = self.links.broadcast([result] if isinstance(result, Tensor) else list(result), self._stages - 1)
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


def last_norm_of(base_model: Any) -> nn.Module:
    return base_model.norm if hasattr(base_model, "norm") else base_model.final_layer_norm


def _drop_parameters(module: nn.Module) -> None:
    """Also those of its adapters."""
    for part in module.modules():
        for name in list(dict(part.named_parameters(recurse=False))):
            part.register_parameter(name, None)
