"""Turns a journal's lines into MLflow metric points, at a cost that depends only on the new lines."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import takewhile

from mlflow.entities import Metric
from mlflow.utils.validation import MAX_METRICS_PER_BATCH

from raynpu.run.folder import UNDONE_STEPS
from raynpu.run.journal import Journal, Record


class Points:
    """The points of one journal that MLflow does not have yet.

    MLflow cannot overwrite a point, so a replayed step is sent again only if a wrong device had computed it. The other
    trackers get every record, through `trackers.feed.Feed`. Both follow the file with `Journal.read`.
    """

    def __init__(self, journal: Journal, offset: int, highest_step: int | None) -> None:
        """Starts at `offset`. `highest_step` is the highest step in the lines before it, or None if not known."""
        self._journal = journal
        # A journal that is shorter than what was sent was truncated or restored from a copy, so start over.
        if not 0 < offset <= journal.size:
            offset = 0
            highest_step = -1
        self.offset = offset
        self.highest_step = highest_step
        self._recent: tuple[set[tuple[str, int]], int] | None = None
        self._scores: defaultdict[int, dict[str, Metric]] | None = None

    def batches(self) -> Iterator[list[Metric]]:
        """Yields the new points in batches of MLflow's limit. A batch counts as sent when the next is asked for."""
        if self._journal.size <= self.offset:
            return
        batch: list[Metric] = []
        start = self.offset
        highest = self._highest()
        # `seen` holds the (key, step) of the points before `start` whose step is at least `seen_from`.
        # It is kept for the next call only if every batch gets sent.
        seen, seen_from = self._recent or (set(), highest + 1)
        self._recent = None
        for record, end in self._journal.read(self.offset):
            if (step := record["step"]) > highest:
                seen = set()
                seen_from = step
            elif step < seen_from:
                seen = self._points_since(step, start)
                seen_from = step
            seen = _without_undone(seen, record)
            new = [point for point in points_of(record) if (point.key, step) not in seen]
            if batch and len(batch) + len(new) > MAX_METRICS_PER_BATCH:
                yield batch
                self._note_sent(batch, start, highest)
                batch = []
            batch += new
            seen.update((point.key, step) for point in new)
            start = end
            highest = max(highest, step)
        if start > self.offset:
            yield batch
            self._note_sent(batch, start, highest)
        self._recent = seen, seen_from

    def scores_at(self, step: int) -> list[Metric]:
        """Returns the main evaluation metrics that were sent for this step, such as `val/loss`."""
        if self._scores is None:
            self._scores = defaultdict(dict)
            has_undone = any(self._journal.backwards(UNDONE_STEPS.encode(), self.offset))
            # Most runs need only the lines with a score, which are few.
            for mark in [b"step"] if has_undone else [b'"val/', b'"test/']:
                last_step = math.inf
                # Reading backwards lets a step's first value overwrite the replayed ones.
                for record in self._journal.backwards(mark, self.offset):
                    if UNDONE_STEPS in record:
                        last_step = min(last_step, record["step"])
                    if record["step"] <= last_step:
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
            # mlflow.json does not have the step, so scan the lines that were delivered.
            self.highest_step = self._journal.highest_step(self.offset)
        return self.highest_step

    def _points_since(self, step: int, end: int) -> set[tuple[str, int]]:
        """Returns the (key, step) of each point from `step` on, in the lines before `end`."""
        lines = takewhile(lambda line: line[1] <= end, self._journal.read(self._journal.first_offset(step, end)))
        seen: set[tuple[str, int]] = set()
        for record, _ in lines:
            seen = _without_undone(seen, record)
            seen.update((point.key, point.step) for point in points_of(record) if point.step >= step)
        return seen


def _without_undone(seen: set[tuple[str, int]], record: Record) -> set[tuple[str, int]]:
    """Returns the points that still count after this record."""
    return {(key, step) for key, step in seen if step <= record["step"]} if UNDONE_STEPS in record else seen


def points_of(record: Record) -> list[Metric]:
    step = record["step"]
    time = int(record["time"] * 1000)
    return [
        Metric(valid_key(name), value, time, step) for name, value in record.items() if name not in ("step", "time")
    ]


@cache
def valid_key(name: str) -> str:
    """Replaces what MLflow refuses in a key: most punctuation, and any part that reads as a relative path."""
    parts = re.sub(r"[^\w\-. /:]", "_", name)[:250].split("/")
    return "/".join(part if part and not part.startswith(".") else f"_{part[1:]}" for part in parts)


def _is_score(point: Metric) -> bool:
    return bool(point.key.startswith(("val/", "test/")) and point.key.count("/") == 1)
