"""The commands that train: `train`, its variant for the scripts in `jobs/`, and `sweep`.

Users' copies of those scripts import this module by its path.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json, print_rows, print_table
from raynpu.errors import InputError, RunFailed

if TYPE_CHECKING:
    from raynpu.config.layers import Layer

_OVER_HELP = "KEY=[a, b, c], or KEY={log_uniform: [low, high]} or the same with `uniform`. Once for each key."


def train(layers: Layers = None, as_json: AsJson = False) -> None:
    """Train, or resume the run of that name."""
    _train(layers or [], [], as_json)


def job(task: str, quick_start: Path) -> Callable[..., None]:
    """Returns a `train` command for one task, which uses the `quick_start` recipe if no config file is given."""

    def train_task(layers: Layers = None, as_json: AsJson = False) -> None:
        """Train, or resume the run of that name. With no CONFIG, this runs the quick start."""
        from raynpu.config.layers import is_override
        from raynpu.config.text import read_mapping

        given = layers or []
        recipe = read_mapping(quick_start) if all(map(is_override, given)) else {}
        # The user's own images take the place of the generated ones.
        if any(layer.startswith(("data.train", "data.root")) for layer in given):
            recipe.get("data", {}).pop("layout", None)
        _train(given, [{"task": task}, recipe], as_json)

    return train_task


def _train(layers: "Sequence[Layer]", defaults: "Sequence[Layer]", as_json: bool) -> None:
    from raynpu.api import run_training
    from raynpu.driver.result import summary_rows

    with libraries_to_stderr():
        result = run_training(list(layers), defaults)
    if as_json:
        print_json(asdict(result))
    else:
        print_rows(summary_rows(result))


def sweep(
    over: Annotated[list[str], typer.Option(help=_OVER_HELP)],
    layers: Layers = None,
    samples: Annotated[int, typer.Option(help="Draws from the ranges, for each combination of the lists.")] = 1,
    parallel: Annotated[int, typer.Option(help="Trials at a time.")] = 1,
    stop_early: Annotated[bool, typer.Option(help="Stop the worse half at a quarter and at half of the steps.")] = True,
    as_json: AsJson = False,
) -> None:
    """Train a run for each setting, or go on with the sweep of that name."""
    from raynpu.api import sweep_rows
    from raynpu.config.text import parse_yaml

    space = {key: parse_yaml(text, f"--over {key}") for key, _, text in (part.partition("=") for part in over)}
    if len(space) < len(over):
        raise InputError("--over names one key twice.")
    with libraries_to_stderr():
        rows = sweep_rows(list(layers or []), space, samples, parallel, stop_early)
    if as_json:
        print_json({"trials": rows})
    else:
        print_table(rows)
    if failed := [row["name"] for row in rows if row["state"] == "failed"]:
        raise RunFailed(f"These trials failed: {', '.join(failed)}. Running the sweep again retries them.")
