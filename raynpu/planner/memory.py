"""Estimates the memory that one device needs under a layout.

Gradients grow while activations shrink, so the estimate is the largest of four moments in a step.
"""

import os
from typing import NamedTuple

from raynpu.config.schema import Config
from raynpu.planner.activations import activations
from raynpu.planner.layout import Layout, StageSize

# The share of a device's memory that a layout may use. The rest is left to the runtime and to fragmentation.
USABLE_SHARE = 0.85
_DEFAULT_MEMORY_GB = {"npu": 64, "auto": 64, "cuda": 80}
_DEFAULT_HCCL_BUFFER_MB = 200
# The one mask that Ascend's fused attention takes for any length.
_MASK_BYTES = 2048 * 2048
# As in `engines.zero`.
_ZERO_BUCKET_ELEMENTS = 50_000_000


class _EngineBytes(NamedTuple):
    """What an engine holds on one rank, apart from activations."""

    weights: float
    gradients: float
    optimizer: float
    # All that it holds beside the weights and the optimizer's state: during the loss, as the backward pass enters the
    # layers, as that pass ends, and during the update.
    in_loss: float
    in_backward: float
    after_backward: float
    in_update: float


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
    held = _zero_bytes(layout) if engine.stage else _ddp_bytes(layout) if engine.is_ddp else _fsdp_bytes(layout, stage)
    values = activations(layout, stage)
    sizes = {"weights": held.weights, "gradients": held.gradients, "optimizer": held.optimizer}
    sizes["activations"] = values.kept + max(values.in_loss, values.in_backward)
    moments = [
        held.in_loss + values.kept + values.in_loss,
        held.in_backward + values.kept + values.in_backward,
        held.after_backward,
        held.in_update,
    ]
    mask = _MASK_BYTES if layout.on_npu and engine.fused_ops and model.cost.tokens else 0
    beyond = mask + max(moments) - held.gradients - sizes["activations"]
    # Below zero, that is memory which the gradients take over from the activations.
    sizes["buffers" if beyond >= 0 else "reused"] = beyond
    # The fraction of the model that is in one rank's shards.
    share = stage.local_parameters / model.parameters
    saved = model.parameters - model.in_base
    if layout.on_cpu:
        # A checkpoint is copied to host memory, which on a CPU worker is also the device's memory.
        sizes["checkpoint"] = 4 * (saved + model.optimizer_state) * share
    if layout.on_npu and (layout.workers > 1 or not engine.is_ddp):
        sizes["hccl"] = _communicator_bytes() * communicator_count(layout, stage)
    if layout.config.train.ema_decay and (layout.on_cpu or not engine.offload_optimizer):
        sizes["average"] = 4 * saved * (1 if engine.is_ddp else share)
    return {name: size / 2**20 for name, size in (sizes | {"total": sum(sizes.values())}).items()}


def _communicator_bytes() -> int:
    """Returns the size of the two buffers that HCCL keeps on the device for each communicator."""
    megabytes = os.environ.get("HCCL_BUFFSIZE", "")
    return 2 * (int(megabytes) if megabytes.isdigit() else _DEFAULT_HCCL_BUFFER_MB) * 2**20


def communicator_count(layout: Layout, stage: StageSize) -> int:
    """Returns the number of HCCL communicators that a rank of this stage uses.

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


def _output_table(layout: Layout) -> float:
    """Returns the elements of one rank's output layer, or 0 where the model's anatomy is unknown."""
    anatomy = layout.model.anatomy
    return anatomy.table / anatomy.vocabulary_parts(layout.engine) if anatomy else 0


def _trained_table(layout: Layout) -> float:
    """Returns the elements of that layer's gradient, which the loss computes in fp32."""
    return 0 if layout.model.in_base else _output_table(layout)


def _table_gradient_in_loss(layout: Layout) -> float:
    """Returns the bytes of the output layer's gradient, and in half precision those of one chunk's part of it."""
    return _trained_table(layout) * (6 if layout.compute_dtype_bytes == 2 else 4)


def _is_tied(layout: Layout) -> bool:
    return layout.model.anatomy is not None and layout.model.anatomy.is_tied


