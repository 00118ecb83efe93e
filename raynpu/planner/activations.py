"""The bytes that a rank keeps from its forward passes for its backward passes."""

from raynpu.kernels.chunked_loss import device_logits
from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.parallel.schedule import passes_in_flight
from raynpu.planner.layout import Layout, StageSize


def activation_bytes(layout: Layout, stage: StageSize) -> float:
    engine, cost, anatomy, working = layout.engine, layout.model.cost, layout.model.anatomy, layout.working_bytes
    samples = layout.batch.micro_batch_size
    # The logits, their fp32 log-probabilities and the gradient of those.
    logits: float = cost.logits * samples * (working + 8) if stage.is_last else 0
    if engine.fused_ops:
        parts = engine.tensor_parallel * engine.context_parallel
        # A CPU's chunk of the loss stays in its cache.
        chunk = device_logits(samples * (cost.tokens or 0) * anatomy.width if anatomy else cost.logits * samples)
        logits = 0 if layout.on_cpu else min(logits / parts, chunk * (working + 8))
    if anatomy is None:
        return (
            cost.activations(engine.activation_checkpointing is True, engine.tensor_parallel) * samples * working
            + logits
        )
    kept, recomputed = 0.0, 0.0
    for layer, count in stage.layers.items():
        stream, attention, feed_forward = _values_of_a_token(layout, anatomy, layer)
        if engine.activation_checkpointing is True:
            kept, recomputed = kept + count * stream, max(recomputed, attention + feed_forward)
        elif engine.activation_checkpointing == "selective":
            kept, recomputed = kept + count * attention, max(recomputed, feed_forward)
        else:
            kept += count * (attention + feed_forward)
    chunks = engine.pipeline_chunks
    in_flight = passes_in_flight(stage.number, engine.pipeline_parallel, chunks, layout.batch.micro_batches) / chunks
    tokens = samples * (cost.tokens or 0) / engine.context_parallel
    return (kept * in_flight + recomputed) * tokens * working + logits


def _values_of_a_token(layout: Layout, anatomy: Anatomy, layer: LayerSize) -> tuple[float, float, float]:
    """On one rank of a tensor-parallel group: a layer's input; all that it keeps outside its feed-forward; the rest."""
    engine, width = layout.engine, anatomy.width
    heads_part = 1 / engine.tensor_parallel
    tokens_part = heads_part if anatomy.has_sequence_parallelism else 1
    # Ascend's norm keeps its input alone, and its gate the two halves. torch's also keep a value in between, in fp32.
    is_fused = engine.fused_ops and layout.config.cluster.device in ("npu", "auto")
    in_norm = 1 if is_fused else 1 + 4 / layout.working_bytes
    in_gate = (3 if is_fused else 4) if anatomy.is_gated else 2
    norms = in_norm * (anatomy.normalised * tokens_part + anatomy.normalised_by_heads * heads_part)
    key_value_heads = max(anatomy.key_value_heads, engine.tensor_parallel * engine.context_parallel)
    in_heads = (anatomy.heads + key_value_heads) * (anatomy.query_width + anatomy.value_width)
    if engine.context_parallel > 1:
        # The result exists by heads and by tokens.
        in_heads += anatomy.heads * anatomy.value_width
    attention = norms + width + in_heads * heads_part
    if not layer.experts:
        return width * tokens_part, attention + width, in_gate * layer.dense_width * heads_part
    # Each choice has the token's row on the way in and on the way out.
    routed = anatomy.choices * (2 * width + in_gate * layer.expert_width) + 3 * anatomy.experts
    return width * tokens_part, attention + width * tokens_part, (routed + in_gate * layer.shared_width) * tokens_part
