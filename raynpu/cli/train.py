"""`raynpu train`, and the job scripts that are built on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json, print_rows

if TYPE_CHECKING:
    from raynpu.driver.result import Result


def train(layers: Layers = None, as_json: AsJson = False) -> None:
    """Train, or resume the run of that name."""
    _train(layers or [], [], as_json)


def job(task: str, quick_start: Path) -> Callable[..., None]:
    """`train` with a task, and with a recipe for when no config file is given."""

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


def _train(layers: list[Any], defaults: list[Any], as_json: bool) -> None:
    from raynpu.api import run_training

    with libraries_to_stderr():
        result = run_training(layers, defaults)
    if as_json:
        print_json(asdict(result))
    else:
        _print_summary(result)


def _print_summary(result: Result) -> None:
    from raynpu.tracking.console import format_metrics
    from raynpu.tracking.courier import how_to_open

    shown = {name: value for name, value in result.metrics.items() if name.startswith(("train/loss", "val/", "test/"))}
    total = sum(result.seconds.values())
    spent = ", ".join(
        f"{name.replace('_', ' ')} {s / total:.0%}" for name, s in result.seconds.items() if s >= total / 200
    )
    # A young model writes control characters too.
    sample = "".join(c if c.isprintable() or c == "\n" else " " for c in result.sample or "")
    print_rows(
        {
            "Finished": f"{result.step:,} steps in {total:,.0f} s ({spent})",
            "Metrics": format_metrics(shown),
            "Sample": sample,
            "Checkpoint": result.checkpoint,
            "MLflow": result.mlflow_uri and how_to_open(result.mlflow_uri),
        }
    )
