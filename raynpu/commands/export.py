"""Exports a model as a folder that its own library loads, and that raynpu also opens as a source."""

from __future__ import annotations

import importlib.util
import re
from pathlib import Path

from raynpu.accelerators.base import DTYPES
from raynpu.commands.export_adapter import write_adapter
from raynpu.config.layers import Layer
from raynpu.driver.final_model import write_model
from raynpu.errors import InputError
from raynpu.redaction import redact_all
from raynpu.run.folder import RunFolder
from raynpu.run.whole_folder import whole_folder
from raynpu.sources.source import Source, open_task
from raynpu.storage import Location
from raynpu.tasks.base import Task
from raynpu.tracking.mlflow.uploader import tracking_uri

_MAX_SIDE = 16_384


def export(
    name: str,
    directory: str,
    layers: list[Layer],
    register_as: str | None,
    dtype: str = "fp32",
    adapter: bool = False,
    onnx: bool = False,
    size: str | None = None,
) -> dict[str, str | None]:
    """Exports the source `name` to `directory`. Returns the folder, and the model's address if it is registered."""
    if dtype not in DTYPES:
        raise InputError(f"--dtype is one of {', '.join(DTYPES)}; it is {dtype}.")
    if adapter and register_as:
        raise InputError("--register needs a model that MLflow can serve, and --adapter writes none. Drop one of them.")
    if onnx and (adapter or dtype != "fp32"):
        raise InputError("--format onnx writes a whole model in fp32, so it takes no --adapter and no other --dtype.")
    if size is not None and not onnx:
        raise InputError("--size fixes the input of an ONNX graph, so it needs --format onnx.")
    fixed_size = None if size is None else _parse_size(size)
    target = Location.parse(directory)
    registered = None
    with whole_folder(target) as folder:
        source, task = open_task(name, layers)
        if onnx:
            _write_onnx(task, source, folder / "model.onnx", fixed_size)
        (write_adapter if adapter else write_model)(task, source, folder, DTYPES[dtype])
        # Register before the folder appears, so that the same command can be given again if MLflow fails.
        if register_as:
            from raynpu.tracking.mlflow.models import register

            options = task.config.mlflow
            tracked = source.mlflow_run_info
            uri = tracking_uri(
                options, RunFolder(Location.parse(task.config.run.storage) / "export"), tracked.get("uri")
            )
            run_id = tracked.get("run_id") if tracked.get("uri") == redact_all(uri) else None
            loader = task.model_spec.mlflow_loader
            registered = register(uri, options.experiment, register_as, str(folder), loader, run_id)
    return {"folder": str(target), "registered": registered}


def _parse_size(size: str) -> tuple[int, int]:
    sides = re.fullmatch(r"\s*([0-9]{1,5})\s*[xX×,]\s*([0-9]{1,5})\s*", size)  # noqa: RUF001
    if not sides or not all(0 < int(side) <= _MAX_SIDE for side in sides.groups()):
        raise InputError(f"--size is HEIGHTxWIDTH, each from 1 to {_MAX_SIDE:,}, such as 512x768; it is {size!r}.")
    return int(sides[1]), int(sides[2])


def _write_onnx(task: Task, source: Source, path: Path, fixed_size: tuple[int, int] | None) -> None:
    from raynpu.tasks.segmentation.task import SegmentationTask

    if not isinstance(task, SegmentationTask):
        raise InputError(f"--format onnx is for segmentation models, and {source} is none.")
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("--format onnx needs onnx, onnxscript and onnxruntime: pip install 'raynpu[onnx]'")
    from raynpu.tasks.segmentation.onnx_export import write_onnx

    write_onnx(task, task.model_spec.restore(source.weights(task)), path, fixed_size)
