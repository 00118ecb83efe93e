"""`raynpu status`."""

import os
import time
from collections import Counter
from datetime import timedelta
from typing import Annotated, Any

import typer

from raynpu.cli.common import AsJson, print_json, print_rows
from raynpu.errors import InputError
from raynpu.redaction import redact

_RESTARTS_SHOWN = 5


def status(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's folder or URI, or its name in the storage.")],
    storage: Annotated[
        str | None, typer.Argument(metavar="[run.storage=PATH]", help="The default is that of run.storage.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a live or ended run at a glance."""
    from raynpu.config.schema import RunConfig
    from raynpu.run.status import status_of
    from raynpu.storage import Location

    is_name = "/" not in run and run not in (".", "..")
    if storage and not is_name:
        raise InputError("Give either the run's folder, or its name and a storage.")
    if is_name and (storage or not os.path.exists(os.path.join(run, "run.json"))):
        location = Location.parse((storage or RunConfig().storage).removeprefix("run.storage=")) / run
    else:
        location = Location.parse(run)
    facts = status_of(location)
    if as_json:
        print_json(facts)
    else:
        print_rows({label: _printable(redact(text)) if text else None for label, text in _rows(facts).items()})


def _rows(facts: dict[str, Any]) -> dict[str, str | None]:
    from raynpu.tracking.console import format_left_out

    checkpoint = facts["last_checkpoint"]
    snapshot = facts["snapshot"]
    slowest = facts["slowest_rank"]
    is_done = facts["state"] == "finished"
    return {
        "Run": f"{facts['name']}, {facts['state']}" + (f", on {facts['workers']} workers" if facts["workers"] else ""),
        "Step": f"{facts['step']:,}" + (f" of {facts['steps']:,}" if facts["steps"] else ""),
        "Loss": None if facts["loss"] is None else f"{facts['loss']:.4f}",
        "Rate": _rate(facts),
        "Time left": None if is_done or facts["seconds_left"] is None else _duration(facts["seconds_left"]),
        "Goodput": None if facts["goodput"] is None else f"{facts['goodput']:.1%}",
        "Left out": format_left_out(facts["left_out"]),
        "Checkpoint": f"step {checkpoint['step']:,}, {_ago(checkpoint['time'])}" if checkpoint else "none",
        "Snapshot": _snapshot(snapshot) if snapshot else None,
        "Restarts": _restarts(facts["restarts"]),
        "Excluded": "\n".join(map(_exclusion, facts["excluded"])) or "nothing",
        "Slowest rank": _slowest_rank(slowest) if slowest else None,
        "Error": facts["error"].partition("\n")[0] if facts["error"] else None,
        "Report": facts["failure_report"],
    }


def _rate(facts: dict[str, Any]) -> str:
    units = {"steps_per_s": "steps/s", "samples_per_s": "samples/s", "tokens_per_s": "tokens/s"}
    return ", ".join(
        f"{facts[name]:,.{0 if facts[name] > 100 else 2}f} {unit}" for name, unit in units.items() if facts[name]
    )


def _snapshot(snapshot: dict[str, Any]) -> str:
    every = f", every {snapshot['every_steps']:,} steps" if snapshot["every_steps"] else ""
    return f"step {snapshot['step']:,}{every}"


def _slowest_rank(slowest: dict[str, Any]) -> str:
    return f"{slowest['rank']} on {slowest['node']}, {slowest['ratio']:.2f} times the median"


def _restarts(restarts: list[dict[str, Any]]) -> str:
    if not restarts:
        return "none"
    causes = ", ".join(f"{count} {cause}" for cause, count in Counter(str(r["cause"]) for r in restarts).items())
    latest = [f"{_ago(restart['time'])}: {restart['text']}" for restart in restarts[-_RESTARTS_SHOWN:]]
    return "\n".join([f"{len(restarts)} ({causes})", *latest])


def _exclusion(exclusion: dict[str, Any]) -> str:
    device = "" if exclusion["device"] is None else f"device {exclusion['device']} of "
    return f"{device}node {exclusion['node']}{'' if exclusion['proven'] else ', on suspicion'}: {exclusion['reason']}"


def _ago(moment: float) -> str:
    return f"{_duration(max(time.time() - moment, 0))} ago"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e11))))


def _printable(text: str) -> str:
    """An error's text may hold a terminal's control codes."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)
