"""Delivers the run's records to MLflow from a thread, so that no outage can hold up training."""

import logging
import os
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from raynpu.config.schema import MlflowConfig
from raynpu.errors import InputError
from raynpu.redaction import redact
from raynpu.tracking.run_folder import RunFolder

_EVERY_S = 2.0


def tracking_uri(config: MlflowConfig, run: RunFolder, of_source: str | None = None) -> str:
    uri = config.uri or os.environ.get("MLFLOW_TRACKING_URI") or of_source
    if not uri:
        return "sqlite:///" + str(run.live.parent / "mlflow.db").replace("%", "%25").replace("?", quote("?"))
    is_files = uri.startswith("file:") or ("://" not in uri and uri != "databricks")
    if is_files and not os.environ.get("MLFLOW_ALLOW_FILE_STORE"):
        raise InputError(f"mlflow.uri={redact(uri)} is no server or database. Use http://HOST:PORT or sqlite:///FILE.")
    if uri.startswith("sqlite:///") and not uri.startswith("sqlite:////"):
        return "sqlite:///" + os.path.abspath(os.path.expanduser(uri.removeprefix("sqlite:///")))
    return uri


def how_to_open(uri: str) -> str:
    uri = redact(uri)
    return uri if uri.startswith("http") else f"mlflow ui --backend-store-uri {shlex.quote(uri)}"


def configure_mlflow() -> None:
    # MLflow's defaults let one call block for up to 20 minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    for library in ("mlflow", "alembic"):
        logging.getLogger(library).setLevel(os.environ["MLFLOW_LOGGING_LEVEL"].upper())


def warm_up(uri: str) -> threading.Thread:
    """Importing MLflow and creating its database take seconds, which are better spent while the workers start."""

    def connect() -> None:
        configure_mlflow()
        # Delivery meets the same error, and reports it.
        with suppress(Exception):
            from raynpu.tracking.mlflow_mirror import open_store

            # MLflow would retry a database server for minutes, and hold a lock meanwhile.
            if uri.startswith("sqlite:"):
                open_store(uri)

    thread = threading.Thread(target=connect, name="raynpu-mlflow-start", daemon=True)
    thread.start()
    return thread


class Courier:
    def __init__(self, run: RunFolder, uri: str, experiment: str, say: Callable[[str], None]) -> None:
        self._run, self.uri, self._experiment, self._say = run, uri, experiment, say
        self._mirror: Any = None
        self.error: str | None = None
        self._wake, self._closing, self._delivered, self._abandoned = (threading.Event() for _ in range(4))
        # When a call last got through, or None during work that may rightly take any time.
        self._progress_at: float | None = None
        self._thread = threading.Thread(target=self._work, name="raynpu-mlflow", daemon=True)
        self._thread.start()

    @property
    def run_id(self) -> str | None:
        return self._mirror.run_id if self._mirror else None

    def hurry(self) -> None:
        self._wake.set()

    def close(self, timeout_s: float) -> bool:
        """Wait for the backlog while it shrinks, and `timeout_s` beyond that. Returns whether all of it went."""
        closed_at = time.monotonic()
        self._closing.set()
        self._wake.set()
        while not self._delivered.wait(0.05):
            progress_at = self._progress_at
            if progress_at is not None and time.monotonic() - max(progress_at, closed_at) > max(timeout_s, 1):
                break
        self._abandoned.set()
        return self._delivered.is_set()

    def _work(self) -> None:
        while not self._abandoned.is_set():
            last_round = self._closing.is_set()
            if self._deliver() and last_round:
                self._delivered.set()
                return
            self._wake.wait(_EVERY_S)
            self._wake.clear()

    def _deliver(self) -> bool:
        configure_mlflow()
        try:
            if self._mirror is None:
                from raynpu.tracking.mlflow_mirror import MlflowMirror

                if self.error is None:
                    self._note_progress(unbounded=self.uri.startswith("sqlite:"))
                self._mirror = MlflowMirror(self._run, self.uri, self._experiment, self._note_progress)
            self._mirror.deliver()
        except Exception as error:  # Whatever MLflow or its store raises, the records stay in the run folder.
            self._progress_at = self._progress_at or time.monotonic()
            if self.error is None and not self._abandoned.is_set():
                self._say(f"Warning: MLflow at {self.uri} is not taking records; they are kept. {_brief(error)}")
            self.error = _brief(error)
            return False
        if self.error is not None:
            self._say("MLflow is taking records again.")
        self.error = None
        return True

    def _note_progress(self, unbounded: bool) -> None:
        # An upload that is being retried earns no more time.
        if not (unbounded and self.error and self._closing.is_set()):
            self._progress_at = None if unbounded else time.monotonic()


def _brief(error: Exception) -> str:
    return redact(" ".join(str(error).split()))[:300]
