"""What a finished job gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from raynpu.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_NAMED = 10


@dataclass(frozen=True)
class Result:
    metrics: dict[str, float]
    # The last checkpoint's folder or URI.
    checkpoint: str | None
    mlflow_run_id: str | None
    status: str = "finished"
    step: int = 0
    folder: str | None = None
    # Where the wall time went, in seconds by activity.
    seconds: dict[str, float] = field(default_factory=dict)
    sample: str | None = None
    mlflow_uri: str | None = None
    # How much of the data the config chose to go without, such as {"train/bad_records": 3}.
    left_out: dict[str, int] = field(default_factory=dict)

    @property
    def history(self) -> DataFrame:
        """One row for each logged step, and a column for each metric. Of a replayed step, the last values count."""
        from pandas import DataFrame

        from raynpu.run.journal import parse_line
        from raynpu.run.remote_journal import read_journal
        from raynpu.storage import Location

        try:
            file = Location.parse(str(self.folder)) / "metrics.jsonl"
            lines = read_journal(file.parent, file.name).split(b"\n")[:-1]
        except OSError:
            raise InputError(f"The history is in {self.folder}, which this machine does not reach.") from None
        rows = (parse_line(line, str(file)) for line in lines)
        return (
            DataFrame(row for row in rows if row and row["step"] <= (self.step or row["step"])).groupby("step").last()
        )

    def _repr_html_(self) -> str:
        from raynpu.tracking.notebook import table

        return table(summary_rows(self))


def summary_rows(result: Result) -> dict[str, str | None]:
    from raynpu.tracking.console import format_left_out, format_metrics
    from raynpu.tracking.mlflow.uploader import how_to_open

    shown = {name: value for name, value in result.metrics.items() if name.startswith(("train/loss", "val/", "test/"))}
    total = sum(result.seconds.values())
    spent = ", ".join(
        f"{name.replace('_', ' ')} {s / total:.0%}" for name, s in result.seconds.items() if s > total / 200
    )
    return {
        "Finished": f"{result.step:,} steps in {total:,.0f} s ({spent})" if total else None,
        "Metrics": format_metrics(shown),
        "Left out": format_left_out(result.left_out),
        "Worst class": _worst_class(result.metrics),
        "Not scored": _unseen_classes(result.metrics),
        # A young model writes control characters too.
        "Sample": "".join(c if c.isprintable() or c == "\n" else " " for c in result.sample or ""),
        "Checkpoint": result.checkpoint,
        "MLflow": result.mlflow_uri and how_to_open(result.mlflow_uri),
    }


def _unseen_classes(metrics: dict[str, float]) -> str | None:
    names = [name.split("/", 2)[2] for name in metrics if name.startswith(("val/unseen/", "test/unseen/"))]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f"{', '.join(names[:_MOST_NAMED])}{more}, which no scored image has" if names else None


def _worst_class(metrics: dict[str, float]) -> str | None:
    """A mean hides a rare class that is missed altogether."""
    ious, shares = (
        {
            name.split("/", 2)[2]: value
            for name, value in metrics.items()
            if name.startswith((f"val/{kind}/", f"test/{kind}/"))
        }
        for kind in ("iou", "predicted")
    )
    if not ious:
        return None
    worst = min(ious, key=ious.__getitem__)
    missed = [name for name in ious if shares.get(name) == 0]
    more = f" and {len(missed) - _MOST_NAMED} more" if len(missed) > _MOST_NAMED else ""
    never = f". Never predicted: {', '.join(missed[:_MOST_NAMED])}{more}" if missed else ""
    return f"{worst}, with an IoU of {ious[worst]:.4f}{never}"
