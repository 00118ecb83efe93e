"""A model's size, a way to spread it over workers, and what each stage of that layout holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from raynpu.config.engine import EngineConfig
from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.models.anatomy import Anatomy, LayerSize
from raynpu.models.spec import SampleCost
from raynpu.tasks.base import Task


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    trainable: int
    optimizer_state: int
    largest_tensor: int
    # The most parameters that FSDP gathers at once.
    largest_block: int
    cost: SampleCost
    anatomy: Anatomy | None
    tensor_parallel_degrees: list[int]
    # Whether the optimizer works under DDP alone.
    needs_whole_tensors: bool
    # The parameters that a LoRA run does not save, and those of them that DDP holds in the working precision.
    in_base: int
    narrowable: int
    # A search tries thousands of layouts that differ in their micro-batch or their recomputing alone.
    known_stages: dict[Any, list[StageSize]] = field(default_factory=dict, init=False, compare=False)


def size_of(task: Task, meta_model: nn.Module, optimizer_state: int, needs_whole_tensors: bool) -> ModelSize:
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
        narrowable=sum(weight.numel() for weight in spec.narrowable_weights(meta_model)),
    )


@dataclass(frozen=True)
class Unit:
    """Parameters that FSDP gathers together, as one rank sees them."""

    size: float
    # The ranks that shard it, and how many times a micro-batch gathers it.
    ranks: int
    gathers: int = 2


@dataclass(frozen=True)
class StageSize:
    number: int
    # How many it has of each kind of layer.
    layers: Counter[LayerSize]
    is_last: bool
    units: Counter[Unit]

    @cached_property
    def held(self) -> float:
        """The parameters in one rank's shards."""
        return sum(unit.size / unit.ranks * count for unit, count in self.units.items())


@dataclass(frozen=True)
class Layout:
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
    def working_bytes(self) -> int:
        """`precision: auto` counts as half precision unless the device is the CPU."""
        return 4 if self.engine.precision == "fp32" or (self.engine.precision == "auto" and self.on_cpu) else 2

    @cached_property
    def span(self) -> int:
        """The workers that share one copy of a stage."""
        return self.engine.shard_span(self.workers, self.config.cluster.node_devices)

    @property
    def replicas(self) -> int:
        return max(self.workers // self.engine.pipeline_parallel // self.span, 1)

    @cached_property
    def stages(self) -> list[StageSize]:
        """Of stages that are alike, only the first, which holds the most activations."""
        engine = self.engine
        key = tuple(engine.degrees.items()), engine.pipeline_chunks, str(engine.pipeline_layers), self.span
        if key not in self.model.known_stages:
            self.model.known_stages[key] = list(self._distinct_stages())
        return self.model.known_stages[key]

    def _distinct_stages(self) -> Iterator[StageSize]:
        anatomy = self.model.anatomy
        count = self.engine.pipeline_parallel
        if anatomy is None:
            yield StageSize(0, Counter(), True, Counter([Unit(self.model.parameters, self.span)]))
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

    def _units(self, anatomy: Anatomy, layers: Counter[LayerSize], is_first: bool, is_last: bool) -> Counter[Unit]:
        tensor = self.engine.tensor_parallel
        expert = self.engine.expert_parallel
        # LoRA's adapters, and whatever else the user has added.
        rest = self.model.parameters - anatomy.parameters
        units: Counter[Unit] = Counter([Unit(rest, self.span, 1)] if is_last else [])
        for layer, count in layers.items():
            own_unit = layer.experts if tensor * expert > 1 else 0
            units[Unit(layer.divided / tensor + layer.whole + layer.experts - own_unit, self.span // tensor)] += count
            units[Unit(own_unit / expert, self.span // expert)] += count
        parts = anatomy.vocabulary_parts(self.engine)
        # An embedding's backward pass needs no weight, and an output layer stays gathered.
        if is_first or (is_last and anatomy.is_tied):
            units[Unit(anatomy.table / parts, self.span // parts, 1)] += 1
        if is_last and not anatomy.is_tied:
            units[Unit(anatomy.table / parts, self.span // parts, 1)] += 1
        return units
