"""Composes the report that a failed run leaves in its folder."""

import time
from collections import defaultdict
from collections.abc import Iterable

from raynpu.driver.recovery.attempt import Attempt
from raynpu.driver.recovery.policy import History
from raynpu.redaction import redact


def render(run: str, error: str, attempt: Attempt, history: History) -> str:
    """Returns the report's text: the errors, the exclusions, and each rank's stack and place."""
    sections = {"Why the job ended": error}
    if len(history.failed_attempts) > 1:
        sections["The job's first error"] = str(history.failed_attempts[0].failure)
        sections["All of its failures"] = "\n".join(failed.failure.headline for failed in history.failed_attempts)
    if history.exclusions:
        sections["Excluded"] = "\n".join(f"{exclusion.place}: {exclusion.reason}" for exclusion in history.exclusions)
    # Most ranks have the same stack, so equal stacks are grouped, and the rarest comes first.
    stacks = attempt.stacks
    ranks_by_stack = defaultdict(list)
    for info in attempt.ranks:
        ranks_by_stack[stacks.get(info.rank, "None: the process was gone, or did not answer.")].append(info.rank)
    for stack, ranks in sorted(ranks_by_stack.items(), key=lambda item: len(item[1])):
        sections[f"Stack of {'rank' if len(ranks) == 1 else 'ranks'} {_spans(ranks)}"] = stack
    places = []
    for info in attempt.ranks:
        log = attempt.arrivals[info.rank].cann_log if info.rank in attempt.arrivals else None
        places.append(f"{info}: CANN's log is {log}" if log else str(info))
    sections["Ranks"] = "\n".join(places)
    title = f"{run} failed at {time.strftime('%Y-%m-%d %H:%M:%S %Z')}\n"
    return redact("\n".join([title, *(f"== {name}\n{text.rstrip()}\n" for name, text in sections.items())]))


def _spans(ranks: Iterable[int]) -> str:
    """Formats ascending ranks as ranges, such as `0-3, 7`."""
    spans: list[list[int]] = []
    for rank in ranks:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
