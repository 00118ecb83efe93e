"""What a finished job gives back."""

from dataclasses import dataclass, field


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
