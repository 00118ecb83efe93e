"""Creates MLflow clients with raynpu's own timeouts, without changing how the rest of the process uses MLflow."""

import logging
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import sqlalchemy
from mlflow import MlflowClient, environment_variables
from mlflow.exceptions import MlflowException

from raynpu.errors import Refusal
from raynpu.storage import Location

_QUIET = {"MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True, "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": False}
# MLflow's defaults let one call block for up to 20 minutes.
_SHORT_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": 0, "MLFLOW_HTTP_REQUEST_TIMEOUT": 20}
_defaults: ContextVar[Mapping[str, int] | None] = ContextVar("raynpu_mlflow_defaults", default=None)
# The HTTP statuses for a timeout, a conflict with another writer, and too many requests.
_TRANSIENT_STATUSES = (408, 409, 429)


@contextmanager
def quiet_calls(transfer: bool = False) -> Iterator[None]:
    """Makes this thread's MLflow calls silent, with a short timeout and no retries.

    With `transfer`, the calls are silent and keep MLflow's own retries and timeout.
    """
    token = _defaults.set(_QUIET if transfer else _QUIET | _SHORT_TIMEOUTS)
    try:
        yield
    finally:
        _defaults.reset(token)


def connect(uri: str) -> MlflowClient:
    """Returns a client, and first creates a missing SQLite database.

    The model registry is the one that the user has set for MLflow, or else this store's.
    """
    database = sqlite_file(uri)
    if database is None:
        return MlflowClient(uri)
    if not database.exists() or not database.stat().st_size:
        _build_database(database)
    try:
        return MlflowClient(uri)
    except (MlflowException, sqlalchemy.exc.DatabaseError) as error:
        if "database is locked" in str(error):
            raise
        remedy = f"Unless that helps, move {database} aside; `raynpu sync RUN` puts each run into a new one."
        raise Refusal(f"The database does not open: {str(error).strip().splitlines()[0]} {remedy}") from None


def sqlite_file(uri: str) -> Path | None:
    name = sqlalchemy.engine.make_url(uri).database if uri.startswith("sqlite:") else None
    return Path(name).absolute() if name and name != ":memory:" else None


def as_refusal(error: BaseException) -> Refusal | None:
    """Returns the error as a `Refusal` with its remedy, or None if it is an outage, which may pass."""
    if isinstance(error, Refusal):
        return error
    status = http_status(error)
    if not 400 <= status < 500 or status in _TRANSIENT_STATUSES:
        return None
    remedies = {
        401: "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN.",
        403: "Ask for the right to write to this experiment, and check the server's MLFLOW_SERVER_ALLOWED_HOSTS.",
        404: "Check that mlflow.uri is the address of an MLflow server.",
        413: "Raise the upload limit of the proxy in front of it.",
    }
    return Refusal(f"{' '.join(str(error).split())[:200]} {remedies.get(status, '')}".strip())


def http_status(error: BaseException) -> int:
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    return getattr(getattr(error, "response", None), "status_code", 0)


def _build_database(target: Path) -> None:
    """Builds a new SQLite database in a temporary folder, and then puts it in place.

    MLflow builds the database in many steps, and cannot finish one that a kill has cut short.
    """
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
        built = Path(folder, "mlflow.db")
        MlflowClient(sqlalchemy.URL.create("sqlite", database=str(built)).render_as_string())
        Location.parse(built).copy_to(Location.parse(draft))
    try:
        # Unlike a rename, a link does not overwrite a database that another job has created meanwhile.
        os.link(draft, target)
    except OSError:
        if not target.exists() or not target.stat().st_size:
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _patch_setting(name: str) -> None:
    """Lets `quiet_calls` supply the default of one of MLflow's environment variables.

    MLflow reads these variables at each call, and has no way to set them for one client.
    """
    variable = getattr(environment_variables, name)
    usual = variable.get

    def get() -> object:
        if variable.defined:
            return usual()
        return (_defaults.get() or {}).get(name, usual())

    variable.get = get


def _is_shown(record: logging.LogRecord) -> bool:
    return _defaults.get() is None or record.levelno >= logging.ERROR or "MLFLOW_LOGGING_LEVEL" in os.environ


for _name in _QUIET | _SHORT_TIMEOUTS:
    _patch_setting(_name)
for _handler in logging.getLogger("mlflow").handlers:
    _handler.addFilter(_is_shown)
