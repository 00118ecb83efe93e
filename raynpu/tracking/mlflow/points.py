"""The lines of a journal as MLflow's points. The cost depends on the new lines, not on the journal's length."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import takewhile

from mlflow.entities import Metric
from mlflow.utils.validation import MAX_METRICS_PER_BATCH

from raynpu.run.journal import Journal, Record


class Points:
    """MLflow cannot overwrite a point, so of a replayed step it gets the first."""

    def __init__(self, journal: Journal, offset: int, highest_step: int | None) -> None:
        """MLflow has the lines before `offset`. `highest_step` is among them, if it is known."""
        self._journal = journal
        # A journal that is shorter than what was sent has been cut, or put back from a copy.
        if not 0 < offset <= journal.size:
            offset = 0
            highest_step = -1
        self.offset = offset
        self.highest_step = highest_step
        self._recent: tuple[set[tuple[str, int]], int] | None = None
        self._scores: defaultdict[int, dict[str, Metric]] | None = None

    def batches(self) -> Iterator[list[Metric]]:
        """Full batches of the points that are new. Each counts as sent when the next is asked for."""
        if self._journal.size <= self.offset:
            return
        batch: list[Metric] = []
        start = self.offset
        highest = self._highest()
        # The points before `start`, of the steps from `taken_from` on. They are kept only if all of them get sent.
        taken, taken_from = self._recent or (set(), highest + 1)
        self._recent = None
        for record, end in self._journal.read(self.offset):
            if (step := record["step"]) > highest:
                taken = set()
                taken_from = step
            elif step < taken_from:
                taken = self._taken_since(step, start)
                taken_from = step
            new = [point for point in points_of(record) if (point.key, step) not in taken]
            if batch and len(batch) + len(new) > MAX_METRICS_PER_BATCH:
                yield batch
                self._note_sent(batch, start, highest)
                batch = []
            batch += new
            taken.update((point.key, step) for point in new)
            start = end
            highest = max(highest, step)
        if start > self.offset:
            yield batch
            self._note_sent(batch, start, highest)
        self._recent = taken, taken_from

    def scores_at(self, step: int) -> list[Metric]:
        """The evaluation's main points that were sent for this step."""
        if self._scores is None:
            self._scores = defaultdict(dict)
            for split in (b'"val/', b'"test/'):
                # Going backwards, the first one comes last and so stays.
                for record in self._journal.backwards(split, self.offset):
                    self._scores[record["step"]] |= {p.key: p for p in points_of(record) if _is_score(p)}
        return list(self._scores.get(step, {}).values())

    def _note_sent(self, batch: list[Metric], offset: int, highest_step: int) -> None:
        self.offset = offset
        self.highest_step = highest_step
        if self._scores is not None:
            for point in filter(_is_score, batch):
                self._scores[point.step][point.key] = point

    def _highest(self) -> int:
        if self.highest_step is None:
            # Where mlflow.json does not have it, the lines that were delivered tell.
            self.highest_step = self._journal.highest_step(self.offset)
        return self.highest_step

    def _taken_since(self, step: int, end: int) -> set[tuple[str, int]]:
        """The points from `step` on, in the lines before `end`."""
        lines = takewhile(lambda line: line[1] <= end, self._journal.read(self._journal.first_offset(step, end)))
        return {(point.key, point.step) for record, _ in lines for point in points_of(record) if point.step >= step}


def points_of(record: Record) -> list[Metric]:
    step = record["step"]
    time = int(record["time"] * 1000)
    return [
        Metric(valid_key(name), value, time, step) for name, value in record.items() if name not in ("step", "time")
    ]


@cache
def valid_key(name: str) -> str:
    """MLflow takes few characters in a key, and no part that reads as a relative path."""
    parts = re.sub(r"[^\w\-. /:]", "_", name)[:250].split("/")
    return "/".join(part if part and not part.startswith(".") else f"_{part[1:]}" for part in parts)


def _is_score(point: Metric) -> bool:
    return bool(point.key.startswith(("val/", "test/")) and point.key.count("/") == 1)
