"""Estimates the memory that one device needs under a layout."""

from raynpu.config.schema import Config
from raynpu.kernels.chunked_loss import max_chunk_logits
from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.parallel.schedule import passes_in_flight
from raynpu.planner.layout import Layout, StageSize

# The share of a device's memory that a layout may use. The rest is left to the runtime and to fragmentation.
USABLE_SHARE = 0.85
# HCCL keeps two buffers of HCCL_BUFFSIZE, by default 200 MB, on the device for each communicator.
_COMMUNICATOR_BYTES = 400 * 2**20
_DEFAULT_MEMORY_GB = {"npu": 64, "auto": 64, "cuda": 80}


def estimate_mb(layout: Layout) -> dict[str, float]:
    """Returns one device's memory by category, with a `total`, for the pipeline stage that needs the most."""
    return max((_stage_mb(layout, stage) for stage in layout.stages), key=lambda sizes: sizes["total"])


def checkpoint_mb(layout: Layout) -> float:
    """Returns the size of a checkpoint, which stores everything in fp32 under any layout."""
    weights = layout.model.parameters - layout.model.in_base
    copies = 2 if layout.config.train.ema_decay else 1
    return 4 * (copies * weights + layout.model.optimizer_state) / 2**20


def device_memory_gb(config: Config) -> float | None:
    return config.cluster.device_memory_gb or _DEFAULT_MEMORY_GB.get(config.cluster.device)


def fits(layout: Layout) -> bool:
    """Returns whether the layout fits a device's usable memory. It always does if the capacity is unknown."""
    capacity = device_memory_gb(layout.config)
    return capacity is None or estimate_mb(layout)["total"] <= USABLE_SHARE * capacity * 1024


def _stage_mb(layout: Layout, stage: StageSize) -> dict[str, float]:
    engine = layout.engine
    model = layout.model
    # The fraction of the model that is in one rank's shards.
    share = stage.local_parameters / model.parameters
    sizes = _zero_bytes(layout) if engine.stage else _ddp_bytes(layout) if engine.is_ddp else _fsdp_bytes(layout, stage)
    sizes["activations"] = activation_bytes(layout, stage)
    saved = model.parameters - model.in_base
    if layout.on_cpu:
        # A checkpoint is copied to host memory, which on a CPU worker is also the device's memory.
        sizes["checkpoint"] = 4 * (saved + model.optimizer_state) * share
    if layout.config.cluster.device in ("npu", "auto") and layout.workers > 1:
        sizes["hccl"] = _COMMUNICATOR_BYTES * communicator_count(layout, stage)
    if layout.config.train.ema_decay and (layout.on_cpu or not engine.offload_optimizer):
        sizes["average"] = 4 * saved * (1 if engine.is_ddp else share)
    return {name: size / 2**20 for name, size in (sizes | {"total": sum(sizes.values())}).items()}


