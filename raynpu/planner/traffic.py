"""The bytes that one device sends in a step, as ring collectives would send them, with evenly loaded experts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.planner.layout import Layout, StageSize


class Flow(NamedTuple):
    axis: str
    bytes: float
    # Its ranks lie among so many neighbours, which decides whether it leaves the node.
    reach: int
    # Whether it goes on beside the computation.
    is_overlapped: bool


def flows_of(layout: Layout, stage: StageSize) -> list[Flow]:
    flows = list(_of_sharded_weights(layout, stage) if layout.engine.name == "fsdp" else _of_whole_model(layout))
    if anatomy := layout.model.anatomy:
        for layer, count in stage.layers.items():
            flows += [flow._replace(bytes=flow.bytes * count) for flow in _of_layer(layout, anatomy, layer)]
        flows += _of_ends(layout, anatomy, stage)
    return [flow for flow in flows if flow.bytes]


def sent_mb(layout: Layout) -> dict[str, float]:
    """By axis, of the stage that sends most."""
    flows = max((flows_of(layout, stage) for stage in layout.stages), key=lambda own: sum(flow.bytes for flow in own))
    sent: dict[str, float] = {}
    for flow in flows:
        sent[flow.axis] = sent.get(flow.axis, 0) + flow.bytes / 2**20
    return sent | {"total": sum(sent.values())}


def _to_others(ranks: int) -> float:
    """The share of a whole that each rank sends in an all-gather, a reduce-scatter or an all-to-all."""
    return 1 - 1 / ranks


def _of_whole_model(layout: Layout) -> Iterator[Flow]:
    model = layout.model
    stage = layout.engine.stage
    micro_batches = layout.batch.micro_batches
    if stage == 0:
        size = 2 * 4 * model.trainable
    elif stage < 3:
        # Gradients go to their owners, or on CPUs to all ranks, and then the weights are gathered.
        reductions = (2 if layout.on_cpu else 1) * (micro_batches if stage == 2 else 1)
        size = layout.working_bytes * model.trainable * (reductions + 1)
    else:
        size = layout.working_bytes * (2 * model.parameters + model.trainable) * micro_batches
    yield Flow("data", size * _to_others(layout.workers), layout.workers, True)


def _of_sharded_weights(layout: Layout, stage: StageSize) -> Iterator[Flow]:
    gradient = 4 * layout.model.trainable / layout.model.parameters
    size = sum(
        count * unit.size * _to_others(unit.ranks) * (unit.gathers * layout.working_bytes + gradient)
        for unit, count in stage.units.items()
    )
    yield Flow("data", size * layout.batch.micro_batches, layout.span, True)
    yield Flow("data", 2 * gradient * stage.held * _to_others(layout.replicas), layout.span * layout.replicas, True)


def _token_bytes(layout: Layout) -> float:
    """For one value of each token that a tensor-parallel group has in a step."""
    # A rank that has no sample for a micro-batch runs a filler.
    samples = max(layout.batch.largest_share, layout.batch.micro_batches)
    return samples * (layout.model.cost.tokens or 0) / layout.engine.context_parallel * layout.working_bytes


def _of_layer(layout: Layout, anatomy: Anatomy, layer: LayerSize) -> Iterator[Flow]:
    engine = layout.engine
    width = anatomy.width
    token_bytes = _token_bytes(layout)
    tensor = engine.tensor_parallel
    context = engine.context_parallel
    expert = engine.expert_parallel
    # Forward, backward, and forward again.
    passes = 3 if engine.activation_checkpointing is True else 2
    blocks = 1 if layer.experts else 2
    # Recomputing stops before a dense layer's last reduction.
    exchanges = 2 * blocks * passes - (passes == 3 and not layer.experts)
    summed = 2 * 4 * layer.whole * layout.batch.micro_batches
    yield Flow("tensor", (exchanges * width * token_bytes + summed) * _to_others(tensor), tensor, False)
    key_value_heads = math.lcm(max(anatomy.key_value_heads // tensor, 1), context)
    in_heads = (anatomy.heads / tensor + key_value_heads) * (anatomy.query_width + anatomy.value_width)
    yield Flow("context", passes * in_heads * token_bytes * _to_others(context), tensor * context, False)
    if layer.experts:
        rows = 2 * (3 if engine.activation_checkpointing else 2) * anatomy.choices * width * token_bytes / tensor
        yield Flow("expert", rows * _to_others(expert), expert, False)


def _of_ends(layout: Layout, anatomy: Anatomy, stage: StageSize) -> Iterator[Flow]:
    engine = layout.engine
    hidden = anatomy.width * _token_bytes(layout)
    tensor = engine.tensor_parallel
    is_first = stage.number == 0
    parts = anatomy.vocabulary_parts(engine)
    # The embedding all-reduces whole rows in each direction, and the output layer gathers its tokens.
    exchanges = 4 * engine.context_parallel * is_first + 2 * stage.is_last
    yield Flow("tensor", exchanges * hidden * _to_others(parts), tensor, False)
    if engine.pipeline_parallel > 1:
        sends = 2 * engine.pipeline_chunks - is_first - stage.is_last
        size = sends * hidden / (tensor if anatomy.has_sequence_parallelism else 1)
        tied = 4 * anatomy.table / layout.span * (anatomy.is_tied and (is_first or stage.is_last))
        yield Flow("pipeline", size + tied, layout.workers, False)
