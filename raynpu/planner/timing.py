"""Estimates the time of a step from a device's compute rate and the bandwidth of its links."""

from dataclasses import dataclass

from raynpu.config.schema import Config
from raynpu.planner.activations import activations
from raynpu.planner.layout import Layout, StageSize
from raynpu.planner.traffic import stage_flows

# The fraction of a device's rate on large matrix products that a whole step reaches, with all its other operators.
EFFICIENCY = 0.6
# The fraction of the overlappable communication that really overlaps with computation.
OVERLAP = 0.75
# The default `Rates`, for an Atlas A2 and for an H100. All are assumed, not measured.
_DEFAULT_RATES = {"npu": (280.0, 100.0, 20.0), "cuda": (700.0, 350.0, 45.0)}
# The fraction of the forward pass that is in the feed-forward blocks, which `selective` recomputes.
_FEED_FORWARD = 0.6
# The assumed rate between a device and its host, in each direction: that of PCIe 4.0 with 16 lanes.
_HOST_GB_S = 25.0


@dataclass(frozen=True)
class Rates:
    """A device's matrix-product rate, and its bus bandwidth within a node and between nodes."""

    matmul_tflops: float
    node_gb_s: float
    network_gb_s: float


def cluster_rates(config: Config) -> Rates | None:
    """Returns the config's rates, completed by defaults. Returns None if the device's compute rate is unknown."""
    cluster = config.cluster
    if cluster.device not in _DEFAULT_RATES and cluster.matmul_tflops is None:
        return None
    tflops, in_node, between_nodes = _DEFAULT_RATES.get(cluster.device, _DEFAULT_RATES["npu"])
    return Rates(cluster.matmul_tflops or tflops, cluster.node_gb_s or in_node, cluster.network_gb_s or between_nodes)


def bubble(layout: Layout) -> float:
    """Returns the fraction of a step for which a stage of a balanced pipeline is idle."""
    stages = layout.engine.pipeline_parallel
    micro_batches = layout.batch.micro_batches
    busy = layout.engine.pipeline_chunks * micro_batches
    # With fewer micro-batches than stages, each further chunk waits for the ring too.
    idle = stages - 1 + (layout.engine.pipeline_chunks - 1) * max(stages - micro_batches, 0)
    return idle / (busy + idle)


def seconds_per_step(layout: Layout, rates: Rates) -> float | None:
    """Returns the estimated time of a step, or None if the model's FLOPs are unknown or its state is offloaded."""
    if layout.model.cost.flops is None or layout.engine.offload_optimizer or layout.engine.offload_parameters:
        return None
    return max(_stage_seconds(layout, stage, rates) for stage in layout.stages) / (1 - bubble(layout))


def tokens_per_s(layout: Layout, seconds: float) -> float | None:
    """Returns the throughput of all workers together, for a step that takes `seconds`."""
    tokens = layout.model.cost.tokens
    return tokens * layout.batch.batch_size / seconds if tokens else None


def mfu(layout: Layout, rates: Rates, seconds: float) -> float:
    """Returns the model FLOPs utilisation, a fraction of the devices' peak that leaves recomputation out."""
    peak_tflops = layout.config.cluster.peak_tflops or rates.matmul_tflops
    return (layout.model.cost.flops or 0) * layout.batch.batch_size / seconds / (layout.workers * peak_tflops * 1e12)


def _stage_seconds(layout: Layout, stage: StageSize, rates: Rates) -> float:
    engine = layout.engine
    anatomy = layout.model.anatomy
    share = 1.0
    if anatomy and engine.pipeline_parallel > 1:
        own = sum(layer.active * count for layer, count in stage.layers.items()) + anatomy.table * stage.is_last
        share = own / (anatomy.active_in_layers + anatomy.table)
    samples = max(layout.batch.largest_share, layout.batch.micro_batches)
    cost = layout.model.cost
    is_selective = engine.activation_checkpointing == "selective"
    recomputed = _FEED_FORWARD if is_selective else layout.recomputed_share(stage)
    flops = ((cost.flops or 0) + cost.forward_flops * recomputed) * samples * share
    computing = flops / (engine.tensor_parallel * engine.context_parallel) / (EFFICIENCY * rates.matmul_tflops * 1e12)
    # Offloaded activations leave behind the forward pass, and come back behind the backward pass.
    copying = activations(layout, stage).offloaded * layout.batch.micro_batches / _HOST_GB_S / 1e9
    forward = computing * cost.forward_flops / ((cost.flops or 1) + cost.forward_flops * recomputed)
    computing = max(forward, copying) + max(computing - forward, copying)
    waiting = {False: 0.0, True: 0.0}
    for flow in stage_flows(layout, stage):
        is_in_node = flow.reach <= layout.config.cluster.node_devices
        waiting[flow.is_overlapped] += flow.bytes / (rates.node_gb_s if is_in_node else rates.network_gb_s) / 1e9
    hidden = min(OVERLAP * waiting[True], computing)
    return computing + waiting[False] + waiting[True] - hidden
