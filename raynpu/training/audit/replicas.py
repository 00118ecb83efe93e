"""Compares the copies of a model with each other, after each has replayed the same micro-batch."""

import math
import operator
import statistics
from collections.abc import Callable

from raynpu.distributed.world import World
from raynpu.training.failures import WrongResult
from raynpu.training.probes import Probe, Reading

Readings = dict[Probe, Reading]

# Two norms agree within this share, while everything before them has agreed.
_LEAST_ALLOWED = 3e-4
# Rounding noise grows from module to module, by far less than this factor, and stays below that share.
_GROWTH = 20
_MOST_ALLOWED = 0.02
_GROSS = 0.5
# A difference must show with the same sign in so many replays, which noise does less than once in a million.
_REPLAYS = 12
# A device is to blame if its products are this many times further from the CPU's than the others' are.
_BIAS_RATIO = 3
_LEAST_BIAS = 2e-4


class Replicas:
    """The sets of ranks that each hold a whole model. A rank's counterparts do the same work in the other replicas."""

    def __init__(self, world: World, replica_workers: int, only_gross_errors: bool) -> None:
        self._extra_allowed = _GROSS if only_gross_errors else 0.0
        self._world = world
        self.count = world.size // replica_workers
        self._width = replica_workers // world.stages

    def replica_of(self, rank: int) -> int:
        return rank % self._world.stage_size // self._width

    def counterparts(self, rank: int) -> list[int]:
        """Returns the ranks that do the same work as this one, itself included."""
        return [other for other in range(self._world.size) if self._part_of(other) == self._part_of(rank)]

    def compare(self, readings: Readings, replay: Callable[[], Readings], bias: float) -> None:
        """Raises WrongResult on every rank if a replica's results differ from the others' in every replay.

        `bias` is that of this device's products, which settles who is wrong where there is no majority.
        """
        lasting = self._differences(readings)
        for _ in range(_REPLAYS - 1):
            if not self._world.any_rank(bool(lasting)):
                return
            readings = replay()
            again = self._differences(readings)
            lasting = {probe: sign for probe, sign in lasting.items() if again.get(probe) == sign}
        first = next(iter(lasting), None)
        found = self._world.gather(first and (list(readings).index(first), first))
        if any(found):
            _, rank, probe = min((each[0], rank, each[1]) for rank, each in enumerate(found) if each)
            is_counterpart = self._part_of(self._world.rank) == self._part_of(rank)
            own = readings[probe].norm if is_counterpart and probe in readings else None
            raise self._blame(probe, self._world.gather((own, bias)))

    def _part_of(self, rank: int) -> tuple[int, int]:
        """Returns what a rank has in common with its counterparts: its stage, and its place within a replica."""
        return rank // self._world.stage_size, rank % self._width

    def _differences(self, readings: Readings) -> dict[Probe, int]:
        """Returns the probes at which this rank differs from its counterpart in the first replica, each with a sign."""
        world = self._world
        part = self._part_of(world.rank)
        own = {} if self.replica_of(world.rank) else {part: {probe: each.norm for probe, each in readings.items()}}
        reference = world.share(world.reduce(own, operator.or_) or {}, source=0)[part]
        differences = {}
        noise = 0.0
        for probe, reading in readings.items():
            if probe in reference:
                error = _relative_error(reading.norm, reference[probe])
                allowed = min(max(_LEAST_ALLOWED, _GROWTH * noise), _MOST_ALLOWED) + 4 * reading.rounding
                if abs(error) > allowed + self._extra_allowed:
                    differences[probe] = 1 if error > 0 else -1
                noise = max(noise, abs(error))
        return differences

    def _blame(self, probe: Probe, of_ranks: list[tuple[float | None, float]]) -> WrongResult:
        """Decides who is wrong, from each rank's norm at the first probe that differs, and from its bias."""
        norms = {self.replica_of(rank): norm for rank, (norm, _) in enumerate(of_ranks) if norm is not None}
        finite = [norm for norm in norms.values() if math.isfinite(norm)]
        middle = statistics.median_low(finite)
        errors = {replica: abs(_relative_error(norm, middle)) for replica, norm in norms.items()}
        largest = max(errors.values())
        odd = {replica for replica, error in errors.items() if error >= largest / 4}
        if math.isfinite(largest) and 2 * len(odd) >= len(norms):
            odd = set(norms)
        suspects = [rank for rank in range(self._world.size) if self.replica_of(rank) in odd]
        biases = [bias for _, bias in of_ranks]
        worst = max(suspects, key=biases.__getitem__)
        if biases[worst] > _BIAS_RATIO * statistics.median_low(biases) + _LEAST_BIAS:
            suspects = [worst]
        size = f"differs by {largest:.2%}" if math.isfinite(largest) else "is not finite, unlike"
        other = "from another device's" if math.isfinite(largest) else "another device's"
        return WrongResult(f"on the same samples, {probe} {size} {other}.", suspects)


def _relative_error(norm: float, reference: float) -> float:
    if not (math.isfinite(norm) and math.isfinite(reference)):
        return 0.0 if math.isfinite(norm) == math.isfinite(reference) else math.inf
    return (norm - reference) / (min(norm, reference) or max(norm, reference) or 1.0)
