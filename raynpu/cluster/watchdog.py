"""Finds hung and slow ranks from their heartbeats."""

import statistics
from collections import deque
from dataclasses import dataclass

from raynpu.config.schema import RecoveryConfig
from raynpu.training.link import BEAT_S, Message

_LEAST_AUTO_LIMIT_S = 60


@dataclass(frozen=True)
class Hang:
    ranks: list[int]
    seconds: float
    # Whether those ranks have stopped sending heartbeats, so that their stacks must be taken from outside.
    silent: bool
    # The first one's last heartbeat.
    beat: Message


class Watchdog:
    """Time is counted in `tick`s, so a driver that was itself held up blames no rank."""

    def __init__(self, ranks: int, recovery: RecoveryConfig) -> None:
        self._recovery = recovery
        first = {"mark": -1, "collectives": 0, "step": 0, "phase": "start-up", "slow": True, "stack": None}
        self.beats: list[Message] = [first] * ranks
        self._heard_at = [0.0] * ranks
        self._slow, self._frozen, self._ended = set(range(ranks)), set[int](), set[int]()
        self._step_times: deque[float] = deque(maxlen=20)
        self._clock = self._advanced_at = 0.0

    def hear(self, beat: Message) -> None:
        rank = beat["rank"]
        if beat["mark"] != self.beats[rank]["mark"]:
            self._advanced_at = self._clock
            if rank == 0 and "step_s" in beat:
                self._step_times.append(beat["step_s"])
        (self._slow.add if beat["slow"] else self._slow.discard)(rank)
        self.beats[rank], self._heard_at[rank] = beat, self._clock

    def set_frozen(self, rank: int, frozen: bool) -> None:
        (self._frozen.add if frozen else self._frozen.discard)(rank)

    def set_ended(self, rank: int) -> None:
        self._ended.add(rank)

    def tick(self, seconds: float) -> Hang | None:
        self._clock += min(seconds, 1.0)
        stalled = self._clock - self._advanced_at
        running = [rank for rank in range(len(self.beats)) if rank not in self._ended] if stalled > 1 else []
        if not running or stalled <= self._limit():
            return None
        silent = [
            r for r in running if r in self._frozen or self._clock - self._heard_at[r] > max(stalled / 2, 4 * BEAT_S)
        ]
        places = {rank: (self.beats[rank]["mark"], self.beats[rank]["collectives"]) for rank in running}
        hindmost = min(places.values())
        stuck = silent or [rank for rank in running if places[rank] == hindmost]
        return Hang(stuck, stalled, bool(silent), self.beats[stuck[0]])

    def _limit(self) -> float:
        limit = self._recovery.hang_timeout_s
        if limit == "auto":
            limit = max(_LEAST_AUTO_LIMIT_S, 10 * max(self._step_times, default=0))
        patient = self._recovery.slow_phase_timeout_s
        # A stopped process is not merely slow, whatever it was doing.
        return min(limit, patient) if self._frozen else patient if self._slow else limit


class Stragglers:
    """Names a rank whose own work takes much longer than the others', window after window."""

    RATIO, SHARE_OF_STEP, WINDOWS, WINDOW_STEPS = 1.5, 0.1, 3, 5

    def __init__(self) -> None:
        self._earlier: list[Message] = []
        self._streaks: dict[int, int] = {}
        self._named: set[int] = set()

    def check(self, beats: list[Message]) -> list[tuple[int, float]]:
        """Each rank that newly counts as slow, with how many times the others' time it takes."""
        if len(beats) < 2 or any("paced" not in beat for beat in beats):
            return []
        self._earlier = self._earlier or list(beats)
        steps = [now["paced"] - then["paced"] for now, then in zip(beats, self._earlier, strict=True)]
        if min(steps) < self.WINDOW_STEPS:
            return []
        busy = [(now["busy_s"] - then["busy_s"]) / n for now, then, n in zip(beats, self._earlier, steps, strict=True)]
        step_s = (beats[0]["stepping_s"] - self._earlier[0]["stepping_s"]) / steps[0]
        self._earlier = list(beats)
        usual_s, usual_samples = statistics.median_low(busy), statistics.median_low(b["samples"] for b in beats)
        found = []
        for rank, seconds in enumerate(busy):
            # A rank with more samples than the others may take longer.
            expected = max(usual_s * max(beats[rank]["samples"] / usual_samples, 1), 1e-6)
            slow = seconds > self.RATIO * expected and seconds - expected > self.SHARE_OF_STEP * step_s
            self._streaks[rank] = self._streaks.get(rank, 0) + 1 if slow else 0
            if self._streaks[rank] >= self.WINDOWS and rank not in self._named:
                self._named.add(rank)
                found.append((rank, seconds / expected))
        return found
