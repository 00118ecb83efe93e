"""A model's size, a parallel layout of the model over workers, and what each pipeline stage of that layout holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

from torch import nn

from raynpu.config.engine import EngineConfig
from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.models.spec import SampleCost
from raynpu.tasks.base import Task


@dataclass(frozen=True)
class ModelSize:
    """What the planner knows about a model. Sizes are numbers of elements, not bytes."""

    parameters: int
    trainable: int
    optimizer_state: int
    largest_tensor: int
    # The most parameters that FSDP all-gathers at once.
    largest_block: int
    cost: SampleCost
    anatomy: Anatomy | None
    tensor_parallel_degrees: list[int]
    # Whether the optimizer cannot work on shards, and so runs only under DDP.
    needs_whole_tensors: bool
    # The frozen parameters of a LoRA run's base model, which its checkpoints leave out.
    in_base: int
    # The frozen parameters that DDP stores in the autocast dtype instead of fp32.
    frozen_in_autocast_dtype: int
    # A cache for `Layout.stages`. A search tries thousands of layouts that differ only in micro-batch or recomputation.
    stage_cache: dict[Hashable, list[StageSize]] = field(default_factory=dict, init=False, compare=False)


def measure_model(task: Task, meta_model: nn.Module, optimizer_state: int, needs_whole_tensors: bool) -> ModelSize:
    """Measures a model that was built on the meta device."""
    parameters = list(meta_model.parameters())
    blocks = [set(block.parameters()) for block in task.blocks(meta_model)]
    blocks.append(set(parameters).difference(*blocks))
    spec = task.model_spec
    frozen = sum(parameter.numel() for parameter in parameters if not parameter.requires_grad)
    return ModelSize(
        parameters=sum(parameter.numel() for parameter in parameters),
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        optimizer_state=optimizer_state,
        largest_tensor=max((parameter.numel() for parameter in parameters), default=0),
        largest_block=max(sum(parameter.numel() for parameter in block) for block in blocks),
        cost=spec.sample_cost(),
        anatomy=spec.division.anatomy(),
        tensor_parallel_degrees=spec.division.tensor_parallel_degrees(),
        needs_whole_tensors=needs_whole_tensors,
        in_base=frozen if spec.lora else 0,
        frozen_in_autocast_dtype=sum(weight.numel() for weight in spec.castable_weights(meta_model)),
    )


@dataclass(frozen=True)
class FsdpUnit:
    """A group of parameters that FSDP all-gathers together, as one rank sees it."""

    size: float
    # The number of ranks that shard the unit, and the number of all-gathers of it in each micro-batch.
    ranks: int
    gathers: int = 2


@dataclass(frozen=True)
class StageSize:
    """The layers and FSDP units of one pipeline stage. Without a pipeline, the whole model is one stage."""

    number: int
    # The number of layers of each kind.
    layers: Counter[LayerSize]
    is_last: bool
    units: Counter[FsdpUnit]

    @cached_property
    def local_parameters(self) -> float:
        """Returns the number of parameters in one rank's shards."""
        return sum(unit.size / unit.ranks * count for unit, count in self.units.items())


@dataclass(frozen=True)
class Layout:
    """One way to train a model: the engine's settings, the number of workers and the largest micro-batch."""

    config: Config
    model: ModelSize
    engine: EngineConfig
    workers: int
    micro_batch_limit: int | None

    @cached_property
    def batch(self) -> BatchLayout:
        groups = max(self.workers // self.engine.workers_per_sample, 1)
        return BatchLayout(self.config.train.batch_size, groups, self.micro_batch_limit)

    @property
    def on_cpu(self) -> bool:
        return self.config.cluster.device == "cpu"

    @property
    def on_npu(self) -> bool:
        """Whether the devices are NPUs, which `cluster.device=auto` is taken to mean."""
        return self.config.cluster.device in ("npu", "auto")

    @property
    def offloads_activations(self) -> bool:
        return self.engine.offload_activations and not self.on_cpu

    @property
    def compute_dtype_bytes(self) -> int:
        """Returns the bytes per element of the compute dtype. `auto` counts as half precision, except on the CPU."""
        return 4 if self.engine.precision == "fp32" or (self.engine.precision == "auto" and self.on_cpu) else 2

    @cached_property
    def span(self) -> int:
        """Returns the number of workers over which FSDP shards one copy of a pipeline stage."""
        return self.engine.shard_span(self.workers, self.config.cluster.node_devices)

    @property
    def replicas(self) -> int:
        """Returns the number of copies of each pipeline stage under FSDP."""
        return max(self.workers // self.engine.pipeline_parallel // self.span, 1)

    def recomputed_share(self, stage: StageSize) -> float:
        """Returns the fraction of a stage's layers that are recomputed whole."""
        layers = stage.layers.total() or self.model.cost.layers or 1
        return self.engine.recomputed_layers(layers) / layers

    @cached_property
    def stages(self) -> list[StageSize]:
        """Returns the distinct pipeline stages. Of equal stages, the first is kept: it holds most activations."""
        engine = self.engine
        key = tuple(engine.degrees.items()), engine.pipeline_chunks, str(engine.pipeline_layers), self.span
        if key not in self.model.stage_cache:
            self.model.stage_cache[key] = list(self._distinct_stages())
        return self.model.stage_cache[key]

    def _distinct_stages(self) -> Iterator[StageSize]:
        anatomy = self.model.anatomy
        count = self.engine.pipeline_parallel
        if anatomy is None:
            yield StageSize(0, Counter(), True, Counter([FsdpUnit(self.model.parameters, self.span)]))
            return
        ends = pairwise([0, *accumulate(anatomy.chunk_sizes(self.engine))])
        chunks = [anatomy.layers[start:stop] for start, stop in ends]
        seen = []
        for stage in range(count):
            layers = Counter(layer for chunk in chunks[stage::count] for layer in chunk)
            kind = layers, stage == 0, stage == count - 1
            if kind not in seen:
                seen.append(kind)
                yield StageSize(stage, layers, stage == count - 1, self._units(anatomy, *kind))

    def _units(self, anatomy: Anatomy, layers: Counter[LayerSize], is_first: bool, is_last: bool) -> Counter[FsdpUnit]:
        """Counts the FSDP units of a stage that has these layers."""
        tensor = self.engine.tensor_parallel
        expert = self.engine.expert_parallel
        # LoRA's adapters, and whatever else the user has added.
        rest = self.model.parameters - anatomy.parameters
        units: Counter[FsdpUnit] = Counter([FsdpUnit(rest, self.span, 1)] if is_last else [])
        for layer, count in layers.items():
            # Under tensor or expert parallelism, a layer's experts form a unit of their own.
            own_unit = layer.experts if tensor * expert > 1 else 0
            size = layer.divided / tensor + layer.whole + layer.experts - own_unit
            units[FsdpUnit(size, self.span // tensor)] += count
            units[FsdpUnit(own_unit / expert, self.span // expert)] += count
        parts = anatomy.vocabulary_parts(self.engine)
        # These are all-gathered once: an embedding's backward pass needs no weight, and an output layer stays gathered.
        if is_first or (is_last and anatomy.is_tied):
            units[FsdpUnit(anatomy.table / parts, self.span // parts, 1)] += 1
        if is_last and not anatomy.is_tied:
            units[FsdpUnit(anatomy.table / parts, self.span // parts, 1)] += 1
        return units
