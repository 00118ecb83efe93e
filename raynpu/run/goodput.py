"""Where a run's wall time went, over all the jobs that have worked on it."""

import time

ACTIVITIES = ("steps", "lost_steps", "evaluation", "checkpoints", "verifying", "startup", "recovery", "other")


class Goodput:
    """Adds up a run's wall time by activity.

    `earlier` is the `seconds()` of the run's earlier jobs, and `started` is `time.monotonic()` at this job's start.
    """

    def __init__(self, earlier: dict[str, float], started: float) -> None:
        self._seconds = {activity: earlier.get(activity, 0.0) for activity in ACTIVITIES}
        self._earlier_total = sum(self._seconds.values())
        self._started = self._counted_until = started
        self._stepping_s = self._seconds["steps"] + self._seconds["lost_steps"]
        self._attempt: dict[str, float] = {}

    def begin_training(self, is_restart: bool) -> None:
        """Counts all time since the last report as startup or recovery, so the wait for a hang is recovery."""
        self._seconds["recovery" if is_restart else "startup"] += time.monotonic() - self._counted_until
        self._counted_until = time.monotonic()
        self._attempt = {}

    def report(self, spent: dict[str, float], kept_s: float) -> None:
        """Adds the time that the ranks have spent since the last report.

        `spent` has this attempt's totals by activity. `kept_s` is the time of the steps that still count: it is
        checkpointed, so it omits the steps that a restart discards.
        """
        added = {activity: seconds - self._attempt.get(activity, 0.0) for activity, seconds in spent.items()}
        self._attempt = spent
        self._counted_until = time.monotonic()
        self._stepping_s += added.pop("steps")
        for activity, seconds in added.items():
            self._seconds[activity] += seconds
        self._seconds["steps"] = min(kept_s, self._stepping_s)
        self._seconds["lost_steps"] = self._stepping_s - self._seconds["steps"]

    def seconds(self) -> dict[str, float]:
        wall = self._earlier_total + time.monotonic() - self._started
        named = sum(seconds for activity, seconds in self._seconds.items() if activity != "other")
        return self._seconds | {"other": max(wall - named, 0.0)}

    def share(self) -> float:
        """Returns the goodput: the share of the wall time that went into steps which were kept."""
        seconds = self.seconds()
        return seconds["steps"] / sum(seconds.values())
