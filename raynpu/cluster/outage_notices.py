"""Tells the user once when ranks begin to wait for their data's store, and once when that is over."""

import time

from raynpu.cluster.watchdog import Watchdog
from raynpu.distributed.rank_info import RankInfo

# One slow request is no outage.
_WORTH_TELLING_S = 3


class OutageNotices:
    def __init__(self, ranks: list[RankInfo], watchdog: Watchdog) -> None:
        self._ranks, self._watchdog = ranks, watchdog
        self._began_at: float | None = None

    def take(self) -> str | None:
        waiting = self._watchdog.waiting_for_data()
        if self._began_at is not None and not waiting:
            seconds, self._began_at = time.monotonic() - self._began_at, None
            return f"At {time.strftime('%H:%M:%S')} the wait for data has ended, after {seconds:.0f} s."
        if self._began_at is None and max(waiting.values(), default=0) >= _WORTH_TELLING_S:
            first = max(waiting, key=waiting.__getitem__)
            self._began_at = time.monotonic() - waiting[first]
            others = f" and {len(waiting) - 1} more" if len(waiting) > 1 else ""
            return (
                f"At {time.strftime('%H:%M:%S')} the job is waiting for data, on worker {self._ranks[first]}{others}. "
                f"{self._watchdog.beats[first].outage} It waits for up to data.outage_timeout_s."
            )
        return None
