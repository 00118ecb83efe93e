"""The named axes that the ranks are arranged along. Axes that talk more are further in, and so stay within a node."""

import math
from dataclasses import dataclass
from typing import Any

from raynpu.config.schema import EngineConfig
from raynpu.distributed.world import World

# Ranks along this axis hold the same shards.
REPLICATE = "replicate"
# FSDP divides each weight along this one.
SHARD = "shard"
# Tensor parallelism divides each layer along this one.
TENSOR = "tensor"


@dataclass(frozen=True)
class Meshes:
    # For weights that tensor parallelism leaves whole. They are sharded over its ranks too, so none is held twice.
    data: Any
    # For the blocks that tensor parallelism divides: the ranks that hold the same part of them.
    data_beside_tensor: Any
    # None without tensor parallelism.
    tensor: Any


def build_meshes(world: World, engine: EngineConfig) -> Meshes:
    on_every_node = math.gcd(*world.gather(world.info.local_size))
    span, degree = engine.shard_span(world.size, on_every_node), world.tensor_parallel
    replicas = world.size // span
    data = world.mesh(**{REPLICATE: replicas, SHARD: span})
    if degree == 1:
        return Meshes(data, data, None)
    mesh = world.mesh(**{REPLICATE: replicas, SHARD: span // degree, TENSOR: degree})
    return Meshes(data, mesh[(REPLICATE, SHARD) if replicas > 1 else SHARD], mesh[TENSOR])
