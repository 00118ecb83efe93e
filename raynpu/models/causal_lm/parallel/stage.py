"""A pipeline stage's part of a transformers model.

Every stage calls the whole model, so the model's own code computes positions and masks, and parameters keep their
names. As in transformers' own pipeline, placeholders replace the layers of other stages. The placeholders on either
side of a chunk receive its input and send its output.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raynpu.distributed.stage_links import FORWARD, StageLinks
from raynpu.errors import InputError
from raynpu.models.division import ChunkPass

Outputs = Tensor | tuple[Tensor, ...]


class _ChunkEnded(Exception):
    """Ends a training pass where the next stage takes over.

    transformers' `forward` has no early return. If it ran on, the task's loss, and callbacks' hooks on the model, its
    last norm and its head, would take a middle layer's activations for the model's output.
    """


class _Placeholder(nn.Module):
    """Takes the place of a module that this stage does not run."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function = function

    # Overriding `__call__` skips hooks. A callback that hooks every layer must affect each only on its own stage.
    def __call__(self, values: Tensor, **_: object) -> Tensor:
        return self._function(values)


class ModelStage:
    """Removes the other stages' parameters from a model, and passes activations between the stages."""

    def __init__(self, model: PreTrainedModel, sizes: list[int], links: StageLinks, dtype: torch.dtype) -> None:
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
        # The shape of this rank's activations in the current call.
        self._shape = torch.Size()
        self._base_model = model.base_model
        embedding = model.get_input_embeddings()
        self._embedding_name = next(name for name, child in model.base_model.named_children() if child is embedding)
        self._embedding_placeholder = _Placeholder(self._skip_embedding)
        self._layer_placeholders = [_Placeholder(partial(self._skip_layer, layer)) for layer in range(self._layers)]
        head = model.get_output_embeddings()
        is_tied = embedding.weight is head.weight
        self.tied = [name for name, weight in model.named_parameters() if is_tied and weight is head.weight]
        self._drop_others(model, is_tied)
        model.generation_config.use_cache = False

    def forward(self, chunk: int, loss_of: Callable[[nn.Module], Tensor], model: nn.Module) -> ChunkPass:
        """Runs one of this stage's chunks on a micro-batch. Only the model's last chunk reaches the loss."""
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

    def check_call(self, records: bool, keywords: Mapping[str, object]) -> None:
        """Refuses a call with a cache, or one that `records` hidden states or attention weights."""
        if records or any(keywords.get(name) is not None for name in ("cache", "past_key_values")):
            raise InputError(
                "Under engine.pipeline_parallel no rank has every layer, so the model cannot be called with a cache, "
                "`output_hidden_states` or `output_attentions`."
            )

    @contextmanager
    def running_call(self, rows: int, tokens: int) -> Iterator[None]:
        """Puts in placeholders for what this stage holds and this call skips. `tokens` is this rank's part of a row."""
        self._shape = torch.Size([rows, tokens, self._width])
        # Calling such a module, even to no effect, would have FSDP gather its weights.
        idle = [layer for chunk in self._chunks if chunk not in self._running for layer in chunk]
        placeholders = {f"layers.{layer}": self._layer_placeholders[layer] for layer in idle}
        if not self._runs(0):
            placeholders[self._embedding_name] = self._embedding_placeholder
        held = {name: self._base_model.get_submodule(name) for name in placeholders}
        self._set_modules(placeholders)
        try:
            yield
        finally:
            self._set_modules(held)

    def _set_modules(self, modules: Mapping[str, nn.Module]) -> None:
        for name, module in modules.items():
            self._base_model.set_submodule(name, module)

    def _runs(self, layer: int) -> bool:
        return any(layer in chunk for chunk in self._running)

    def _skip_embedding(self, tokens: Tensor) -> Tensor:
        """Returns zeros, since a later chunk needs only the shape of the embeddings."""
        return torch.zeros((), dtype=self._dtype, device=tokens.device).expand(*tokens.shape, self._width)

    def _skip_layer(self, layer: int, hidden: Tensor) -> Tensor:
        """Sends the output of a chunk that ends before this layer, and receives the input of one that follows it."""
        if self._runs(layer - 1):
            self._send(hidden)
        return self._receive() if self._runs(layer + 1) else hidden

    def _receive(self) -> Tensor:
        received = self.links.receive(self._shape, self._dtype, FORWARD)
        if self._training:
            self._received = received.requires_grad_()
        return received

    def _send(self, hidden: Tensor) -> None:
        self.links.send(output := hidden.to(self._dtype), FORWARD)
        if self._training:
            self._output = output
            raise _ChunkEnded
        self.links.finish_sends()

    @property
    def _running(self) -> list[range]:
        """The chunks that the current call runs."""
        return [self._training] if self._training else self._chunks

    def _drop_others(self, model: PreTrainedModel, is_tied: bool) -> None:
        """Frees the layers, embedding, norm and head that belong to other stages."""
        base = model.base_model
        is_first = self._stage == 0
        is_last = self._stage == self._stages - 1
        for layer in range(self._layers):
            if not self._runs(layer):
                base.layers[layer] = self._layer_placeholders[layer]
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        norm = last_norm_of(base)
        # A tied weight stays with the embedding on the last stage too, so that it has one name everywhere.
        for module, is_held in ((embedding, is_first or (is_last and is_tied)), (norm, is_last), (head, is_last)):
            if not is_held:
                _drop_parameters(module)
        norm.forward = partial(self._on_last_stage, norm.forward)
        head.forward = partial(self._on_last_stage, head.forward)

    def _on_last_stage(self, forward: Callable[..., Outputs], *arguments: object, **keywords: object) -> Outputs:
        """Runs `forward` on the last stage. Outside training, it broadcasts the result to every stage."""
        if self._training:
            return forward(*arguments, **keywords)
        result = forward(*arguments, **keywords) if self._stage == self._stages - 1 else ()
        tensors = self.links.broadcast([result] if isinstance(result, Tensor) else list(result), self._stages - 1)
        return tensors[0] if len(tensors) == 1 else tuple(tensors)


def last_norm_of(base_model: PreTrainedModel) -> nn.Module:
    return base_model.norm if hasattr(base_model, "norm") else base_model.final_layer_norm


def _drop_parameters(module: nn.Module) -> None:
    """Removes the module's parameters, including those of its adapters."""
    for part in module.modules():
        for name in list(dict(part.named_parameters(recurse=False))):
            part.register_parameter(name, None)
