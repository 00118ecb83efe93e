"""Estimates the bytes that one device sends in a step, assuming ring collectives and evenly loaded experts."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.planner.layout import Layout, StageSize


class Flow(NamedTuple):
    """The bytes that one device sends in a step along one axis of parallelism."""

    axis: str
    bytes: float
    # The number of consecutive ranks that the group spreads over, which decides whether the traffic leaves the node.
    reach: int
    # Whether the traffic can overlap with computation.
    is_overlapped: bool


def stage_flows(layout: Layout, stage: StageSize) -> list[Flow]:
    """Returns all the traffic of one rank of this pipeline stage."""
    flows = list(_fsdp_flows(layout, stage) if layout.engine.name == "fsdp" else _ddp_or_zero_flows(layout))
    if anatomy := layout.model.anatomy:
        again = layout.recomputed_share(stage)
        for layer, count in stage.layers.items():
            flows += [flow._replace(bytes=flow.bytes * count) for flow in _layer_flows(layout, anatomy, layer, again)]
        flows += _embedding_and_pipeline_flows(layout, anatomy, stage)
    return [flow for flow in flows if flow.bytes]


def sent_mb(layout: Layout) -> dict[str, float]:
    """Returns one device's traffic in a step by axis, with a `total`, for the pipeline stage that sends the most."""
    flows = max(
        (stage_flows(layout, stage) for stage in layout.stages), key=lambda own: sum(flow.bytes for flow in own)
    )
    sent: dict[str, float] = {}
    for flow in flows:
        sent[flow.axis] = sent.get(flow.axis, 0) + flow.bytes / 2**20
    return sent | {"total": sum(sent.values())}


def _sent_fraction(ranks: int) -> float:
    """Returns the fraction of a tensor that each rank sends in an all-gather, a reduce-scatter or an all-to-all."""
    return 1 - 1 / ranks


def _ddp_or_zero_flows(layout: Layout) -> Iterator[Flow]:
    """Yields the traffic of gradients and weights under DDP or ZeRO."""
    model = layout.model
    stage = layout.engine.stage
    micro_batches = layout.batch.micro_batches
    if stage == 0:
        size = 2 * 4 * model.trainable
    elif stage < 3:
        # Gradients are reduced to their owners (all-reduced on CPUs), and then the weights are all-gathered.
        reductions = (2 if layout.on_cpu else 1) * (micro_batches if stage == 2 else 1)
        size = layout.compute_dtype_bytes * model.trainable * (reductions + 1)
    else:
        size = layout.compute_dtype_bytes * (2 * model.parameters + model.trainable) * micro_batches
    yield Flow("data", size * _sent_fraction(layout.workers), layout.workers, True)


def _fsdp_flows(layout: Layout, stage: StageSize) -> Iterator[Flow]:
    """Yields FSDP's all-gathers and reduce-scatters within a replica, then its all-reduce between replicas."""
    gradient = 4 * layout.model.trainable / layout.model.parameters
    size = sum(
        count * unit.size * _sent_fraction(unit.ranks) * (unit.gathers * layout.compute_dtype_bytes + gradient)
        for unit, count in stage.units.items()
    )
    yield Flow("data", size * layout.batch.micro_batches, layout.span, True)
    yield Flow(
        "data",
        2 * gradient * stage.local_parameters * _sent_fraction(layout.replicas),
        layout.span * layout.replicas,
        True,
    )


def _token_bytes(layout: Layout) -> float:
    """Returns the bytes of one value for each token that a tensor-parallel group processes in a step."""
    # A rank that has no sample for a micro-batch runs a filler.
    samples = max(layout.batch.largest_share, layout.batch.micro_batches)
    return samples * (layout.model.cost.tokens or 0) / layout.engine.context_parallel * layout.compute_dtype_bytes


def _layer_flows(layout: Layout, anatomy: Anatomy, layer: LayerSize, again: float) -> Iterator[Flow]:
    """Yields a layer's traffic for tensor, context and expert parallelism. A share `again` of them is recomputed."""
    engine = layout.engine
    width = anatomy.width
    token_bytes = _token_bytes(layout)
    tensor = engine.tensor_parallel
    context = engine.context_parallel
    expert = engine.expert_parallel
    passes = 2 + again
    blocks = 1 if layer.experts else 2
    # Recomputing stops before a dense layer's last reduction.
    exchanges = 2 * blocks * passes - again * (not layer.experts)
    summed = 2 * 4 * layer.whole * layout.batch.micro_batches
    yield Flow("tensor", (exchanges * width * token_bytes + summed) * _sent_fraction(tensor), tensor, False)
    key_value_heads = math.lcm(max(anatomy.key_value_heads // tensor, 1), context)
    in_heads = (anatomy.heads / tensor + key_value_heads) * (anatomy.query_width + anatomy.value_width)
    yield Flow("context", passes * in_heads * token_bytes * _sent_fraction(context), tensor * context, False)
    if layer.experts:
        expert_passes = 3 if engine.activation_checkpointing == "selective" else passes
        rows = 2 * expert_passes * anatomy.choices * width * token_bytes / tensor
        yield Flow("expert", rows * _sent_fraction(expert), expert, engine.overlap_experts)


def _embedding_and_pipeline_flows(layout: Layout, anatomy: Anatomy, stage: StageSize) -> Iterator[Flow]:
    """Yields the traffic of the embedding and the output layer, and the traffic between pipeline stages."""
    engine = layout.engine
    hidden = anatomy.width * _token_bytes(layout)
    tensor = engine.tensor_parallel
    is_first = stage.number == 0
    parts = anatomy.vocabulary_parts(engine)
    # The embedding all-reduces whole rows in each direction, and the output layer gathers its tokens.
    exchanges = 4 * engine.context_parallel * is_first + 2 * stage.is_last
    yield Flow("tensor", exchanges * hidden * _sent_fraction(parts), tensor, False)
    if engine.pipeline_parallel > 1:
        sends = 2 * engine.pipeline_chunks - is_first - stage.is_last
        size = sends * hidden / (tensor if anatomy.has_sequence_parallelism else 1)
        tied = 4 * anatomy.table / layout.span * (anatomy.is_tied and (is_first or stage.is_last))
        yield Flow("pipeline", size + tied, layout.workers, False)
