"""Reads a run folder's small JSON files. A damaged file is skipped with a warning, and is later written again."""

import json
import logging
from functools import cache
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError

from raynpu.errors import InputError
from raynpu.formats import RUN_FOLDER_VERSION
from raynpu.storage import Location

_MAX_BYTES = 1 << 24


class _Best(BaseModel):
    metric: str
    value: float
    step: int


class _Slowest(BaseModel):
    rank: int
    node: str
    ratio: float


class _Snapshot(BaseModel):
    step: int
    every_steps: int | None


class _Result(BaseModel):
    status: str = "running"
    step: NonNegativeInt = 0
    loss: float | None = None
    metrics: dict[str, float] = {}
    metrics_bytes: NonNegativeInt | None = None
    seconds: dict[str, float] = {}
    steps: NonNegativeInt | None = None
    error: str = ""
    best: _Best | None = None
    slowest_rank: _Slowest | None = None
    snapshot: _Snapshot | None = None
    mlflow_run_id: str | None = None
    mlflow_uri: str | None = None


class _Identity(BaseModel):
    format_version: int = RUN_FOLDER_VERSION
    id: str = ""
    mirror_of: str = ""


class _Delivery(BaseModel):
    uri: str
    run_id: str
    # The bytes of each journal that MLflow has.
    metrics: NonNegativeInt = 0
    system: NonNegativeInt = 0
    events: NonNegativeInt = 0
    metrics_step: int | None = None
    system_step: int | None = None


class _Description(BaseModel):
    step: NonNegativeInt = 0


class _Placed(BaseModel):
    names: list[str]


class _Origin(BaseModel):
    model: str = ""
    tokenizer: str = ""


_SCHEMAS: dict[str, type[BaseModel]] = {
    "result.json": _Result,
    "run.json": _Identity,
    "mlflow.json": _Delivery,
    "raynpu.json": _Description,
    "origin.json": _Origin,
    "placed.json": _Placed,
}


def read_side_file(file: Location) -> dict[str, Any]:
    """Returns the file's content, checked against the schema for its name, or {} if it is missing or damaged."""
    try:
        with file.open() as opened:
            text = bytes(opened.read(min(opened.size(), _MAX_BYTES)))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error}") from None
    try:
        _SCHEMAS[file.name].model_validate_json(text, strict=True)
    except ValidationError as error:
        problem = error.errors()[0]
        warn_of_damage(str(file), " ".join([*map(str, problem["loc"]), problem["msg"]]))
        return {}
    return dict(json.loads(text))


@cache
def warn_of_damage(what: str, reason: str) -> None:
    """Warns of a damaged file once in a process, however often the file is read."""
    logging.getLogger("raynpu").warning("Warning: %s is damaged, and is skipped (%s).", what, reason)
