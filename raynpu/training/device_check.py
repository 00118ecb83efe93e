"""The short checks before training: a matmul with a known result, and all-reduces between pairs of ranks."""

from typing import Any

import torch
import torch.distributed as dist

from raynpu.accelerators.base import DTYPES, Accelerator
from raynpu.distributed.world import World
from raynpu.training.channel import DriverChannel
from raynpu.training.failures import WrongResult

_WIDTH = 128


def check_matmul(accelerator: Accelerator) -> None:
    """Raises WrongResult if the device gets a known matrix product wrong."""
    # With elements of -1, 0 and 1, every partial sum is exact in any dtype and any order.
    left, right = torch.randint(-1, 2, (2, _WIDTH, _WIDTH), generator=torch.Generator().manual_seed(0))
    for precision in dict.fromkeys(["fp32", accelerator.default_precision()]):
        on_device = [matrix.to(DTYPES[precision]).to(accelerator.device) for matrix in (left, right)]
        if wrong := int((torch.mm(*on_device).cpu().float() != left @ right).sum()):
            raise WrongResult(
                f"its device got {wrong} of the {_WIDTH**2} elements of a known product wrong in {precision}."
            )


def check_pairs(world: World, channel: DriverChannel, first_round: int) -> None:
    """Checks an all-reduce with two partners in turn. A rank that fails with both is the faulty one.

    A pair that hangs never gets to its second round, so the next attempt passes that round as `first_round`.
    """
    rounds = pairings(world.size)
    wrong_here = []
    for groups in rounds[first_round % len(rounds) :] + rounds[: first_round % len(rounds)]:
        (members,) = (group for group in groups if world.rank in group)
        # The first collective connects the pair. HCCL may take minutes for that, and has a time limit of its own.
        channel.mark("connecting in pairs", slow=True)
        with world.subgroup(groups) as group:
            values = _pattern(world.rank).to(world.accelerator.device)
            summing: Any = dist.all_reduce(values, group=group, async_op=True)
            channel.mark_device_work("the check of collectives in pairs")
            summing.wait()
            if not torch.equal(values.cpu(), torch.stack([_pattern(member) for member in members]).sum(0)):
                wrong_here.append(members)
    channel.mark("waiting for the other pairs", slow=True)
    if suspects := culprits(world.gather(wrong_here)):
        others = f" The fault may be in any of the ranks {suspects[:16]}." if len(suspects) > 1 else ""
        raise WrongResult(f"a sum of known values with another rank came out wrong.{others}", suspects)


def pairings(size: int) -> list[list[list[int]]]:
    """Returns each round's pairs: neighbours, which share a node, and then ranks half the world apart.

    An odd rank out joins the last pair.
    """
    half = size // 2
    odd = [size - 1] * (size % 2)
    near = [[2 * n, 2 * n + 1] for n in range(half)]
    far = [[n, n + half] for n in range(half)]
    rounds = [[*groups[:-1], groups[-1] + odd] for groups in (near, far)]
    return rounds[:1] if near == far else rounds


def culprits(wrong: list[list[list[int]]]) -> list[int]:
    """Returns the ranks with the most wrong sums. `wrong` lists, for each rank, the groups in which it got one."""
    most = max(map(len, wrong))
    return [rank for rank, groups in enumerate(wrong) if most and len(groups) == most]


def _pattern(rank: int) -> torch.Tensor:
    return torch.randint(-100, 100, (1 << 16,), generator=torch.Generator().manual_seed(rank)).float()
