"""Finds hung and slow ranks from their heartbeats."""

import statistics
import time
from collections import deque
from dataclasses import dataclass

from raynpu.config.schema import RecoveryConfig
from raynpu.distributed.rank_info import RankInfo
from raynpu.training.channel import BEAT_S
from raynpu.training.messages import Heartbeat, Pace, Slowest

_MIN_AUTO_LIMIT_S = 60
# A rank that has been silent for this long is no longer believed to be waiting for its data.
_OUTAGE_REPORT_LASTS_S = 10


@dataclass(frozen=True)
class Hang:
    """The ranks that are blamed for a stall, and how long it has lasted."""

    ranks: list[int]
    seconds: float
    # Whether those ranks have stopped sending heartbeats.
    silent: bool
    # Whether the first of them was stopped by a signal, which is no fault of its device.
    frozen: bool
    # The last heartbeat of the first of them.
    beat: Heartbeat


class Watchdog:
    """Detects that no rank makes progress, and finds the ranks that hold up the others.

    Its clock advances only in `tick`, by at most a second, so a pause of the driver itself is not taken for a hang.
    """

    def __init__(self, ranks: int, recovery: RecoveryConfig, stages: int = 1) -> None:
        self._recovery = recovery
        self._stage_size = ranks // stages
        self.beats = [Heartbeat(mark=-1)] * ranks
        # Each rank's stack at its current position, if it has sent one.
        self.stacks: dict[int, str] = {}
        self._last_heartbeat_at = [0.0] * ranks
        self._slow = set(range(ranks))
        self._on_device = set[int]()
        self._frozen = set[int]()
        self._ended = set[int]()
        # For each rank that cannot read its data, since when.
        self._waiting_since: dict[int, float] = {}
        self._step_times: deque[float] = deque(maxlen=20)
        self._clock = self._advanced_at = 0.0

    def record_heartbeat(self, rank: int, beat: Heartbeat) -> None:
        earlier = self.beats[rank]
        if beat.mark != earlier.mark:
            self._advanced_at = self._clock
            self.stacks.pop(rank, None)
            if rank == 0 and beat.pace:
                self._step_times.append(beat.pace.last_step_s)
        if beat.patience != earlier.patience:
            self._slow.discard(rank)
            self._on_device.discard(rank)
            if beat.patience == "slow":
                self._slow.add(rank)
            elif beat.patience == "device":
                self._on_device.add(rank)
        if beat.outage:
            self._waiting_since.setdefault(rank, self._clock)
        else:
            self._waiting_since.pop(rank, None)
        if beat.stack:
            self.stacks[rank] = beat.stack
        self.beats[rank] = beat
        self._last_heartbeat_at[rank] = self._clock

    def set_frozen(self, rank: int, frozen: bool) -> None:
        if frozen:
            self._frozen.add(rank)
        else:
            self._frozen.discard(rank)

    def set_ended(self, rank: int) -> None:
        self._ended.add(rank)

    def waiting_for_data(self) -> dict[int, float]:
        """Returns the ranks that cannot reach their data's store, each with the seconds that it has waited."""
        return {
            rank: self._clock - since
            for rank, since in self._waiting_since.items()
            if rank not in self._ended and self._clock - self._last_heartbeat_at[rank] < _OUTAGE_REPORT_LASTS_S
        }

    def tick(self, seconds: float) -> Hang | None:
        """Advances the clock, and returns a `Hang` if no rank has made progress within the time limit."""
        self._clock += min(seconds, 1.0)
        # One rank that waits for data holds up all the others. That rank enforces the time limit itself.
        if self.waiting_for_data() and not self._frozen:
            self._advanced_at = self._clock
        stalled = self._clock - self._advanced_at
        if stalled <= max(self._limit(), 1):
            return None
        if not (running := [rank for rank in range(len(self.beats)) if rank not in self._ended]):
            return None
        quiet_s = max(stalled / 2, 4 * BEAT_S)
        silent = [
            rank for rank in running if rank in self._frozen or self._clock - self._last_heartbeat_at[rank] > quiet_s
        ]
        if self._frozen - self._ended:
            stuck = sorted(self._frozen - self._ended)
        elif self._on_device - self._ended:
            stuck = sorted(self._on_device - self._ended)
        elif silent:
            stuck = silent
        else:
            stuck = self._furthest_behind(running)
        return Hang(stuck, stalled, stuck[0] in silent, stuck[0] in self._frozen, self.beats[stuck[0]])

    def _furthest_behind(self, running: list[int]) -> list[int]:
        """Returns the ranks that have made the least progress."""
        # A pipeline's stages are at different places by design. A stage that waits for another is not at fault.
        busy = [rank for rank in running if not self.beats[rank].awaits_stage]
        held_up = {rank // self._stage_size for rank in running if self.beats[rank].awaits_stage}
        suspects = [rank for rank in busy if rank // self._stage_size not in held_up] or busy or running
        positions = {rank: (self.beats[rank].mark, self.beats[rank].collectives) for rank in suspects}
        least = min(positions.values())
        return [rank for rank in suspects if positions[rank] == least]

    def _limit(self) -> float:
        """Returns the seconds without progress that count as a hang, given what the ranks are doing."""
        limit = self._recovery.hang_timeout_s
        if limit == "auto":
            limit = max(_MIN_AUTO_LIMIT_S, 10 * max(self._step_times, default=0))
        slow_limit = self._recovery.slow_phase_timeout_s
        # A stopped process is not merely slow, whatever it was doing.
        if self._frozen:
            return min(limit, slow_limit)
        if self._on_device:
            return min(self._recovery.device_timeout_s, slow_limit)
        return slow_limit if self._slow else limit


class Stragglers:
    """Detects a rank whose own work takes much longer than the others' in several consecutive windows."""

    RATIO = 1.5
    SHARE_OF_STEP = 0.1
    WINDOWS = 3
    WINDOW_STEPS = 5

    def __init__(self, stages: int = 1) -> None:
        self._stages = stages
        self._earlier: list[Pace] = []
        self._streaks: dict[int, int] = {}
        self._reported: set[int] = set()

    def check(self, beats: list[Heartbeat]) -> list[tuple[int, Slowest]]:
        """Returns each new straggler and then the slowest rank at the end of a window, and nothing in between."""
        paces = [beat.pace for beat in beats if beat.pace]
        if len(beats) < 2 or len(paces) < len(beats):
            return []
        if not self._earlier:
            self._earlier = paces
        steps = [now.step - then.step for now, then in zip(paces, self._earlier, strict=True)]
        if min(steps) < self.WINDOW_STEPS:
            return []
        busy = [(now.busy_s - then.busy_s) / n for now, then, n in zip(paces, self._earlier, steps, strict=True)]
        step_s = (paces[0].stepping_s - self._earlier[0].stepping_s) / steps[0]
        self._earlier = paces
        # The stages of a pipeline have different work, so a rank is compared with its own stage.
        size = len(busy) // self._stages
        usual_s = [statistics.median_low(busy[first : first + size]) for first in range(0, len(busy), size)]
        usual_samples = statistics.median_low(pace.samples for pace in paces)
        found = []
        ratios = []
        for rank, seconds in enumerate(busy):
            # A rank with more samples than the others may take longer.
            expected = max(usual_s[rank // size] * max(paces[rank].samples / usual_samples, 1), 1e-6)
            ratios.append(seconds / expected)
            slow = seconds > self.RATIO * expected and seconds - expected > self.SHARE_OF_STEP * step_s
            self._streaks[rank] = self._streaks.get(rank, 0) + 1 if slow else 0
            if self._streaks[rank] >= self.WINDOWS and rank not in self._reported:
                self._reported.add(rank)
                found.append((rank, Slowest(ratio=ratios[rank], is_new_straggler=True)))
        return [*found, (ratios.index(max(ratios)), Slowest(ratio=max(ratios), is_new_straggler=False))]


# One slow request is no outage.
_MIN_OUTAGE_S = 3


class OutageNotices:
    """Tells the user when the ranks begin to wait for their data's store, and when that wait ends."""

    def __init__(self, ranks: list[RankInfo], watchdog: Watchdog) -> None:
        self._ranks = ranks
        self._watchdog = watchdog
        self._began_at: float | None = None

    def take(self) -> str | None:
        """Returns the notice that is due, if any."""
        waiting = self._watchdog.waiting_for_data()
        if self._began_at is not None and not waiting:
            seconds = time.monotonic() - self._began_at
            self._began_at = None
            return f"At {time.strftime('%H:%M:%S')} the wait for data has ended, after {seconds:.0f} s."
        if self._began_at is None and max(waiting.values(), default=0) >= _MIN_OUTAGE_S:
            first = max(waiting, key=waiting.__getitem__)
            self._began_at = time.monotonic() - waiting[first]
            others = f" and {len(waiting) - 1} more" if len(waiting) > 1 else ""
            return (
                f"At {time.strftime('%H:%M:%S')} the job is waiting for data, on worker {self._ranks[first]}{others}. "
                f"{self._watchdog.beats[first].outage} It waits for up to data.outage_timeout_s."
            )
        return None
