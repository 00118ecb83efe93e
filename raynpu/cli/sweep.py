"""`raynpu sweep`."""

from typing import Annotated

import typer

from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json, print_table
from raynpu.errors import InputError, RunFailed

_OVER = "KEY=[a, b, c], or KEY={log_uniform: [low, high]} or the same with `uniform`. Once for each key."


def sweep(
    over: Annotated[list[str], typer.Option(help=_OVER)],
    layers: Layers = None,
    samples: Annotated[int, typer.Option(help="Draws from the ranges, for each combination of the lists.")] = 1,
    parallel: Annotated[int, typer.Option(help="Trials at a time.")] = 1,
    stop_early: Annotated[bool, typer.Option(help="Stop the worse half at a quarter and at half of the steps.")] = True,
    as_json: AsJson = False,
) -> None:
    """Train a run for each setting, or go on with the sweep of that name."""
    from raynpu.api import run_sweeping
    from raynpu.config.text import parse_yaml

    space = {key: parse_yaml(text, f"--over {key}") for key, _, text in (part.partition("=") for part in over)}
    if len(space) < len(over):
        raise InputError("--over names one key twice.")
    with libraries_to_stderr():
        rows = run_sweeping(list(layers or []), space, samples, parallel, stop_early)
    if as_json:
        print_json({"trials": rows})
    else:
        print_table(rows)
    if failed := [row["name"] for row in rows if row["state"] == "failed"]:
        raise RunFailed(f"These trials failed: {', '.join(failed)}. Running the sweep again retries them.")
