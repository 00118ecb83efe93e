"""Estimates the activations and logits that one rank holds in the course of a micro-batch."""

from typing import NamedTuple

from raynpu.kernels.chunked_loss import max_chunk_logits
from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.parallel.offload import RESIDENT_SHARE
from raynpu.parallel.schedule import passes_in_flight
from raynpu.planner.layout import Layout, StageSize

# A chunk of the loss has a multiple of so many rows.
_LEAST_ROWS = 128


class Activations(NamedTuple):
    """Bytes on one rank."""

    # What the forward passes have left on the device for the backward pass, and what one of them sends to the host.
    kept: float
    offloaded: float
    # What the loss adds for a moment, and what a layer's backward pass adds, with anything that it recomputes.
    in_loss: float
    in_backward: float


class _PerToken(NamedTuple):
    """Bytes for one token in one layer, on one tensor-parallel rank."""

    layer_input: float
    # What the layer keeps outside its feed-forward block, its input included, and inside that block.
    attention: float
    feed_forward: float
    # The gradients that exist at once in its backward pass.
    gradients: float


def activations(layout: Layout, stage: StageSize) -> Activations:
    """Returns the activations on one rank of this stage."""
    engine = layout.engine
    anatomy = layout.model.anatomy
    one_pass, in_backward = _by_layers(layout, anatomy, stage) if anatomy else _by_cost(layout, stage)
    offloaded = one_pass if layout.offloads_activations else 0.0
    if offloaded:
        one_pass *= RESIDENT_SHARE
        # The tensors that are in use, beside those that are fetched ahead.
        in_backward += min(in_backward, offloaded / max(layout.model.cost.layers, 1))
    chunks = engine.pipeline_chunks
    in_flight = passes_in_flight(stage.number, engine.pipeline_parallel, chunks, layout.batch.micro_batches) / chunks
    return Activations(one_pass * in_flight, offloaded, _loss_bytes(layout) if stage.is_last else 0.0, in_backward)


def _tokens(layout: Layout) -> float:
    return layout.batch.micro_batch_size * (layout.model.cost.tokens or 0) / layout.engine.context_parallel


def _by_cost(layout: Layout, stage: StageSize) -> tuple[float, float]:
    """Returns a pass's kept bytes and the backward pass's extra, for a model whose layers raynpu does not know."""
    cost = layout.model.cost
    size = layout.batch.micro_batch_size * layout.compute_dtype_bytes
    layer = cost.layer_kept - cost.layer_divided * (1 - 1 / layout.engine.tensor_parallel)
    share = layout.recomputed_share(stage)
    kept = cost.layers * (share * cost.layer_input + (1 - share) * layer)
    return kept * size, layer * size if share == 1 else 0.0


def _by_layers(layout: Layout, anatomy: Anatomy, stage: StageSize) -> tuple[float, float]:
    """Returns a pass's kept bytes and the backward pass's extra, from the widths of each layer."""
    share = layout.recomputed_share(stage)
    is_selective = layout.engine.activation_checkpointing == "selective"
    kept = 0.0
    extra = 0.0
    for layer, count in stage.layers.items():
        sizes = _per_token(layout, anatomy, layer)
        whole = sizes.attention + sizes.feed_forward
        if is_selective:
            kept += count * sizes.attention
            recomputed = sizes.feed_forward
        else:
            kept += count * (share * sizes.layer_input + (1 - share) * whole)
            # With a share, a recomputed layer takes the place of a later one that was kept.
            recomputed = whole - sizes.layer_input if share == 1 or (share and layout.offloads_activations) else 0
        extra = max(extra, recomputed + sizes.gradients)
    return kept * _tokens(layout), extra * _tokens(layout)


def _loss_bytes(layout: Layout) -> float:
    """Returns the bytes of the last norm's values and of the logits, with their log-probabilities and gradient."""
    engine = layout.engine
    anatomy = layout.model.anatomy
    working = layout.compute_dtype_bytes
    logits: float = layout.model.cost.logits * layout.batch.micro_batch_size
    hidden = _tokens(layout) * anatomy.width if anatomy else 0
    around = hidden * (2 * _stream_bytes(layout) + 2 * working) / engine.tensor_parallel
    if not engine.fused_ops:
        return around + logits * (working + 8)
    # The loss is computed in chunks. On a CPU a chunk stays in the cache, and counts as nothing.
    if layout.on_cpu:
        return around
    logits /= engine.tensor_parallel * engine.context_parallel
    chunk = max_chunk_logits(int(logits))
    if anatomy:
        columns = anatomy.vocabulary // anatomy.vocabulary_parts(engine)
        chunk = max(max_chunk_logits(int(hidden)) // columns // _LEAST_ROWS, 1) * _LEAST_ROWS * columns
    # A chunk's gradient lives on while the next chunk is computed.
    return around + min(logits * (working + 8), chunk * (2 * working + 8))


def _stream_bytes(layout: Layout) -> int:
    """Returns the bytes of a value of the residual stream, which under DDP's autocast stays in fp32."""
    return 4 if layout.engine.is_ddp else layout.compute_dtype_bytes


def _per_token(layout: Layout, anatomy: Anatomy, layer: LayerSize) -> _PerToken:
    engine = layout.engine
    width = anatomy.width
    working = layout.compute_dtype_bytes
    stream = _stream_bytes(layout)
    heads_part = 1 / engine.tensor_parallel
    tokens_part = heads_part if anatomy.has_sequence_parallelism else 1
    # Ascend's fused norm saves only its input, and its fused gate only the two halves. torch's forms each also save
    # an intermediate value, which for the norm is in fp32.
    is_fused = engine.fused_ops and layout.on_npu
    in_norm = 0 if is_fused else 4
    in_gate = (3 if is_fused else 4) if anatomy.is_gated else 2
    norms = (stream + in_norm) * anatomy.normalised * tokens_part
    norms += (working + in_norm) * anatomy.normalised_by_heads * heads_part
    key_value_heads = max(anatomy.key_value_heads, engine.tensor_parallel * engine.context_parallel)
    in_heads = (anatomy.heads + key_value_heads) * (anatomy.query_width + anatomy.value_width)
    if engine.context_parallel > 1:
        # Attention's output is kept twice: split by heads, and split by tokens.
        in_heads += anatomy.heads * anatomy.value_width
    # The fused attention keeps each row's maximum and sum, eight times over in fp32.
    statistics = 64 * anatomy.heads * heads_part if is_fused else 0
    attention = norms + statistics + working * (width + in_heads * heads_part)
    if layer.linear_kept:
        attention = norms + working * (width + layer.linear_kept)
    if layer.experts:
        # Each expert that a token is routed to keeps the token's input row and its output row.
        routed = anatomy.choices * (2 * width + in_gate * layer.expert_width) + 3 * anatomy.experts
        block_input = width * tokens_part
        feed_forward = (routed + in_gate * layer.shared_width) * tokens_part
        inner = anatomy.choices * max(layer.expert_width, width / 2) * tokens_part
    else:
        block_input = width
        feed_forward = in_gate * layer.dense_width * heads_part
        inner = layer.dense_width * heads_part
    layer_input = stream * width * tokens_part
    gradients = layer_input + working * inner * (2 if anatomy.is_gated else 1)
    gradients = max(gradients, layer_input + 4 * layer.linear_recomputed)
    return _PerToken(layer_input, attention + working * block_input, working * feed_forward, gradients)
