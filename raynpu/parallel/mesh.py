"""The device meshes of a pipeline stage's ranks, and the names of their axes. `World` fixes the order of the axes."""

import math
from dataclasses import dataclass

from torch.distributed import DeviceMesh, ProcessGroup

from raynpu.config.engine import EngineConfig
from raynpu.distributed.stage_links import StageLinks
from raynpu.distributed.world import World

# Ranks along this axis hold the same shards.
REPLICATE = "replicate"
# FSDP divides each weight along this one. It includes the context-parallel ranks.
SHARD = "shard"
# Tensor parallelism divides each layer along this one.
TENSOR = "tensor"
# Expert parallelism divides each layer's experts along this one. Its ranks have different tokens.
EXPERT = "expert"


@dataclass(frozen=True)
class Meshes:
    """The meshes that FSDP shards over, and the groups of the other kinds of parallelism."""

    # For weights that only FSDP divides. They are sharded over all ranks of a replica, so none is held twice.
    data: DeviceMesh
    # For the blocks that tensor parallelism divides, and for experts: the ranks that hold the same part of them.
    data_beside_tensor: DeviceMesh
    data_beside_expert: DeviceMesh
    # Each of the rest is None where its degree is 1.
    tensor: DeviceMesh | None
    expert_group: ProcessGroup | None
    context_group: ProcessGroup | None
    links: StageLinks | None


def build_meshes(world: World, engine: EngineConfig) -> Meshes:
    span = engine.shard_span(world.size, math.gcd(*world.gather(world.info.local_size)))
    replicas = world.stage_size // span
    data = world.mesh(**{REPLICATE: replicas, SHARD: span})

    def split(axis: str, degree: int) -> tuple[DeviceMesh, DeviceMesh | None]:
        if degree == 1:
            return data, None
        mesh = world.mesh(**{REPLICATE: replicas, SHARD: span // degree, axis: degree})
        return mesh[(REPLICATE, SHARD) if replicas > 1 else SHARD], mesh[axis]

    beside_tensor, tensor = split(TENSOR, engine.tensor_parallel)
    beside_expert, expert = split(EXPERT, engine.expert_parallel)
    return Meshes(
        data,
        beside_tensor,
        beside_expert,
        tensor,
        expert_group=None if expert is None else expert.get_group(),
        context_group=world.group_along(engine.context_parallel, stride=engine.tensor_parallel),
        links=StageLinks(world, is_ring=engine.pipeline_chunks > 1) if world.stages > 1 else None,
    )