def communicator_count(layout: Layout, stage: StageSize) -> int:
    """Returns the number of HCCL communicator_count that a rank of this stage uses.

    A group of all ranks shares the world's communicator, and a group of one rank needs none.
    """
    engine = layout.engine
    workers = layout.workers
    stages = layout.engine.pipeline_parallel
    if engine.name != "fsdp":
        # DeepSpeed makes a copy of the world's process group.
        return 2 if engine.stage else 1
    sizes = [layout.replicas, layout.span, engine.context_parallel]
    for degree in (engine.tensor_parallel, engine.expert_parallel):
        sizes += [layout.replicas, layout.span // degree, degree] if degree > 1 else []
    count = 1 + sum(1 < size < workers for size in [*sizes, stages])
    if stages == 1:
        return count
    # Each neighbouring stage takes one communicator per direction. Tied embeddings add one between the end stages.
    is_end = stage.number == 0 or stage.is_last
    is_tied = layout.model.anatomy is not None and layout.model.anatomy.is_tied
    return count + (2 if is_end and engine.pipeline_chunks == 1 else 4) + (is_end and is_tied)


def _ddp_bytes(layout: Layout) -> dict[str, float]:
    """Returns the bytes by category under DDP, which keeps fp32 weights and casts them in the forward pass."""
    model = layout.model
    is_half = layout.compute_dtype_bytes == 2
    narrow = model.frozen_in_autocast_dtype if is_half else 0
    return {
        "weights": 4 * model.parameters - 2 * narrow,
        "gradients": 4 * model.trainable,
        "optimizer": 4 * model.optimizer_state,
        "buffers": 4 * model.largest_tensor + (2 * (model.parameters - narrow) if is_half else 0),
    }


def _fsdp_bytes(layout: Layout, stage: StageSize) -> dict[str, float]:
    model = layout.model
    share = stage.local_parameters / layout.model.parameters
    largest = max(unit.size for unit in stage.units) if model.anatomy else model.largest_block
    return {
        "weights": 4 * stage.local_parameters,
        "gradients": 4 * model.trainable * share,
        "optimizer": 4 * model.optimizer_state * share,
        # The current block and the next are all-gathered, and one block's fp32 gradient awaits its reduce-scatter.
        "buffers": largest * (2 * layout.compute_dtype_bytes + 4),
    }


def _zero_bytes(layout: Layout) -> dict[str, float]:
    """Returns the bytes by category under ZeRO. The fp32 master weights count as optimizer state."""
    engine = layout.engine
    model = layout.model
    workers = layout.workers
    working = layout.compute_dtype_bytes
    has_optimizer, has_weights = (
        layout.on_cpu or not away for away in (engine.offload_optimizer, engine.offload_parameters)
    )
    has_master = engine.stage < 3 or working < 4
    # Before stage 3, a rank's whole share of the gradient is copied to fp32 for the update.
    widened = 4 / workers if engine.stage < 3 else 0
    return {
        "weights": working * model.parameters / (workers if engine.stage == 3 else 1) * has_weights,
        "gradients": model.trainable * (working * (engine.stage == 1) + (working / workers + widened) * has_optimizer),
        "optimizer": 4 * (model.trainable * has_master + model.optimizer_state) / workers * has_optimizer,
        "buffers": model.largest_tensor * (2 * working + 4),
    }


def activation_bytes(layout: Layout, stage: StageSize) -> float:
    """Returns the peak bytes of activations and logits on one rank of this stage."""
    engine = layout.engine
    cost = layout.model.cost
    anatomy = layout.model.anatomy
    working = layout.compute_dtype_bytes
    samples = layout.batch.micro_batch_size
    # The logits, their fp32 log-probabilities and the gradient of those.
    logits: float = cost.logits * samples * (working + 8) if stage.is_last else 0
    if engine.fused_ops:
        parts = engine.tensor_parallel * engine.context_parallel
        # The loss is computed in chunks. On a CPU a chunk stays in the cache, and counts as nothing.
        chunk = max_chunk_logits(samples * (cost.tokens or 0) * anatomy.width if anatomy else cost.logits * samples)
        logits = 0 if layout.on_cpu else min(logits / parts, chunk * (working + 8))
    if anatomy is None:
        return (
            cost.activations(engine.activation_checkpointing is True, engine.tensor_parallel) * samples * working
            + logits
        )
    kept = 0.0
    recomputed = 0.0
    for layer, count in stage.layers.items():
        stream, attention, feed_forward = _activations_per_token(layout, anatomy, layer)
        if engine.activation_checkpointing is True:
            kept = kept + count * stream
            recomputed = max(recomputed, attention + feed_forward)
        elif engine.activation_checkpointing == "selective":
            kept = kept + count * attention
            recomputed = max(recomputed, feed_forward)
        else:
            kept += count * (attention + feed_forward)
    chunks = engine.pipeline_chunks
    in_flight = passes_in_flight(stage.number, engine.pipeline_parallel, chunks, layout.batch.micro_batches) / chunks
    tokens = samples * (cost.tokens or 0) / engine.context_parallel
    return (kept * in_flight + recomputed) * tokens * working + logits


def _activations_per_token(layout: Layout, anatomy: Anatomy, layer: LayerSize) -> tuple[float, float, float]:
    """Returns the number of activation values that a layer keeps for one token, on one tensor-parallel rank.

    The three counts are the layer's input, all that it keeps outside its feed-forward block, and all inside that block.
    """
    engine = layout.engine
    width = anatomy.width
    heads_part = 1 / engine.tensor_parallel
    tokens_part = heads_part if anatomy.has_sequence_parallelism else 1
    # Ascend's fused norm saves only its input, and its fused gate only the two halves. torch's forms each also save
    # an intermediate value, which for the norm is in fp32.
    is_fused = engine.fused_ops and layout.config.cluster.device in ("npu", "auto")
    in_norm = 1 if is_fused else 1 + 4 / layout.compute_dtype_bytes
    in_gate = (3 if is_fused else 4) if anatomy.is_gated else 2
    norms = in_norm * (anatomy.normalised * tokens_part + anatomy.normalised_by_heads * heads_part)
    key_value_heads = max(anatomy.key_value_heads, engine.tensor_parallel * engine.context_parallel)
    in_heads = (anatomy.heads + key_value_heads) * (anatomy.query_width + anatomy.value_width)
    if engine.context_parallel > 1:
        # Attention's output is kept twice: split by heads, and split by tokens.
        in_heads += anatomy.heads * anatomy.value_width
    attention = norms + width + in_heads * heads_part
    if not layer.experts:
        return width * tokens_part, attention + width, in_gate * layer.dense_width * heads_part
    # Each expert that a token is routed to keeps the token's input row and its output row.
    routed = anatomy.choices * (2 * width + in_gate * layer.expert_width) + 3 * anatomy.experts
    return width * tokens_part, attention + width * tokens_part, (routed + in_gate * layer.shared_width) * tokens_part


def offloaded_bytes(layout: Layout, stage: StageSize) -> float:
    return 0.0
