"""Checks that the collectives deliver known values, and that all copies of a weight are equal bit for bit."""

from collections import Counter, defaultdict

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from raynpu.config.optimization import CustomOptimizerConfig, MuonConfig
from raynpu.distributed.world import World
from raynpu.engines.base import Engine
from raynpu.optim.optimizers import MAX_MUON_RANKS
from raynpu.training.ema import Ema
from raynpu.training.failures import WrongResult

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int32}
# A device sums in int64 by making a copy in int64, so a large tensor is summed in parts.
_PART = 1 << 24
_KNOWN_VALUES = 1 << 16


def check_collectives(world: World) -> None:
    """Raises WrongResult on every rank if an all-reduce, reduce-scatter or all-gather of known values goes wrong."""
    size = world.size
    pattern = (torch.arange(size * -(-_KNOWN_VALUES // size)) % 251).float()
    expected = pattern * size + sum(rank % 7 for rank in range(size))
    own_part = expected.chunk(size)[world.rank]
    device = world.accelerator.device
    summed = (pattern + world.rank % 7).to(device)
    scattered = torch.empty_like(own_part, device=device)
    gathered = torch.empty_like(summed)
    dist.reduce_scatter_tensor(scattered, summed.clone())
    dist.all_gather_into_tensor(gathered, own_part.to(device, copy=True))
    dist.all_reduce(summed)
    is_right = torch.equal(torch.cat([summed, gathered, scattered]).cpu(), torch.cat([expected, expected, own_part]))
    if world.any_rank(not is_right):
        wrong = [rank for rank, right in enumerate(world.gather(is_right)) if not right]
        raise WrongResult("a collective of known values came out wrong.", wrong)


def check_copies(engine: Engine, ema: Ema) -> None:
    """Raises WrongResult on every rank if ranks that hold the same weights or optimizer state differ in them."""
    votes: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for rank, digests in enumerate(engine.world.gather(_digests(engine, ema))):
        for contents, digest in digests.items():
            votes[contents][rank] = digest
    for of_ranks in votes.values():
        commonest, count = Counter(of_ranks.values()).most_common(1)[0]
        if count < len(of_ranks):
            has_majority = 2 * count > len(of_ranks)
            suspects = [rank for rank, digest in of_ranks.items() if digest != commonest or not has_majority]
            raise WrongResult("its copy of the weights or the optimizer's state differs from another's.", suspects)


def _digests(engine: Engine, ema: Ema) -> dict[str, str]:
    """Returns a digest of the values for each set of tensors that other ranks hold too, by a digest of their names."""
    # Under tensor parallelism, some tensors have more copies than others.
    by_copies: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
    for shard in [*engine.shards(), *engine.base_weights(), *ema.shards]:
        if (shard.spread == "replicated" or shard.copy[1] > 1) and not _may_drift(engine, shard.name):
            # The ranks of a tensor-parallel group may each compute a gradient of their own, with its own rounding.
            by_copies[shard.copy[1]][f"{shard.name} {shard.start} {engine.world.tensor_rank}"] = shard.data
    if engine.options.config.engine.stage in (1, 2):
        # ZeRO shards the master weights, from which every rank gathers the weights that it computes with.
        by_copies[0] = dict(engine.model.named_parameters())
    digests = {}
    for tensors in by_copies.values():
        names = sorted(tensors)
        sums = [total.to(engine.world.accelerator.device) for name in names for total in _checksums(tensors[name])]
        values = torch.stack(sums).tolist() if sums else []
        digests[xxhash.xxh3_64_hexdigest(str(names).encode())] = xxhash.xxh3_64_hexdigest(str(values).encode())
    return digests


def _may_drift(engine: Engine, shard_name: str) -> bool:
    """Returns whether the copies of a tensor are updated with sums, which a device need not round alike each time."""
    config = engine.options.config
    name = shard_name.rpartition("/")[2]
    if config.engine.deterministic or engine.world.accelerator.kind == "cpu" or name not in engine.trainable_since:
        return False
    if isinstance(config.optimizer, MuonConfig):
        # Up to so many ranks share the work of one update. More form groups, which each compute it.
        is_computed_once = config.engine.is_ddp and engine.world.size <= MAX_MUON_RANKS
        is_weight = not shard_name.startswith("optimizer/")
        return is_weight and engine.options.roles[name].is_hidden_matrix and not is_computed_once
    return isinstance(config.optimizer, CustomOptimizerConfig)


def _checksums(tensor: Tensor) -> list[Tensor]:
    """Sums the tensor's bits as whole numbers, which any flipped bit changes and no order of the sum does."""
    bits = tensor.detach().reshape(-1).view(_INTEGERS.get(tensor.element_size(), torch.uint8))
    return [part.sum() for part in bits.split(_PART)]
