"""Writes a model as a folder that its own library loads, and that is a SOURCE too."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from raynpu.config.layers import Layer
from raynpu.driver.source import DESCRIPTION, Source, open_task, reusable
from raynpu.errors import InputError
from raynpu.redaction import redact_all
from raynpu.storage import Location
from raynpu.tracking.mlflow_uploader import tracking_uri
from raynpu.tracking.run_folder import RunFolder

if TYPE_CHECKING:
    from torch import Tensor

    from raynpu.tasks.base import Task


def write_model(task: Task, source: Source, folder: Path) -> Mapping[str, Tensor]:
    weights = source.weights(task)
    task.model_spec.export(weights, folder)
    description = {"format_version": 1, "step": source.step, "config": redact_all(reusable(task.config.plain()))}
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2))
    return weights


def export(name: str, directory: str, layers: list[Layer], register_as: str | None) -> dict[str, str | None]:
    target = Location.parse(directory)
    if target.exists() and (not target.is_folder() or target.sizes()):
        raise InputError(f"{target} exists and is not an empty folder. Nothing was written.")
    source, task = open_task(name, layers)
    registered = None
    with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
        write_model(task, source, Path(folder))
        Location.parse(folder).copy_to(target)
        if register_as:
            from raynpu.tracking.mlflow_models import register

            options, tracked = task.config.mlflow, source.tracked_in
            uri = tracking_uri(
                options, RunFolder(Location.parse(task.config.run.storage) / "export"), tracked.get("uri")
            )
            run_id = tracked.get("run_id") if tracked.get("uri") == redact_all(uri) else None
            registered = register(uri, options.experiment, register_as, folder, task.model_spec.mlflow_loader, run_id)
    return {"folder": str(target), "registered": registered}