def _ddp_bytes(layout: Layout) -> _EngineBytes:
    """Returns the bytes under DDP, which keeps fp32 weights and casts them in the forward pass."""
    model = layout.model
    is_half = layout.compute_dtype_bytes == 2
    narrow = model.frozen_in_autocast_dtype if is_half else 0
    gradients = 4 * model.trainable
    accumulates = layout.batch.micro_batches > 1
    # Several workers keep their gradients in DDP's buckets.
    earlier = gradients if layout.workers > 1 or accumulates else 0
    # An embedding is looked up in fp32.
    embedding = 0 if _is_tied(layout) else _trained_table(layout)
    casts = 2 * (model.parameters - narrow - embedding) if is_half else 0
    layer_casts = max(casts - 2 * _trained_table(layout), 0) * (1 - layout.recomputed_share(layout.stages[0]))
    # A gradient exists on its own before it is added to its bucket. A tied one waits for the embedding's part.
    copies = (earlier > 0) + (accumulates or _is_tied(layout))
    largest = min(model.largest_tensor, model.trainable)
    return _EngineBytes(
        weights=4 * model.parameters - 2 * narrow,
        gradients=gradients,
        optimizer=4 * model.optimizer_state,
        in_loss=earlier + casts + _table_gradient_in_loss(layout),
        in_backward=earlier + layer_casts + 4 * _trained_table(layout) * (not earlier or _is_tied(layout)),
        after_backward=gradients + 4 * largest * copies,
        in_update=gradients,
    )


def _fsdp_bytes(layout: Layout, stage: StageSize) -> _EngineBytes:
    model = layout.model
    working = layout.compute_dtype_bytes
    share = stage.local_parameters / model.parameters
    gradients = 4 * model.trainable * share
    earlier = gradients if layout.batch.micro_batches > 1 else 0
    layers = [unit.size for unit in stage.units if unit.gathers > 1]
    block = max(layers) if model.anatomy else model.largest_block
    # The current block and the next are all-gathered, and one block's fp32 gradient awaits its reduce-scatter.
    in_layers = block * (2 * working + 4 * model.trainable / model.parameters)
    table = _output_table(layout) if stage.is_last or stage.number == 0 else 0
    trained = min(table, _trained_table(layout))
    if _is_tied(layout):
        # It stays gathered, and the output layer's part of its gradient waits for the embedding's.
        in_loss = table * working
        in_backward = (table + trained) * working
        after_backward = table * working + trained * (working + 4)
    else:
        in_loss = 2 * table * working
        in_backward = trained * 4
        after_backward = trained * (working + 4)
    return _EngineBytes(
        weights=4 * stage.local_parameters,
        gradients=gradients,
        optimizer=4 * model.optimizer_state * share,
        in_loss=earlier + block * working + (in_loss + _table_gradient_in_loss(layout)) * stage.is_last,
        in_backward=earlier + max(in_layers + in_backward * _is_tied(layout), in_backward),
        after_backward=gradients + max(in_layers, after_backward + 4 * block),
        in_update=gradients,
    )


def _zero_bytes(layout: Layout) -> _EngineBytes:
    """Returns the bytes under ZeRO. The fp32 master weights count as optimizer state."""
    engine = layout.engine
    model = layout.model
    workers = layout.workers
    working = layout.compute_dtype_bytes
    has_optimizer = layout.on_cpu or not engine.offload_optimizer
    has_weights = layout.on_cpu or not engine.offload_parameters
    has_master = engine.stage < 3 or working < 4
    accumulates = layout.batch.micro_batches > 1
    whole = working * model.trainable * (engine.stage == 1)
    part = working * model.trainable / workers * has_optimizer
    largest = working * min(model.largest_tensor, model.trainable)
    if engine.stage == 3:
        # Its gradients and a bucket are allocated once. The weights that it gathers ahead fill up to four more.
        bucket = working * min(max(model.parameters // 64, 1 << 16), _ZERO_BUCKET_ELEMENTS)
        earlier = part + 5 * bucket + working * model.largest_tensor
        reducing = largest
        after_backward = earlier + 2 * largest
        in_update = part
    else:
        # On a device, stage 2 fills one bucket while it reduces another.
        buckets = 2 if engine.stage == 2 and not layout.on_cpu else 1
        reducing = buckets * working * min(model.trainable, _ZERO_BUCKET_ELEMENTS)
        earlier = accumulates * (whole + reducing if engine.stage == 1 else part)
        reducing *= not (engine.stage == 1 and accumulates)
        added = max(part * (1 + (accumulates and engine.stage == 2)), largest)
        after_backward = max(whole, earlier * (engine.stage == 1)) + reducing + added
        # A rank's share of the gradient is flattened, and then copied to fp32.
        in_update = 8 * model.trainable / workers * has_optimizer
    return _EngineBytes(
        weights=working * model.parameters / (workers if engine.stage == 3 else 1) * has_weights,
        gradients=whole + part,
        optimizer=4 * (model.trainable * has_master + model.optimizer_state) / workers * has_optimizer,
        in_loss=earlier + _table_gradient_in_loss(layout),
        in_backward=earlier + reducing + working * _trained_table(layout) * _is_tied(layout),
        after_backward=after_backward,
        in_update=in_update,
    )
