"""What one device must hold under a layout."""

from raynpu.config.schema import Config
from raynpu.kernels.chunked_loss import device_logits
from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.parallel.schedule import passes_in_flight
from raynpu.planner.layout import Layout, StageSize

# The rest is left to the runtime and to fragmentation.
USABLE_SHARE = 0.85
# HCCL keeps two buffers of HCCL_BUFFSIZE, by default 200 MB, on the device for each communicator.
_COMMUNICATOR_BYTES = 400 * 2**20
_USUAL_MEMORY_GB = {"npu": 64, "auto": 64, "cuda": 80}


def estimate_mb(layout: Layout) -> dict[str, float]:
    """Of the stage that needs most."""
    return max((_stage_mb(layout, stage) for stage in layout.stages), key=lambda sizes: sizes["total"])


def checkpoint_mb(layout: Layout) -> float:
    """The size of a checkpoint, which holds everything in fp32 on any layout."""
    weights = layout.model.parameters - layout.model.in_base
    copies = 2 if layout.config.train.ema_decay else 1
    return 4 * (copies * weights + layout.model.optimizer_state) / 2**20


def device_memory_gb(config: Config) -> float | None:
    return config.cluster.device_memory_gb or _USUAL_MEMORY_GB.get(config.cluster.device)


def fits(layout: Layout) -> bool:
    capacity = device_memory_gb(layout.config)
    return capacity is None or estimate_mb(layout)["total"] <= USABLE_SHARE * capacity * 1024


def _stage_mb(layout: Layout, stage: StageSize) -> dict[str, float]:
    engine = layout.engine
    model = layout.model
    # Of the model, in one rank's shards.
    share = stage.held / model.parameters
    sizes = _under_zero(layout) if engine.stage else _under_ddp(layout) if engine.is_ddp else _under_fsdp(layout, stage)
    sizes["activations"] = activation_bytes(layout, stage)
    saved = model.parameters - model.in_base
    if layout.on_cpu:
        # A checkpoint's copy is in host memory, which is a CPU worker's own.
        sizes["checkpoint"] = 4 * (saved + model.optimizer_state) * share
    if layout.config.cluster.device in ("npu", "auto") and layout.workers > 1:
        sizes["hccl"] = _COMMUNICATOR_BYTES * communicators(layout, stage)
    if layout.config.train.ema_decay and (layout.on_cpu or not engine.offload_optimizer):
        sizes["average"] = 4 * saved * (1 if engine.is_ddp else share)
    return {name: size / 2**20 for name, size in (sizes | {"total": sum(sizes.values())}).items()}


def communicators(layout: Layout, stage: StageSize) -> int:
    """How many a rank of that stage uses. A group of all ranks shares the world's, and a group of one needs none."""
    engine = layout.engine
    workers = layout.workers
    stages = layout.engine.pipeline_parallel
    if engine.name != "fsdp":
        # DeepSpeed makes a copy of the world's.
        return 2 if engine.stage else 1
    sizes = [layout.replicas, layout.span, engine.context_parallel]
    for degree in (engine.tensor_parallel, engine.expert_parallel):
        sizes += [layout.replicas, layout.span // degree, degree] if degree > 1 else []
    count = 1 + sum(1 < size < workers for size in [*sizes, stages])
    if stages == 1:
        return count
    # A link to a neighbouring stage has one for each direction, and a tied weight joins the two ends.
    is_end = stage.number == 0 or stage.is_last
    is_tied = layout.model.anatomy is not None and layout.model.anatomy.is_tied
    return count + (2 if is_end and engine.pipeline_chunks == 1 else 4) + (is_end and is_tied)


def _under_ddp(layout: Layout) -> dict[str, float]:
    """It keeps fp32 weights, and narrows them as it goes."""
    model = layout.model
    is_half = layout.working_bytes == 2
    narrow = model.narrowable if is_half else 0
    return {
        "weights": 4 * model.parameters - 2 * narrow,
        "gradients": 4 * model.trainable,
        "optimizer": 4 * model.optimizer_state,
        "buffers": 4 * model.largest_tensor + (2 * (model.parameters - narrow) if is_half else 0),
    }


def _under_fsdp(layout: Layout, stage: StageSize) -> dict[str, float]:
    model = layout.model
    share = stage.held / layout.model.parameters
    largest = max(unit.size for unit in stage.units) if model.anatomy else model.largest_block
    return {
        "weights": 4 * stage.held,
        "gradients": 4 * model.trainable * share,
        "optimizer": 4 * model.optimizer_state * share,
        # A block and the next one are gathered, and a block's gradient waits for its reduction.
        "buffers": largest * (2 * layout.working_bytes + 4),
    }


def _under_zero(layout: Layout) -> dict[str, float]:
    """ZeRO keeps working weights, and counts their fp32 master as the optimizer's."""
    engine = layout.engine
    model = layout.model
    workers = layout.workers
    working = layout.working_bytes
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
    engine = layout.engine
    cost = layout.model.cost
    anatomy = layout.model.anatomy
    working = layout.working_bytes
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
    kept = 0.0
    recomputed = 0.0
    for layer, count in stage.layers.items():
        stream, attention, feed_forward = _values_of_a_token(layout, anatomy, layer)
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


def _values_of_a_token(layout: Layout, anatomy: Anatomy, layer: LayerSize) -> tuple[float, float, float]:
    """On one rank of a tensor-parallel group: a layer's input; all that it keeps outside its feed-forward; the rest."""
    engine = layout.engine
    width = anatomy.width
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
