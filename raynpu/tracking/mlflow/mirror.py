"""Copies a run folder's records to MLflow. Every write can be repeated, so a backlog can be delivered at any time."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from raynpu.config.layers import flatten
from raynpu.config.text import read_mapping
from raynpu.errors import Refusal
from raynpu.redaction import redact
from raynpu.run.folder import RunFolder
from raynpu.run.journal import Record
from raynpu.run.side_files import read_side_file
from raynpu.storage import Location
from raynpu.tracking.mlflow.client import as_refusal, connect, quiet_calls
from raynpu.tracking.mlflow.models import upload
from raynpu.tracking.mlflow.points import Points, valid_key
from raynpu.tracking.mlflow.runs import active_run, check_active, find_or_create_run

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_MAX_VALUE_LENGTH = 6000
LONGEST_WAIT_S = 300.0


@dataclass(frozen=True)
class _Retry:
    """An event that could not be sent, and its backoff."""

    error: Exception
    wait_s: float
    since: float


class MlflowMirror:
    """Sends a run's metrics and events to its MLflow run, and notes in mlflow.json how far it has come.

    An event is sent by the method `_on_<event>`, if there is one. `on_progress` is called as the work goes on. Its
    argument is true before an upload, which may take any length of time.
    """

    def __init__(
        self, run: RunFolder, uri: str, experiment: str, on_progress: Callable[[bool], None], say: Callable[[str], None]
    ) -> None:
        self._run = run
        self._on_progress = on_progress
        self._say = say
        self._client = connect(uri)
        stored = run.read("mlflow.json")
        # MLflow cannot move a run, so another experiment gets one of its own, with the whole history.
        is_known = stored.get("uri") == redact(uri) and stored.get("experiment", experiment) == experiment
        known_id = stored["run_id"] if is_known else None
        info = find_or_create_run(self._client, run, known_id, experiment).info
        self.run_id: str = info.run_id
        self._experiment_id = info.experiment_id
        self._status = info.status
        self._state = stored if known_id == self.run_id else {"uri": redact(uri), "run_id": self.run_id}
        if self._state.get("experiment") != experiment:
            self._state["experiment"] = experiment
            self._save_state()
        if self._state.get("events", 0) > run.events.size:
            del self._state["events"]
        self._points = {
            name: Points(journal, self._state.get(name, 0), self._state.get(f"{name}_step"))
            for name, journal in (("metrics", run.metrics), ("system", run.system))
        }
        # Both identify an event by its end offset in events.jsonl.
        self._events_sent: set[int] = set()
        self._retries: dict[int, _Retry] = {}

    def deliver(self, is_last: bool) -> Exception | None:
        """Sends the records that MLflow lacks. After an error, the next call goes on where this one stopped.

        An error that stops all delivery is raised, and an error that affects a single event is returned. With
        `is_last`, failed events are retried without waiting for their backoff.
        """
        try:
            return self._deliver(is_last)
        except MlflowException as error:
            if as_refusal(error) and (info := self._client.get_run(self.run_id).info).lifecycle_stage != "active":
                check_active(self._client.get_experiment(info.experiment_id))
                raise Refusal(
                    f"The run was deleted. `mlflow runs restore --run-id {self.run_id}` undoes that."
                ) from None
            raise

    def _deliver(self, is_last: bool) -> Exception | None:
        status = _STATUS.get(self._run.read("result.json").get("status", ""), "RUNNING")
        # An interrupted job may have only seconds left, and its status matters most.
        if status in ("RUNNING", "KILLED"):
            self._set_status(status)
        # Events are read first, so that the metrics of each checkpoint are sent before it.
        events = list(self._run.events.read(self._state.get("events", 0)))
        for name in self._points:
            self._send_metrics(name)
        for event, offset in events:
            retry = self._retries.get(offset)
            is_due = retry is None or is_last or time.monotonic() > retry.since + retry.wait_s
            if offset not in self._events_sent and is_due:
                self._send_event(event, offset)
            if not self._retries:
                self._state["events"] = offset
        if events and not self._retries:
            self._save_state()
        self._set_status(status)
        return next((retry.error for retry in self._retries.values()), None)

    def _send_event(self, event: Record, offset: int) -> None:
        earlier = self._retries.get(offset)
        try:
            if handler := getattr(self, f"_on_{event.get('event')}", None):
                handler(event)
                if not earlier:
                    self._on_progress(False)
        except Exception as error:
            # If the server still answers, only this event has failed, and it must not block the rest.
            if active_run(self._client, self.run_id) is None:
                raise
            if as_refusal(error):
                wait_s = LONGEST_WAIT_S
            elif earlier:
                wait_s = min(2 * earlier.wait_s, LONGEST_WAIT_S)
            else:
                wait_s = 1
            self._retries[offset] = _Retry(error, wait_s, time.monotonic())
        else:
            self._events_sent.add(offset)
            self._retries.pop(offset, None)

    def _set_status(self, status: str) -> None:
        if status == self._status:
            return
        if status == "RUNNING":
            self._client.update_run(self.run_id, status)
        else:
            self._client.set_terminated(self.run_id, status)
        self._status = status

    def _send_metrics(self, name: str) -> None:
        points = self._points[name]

        def save_progress() -> None:
            if points.offset != self._state.get(name, 0):
                self._state |= {name: points.offset, f"{name}_step": points.highest_step}
                self._save_state()

        for batch in points.batches():
            save_progress()
            self._client.log_batch(self.run_id, metrics=batch)
            self._on_progress(False)
        save_progress()

    def _on_job_started(self, event: Record) -> None:
        config = self._run.live / "config.yaml"
        logged = self._client.get_run(self.run_id).data.params
        values = {valid_key(name): str(value)[:_MAX_VALUE_LENGTH] for name, value in flatten(read_mapping(config))}
        self._client.log_batch(self.run_id, params=[Param(k, v) for k, v in values.items() if k not in logged])
        # Parameters cannot change, so a resumed run's new values become tags.
        tags = {f"changed.{name}": value for name, value in values.items() if logged.get(name, value) != value}
        tags |= {f"version.{name}": version for name, version in event["versions"].items()}
        tags |= {"raynpu.folder": str(self._run.location), "mlflow.source.git.commit": event["git_commit"]}
        tags |= {f"raynpu.left_out.{name}": count for name, count in event.get("left_out", {}).items()}
        tags["mlflow.parentRunId"] = (read_mapping(config).get("mlflow") or {}).get("parent_run_id") or ""
        self._tag(tags | {"raynpu.parameters": event["parameters"], "raynpu.job": event.get("job")})
        self._client.log_artifact(self.run_id, str(config))

    def _on_worker_started(self, event: Record) -> None:
        if event["rank"] == 0:
            names = ("workers", "chip", "backend", "precision", "fused_ops", "peak_tflops")
            versions = {f"version.{name}": version for name, version in event["versions"].items()}
            self._tag({f"raynpu.{name}": event[name] for name in names} | versions)

    def _on_straggler(self, event: Record) -> None:
        self._tag({f"raynpu.straggler.rank_{event['rank']}": event["text"]})

    def _on_excluded(self, event: Record) -> None:
        self._tag({"raynpu.last_excluded": event["text"]})

    def _on_failure(self, event: Record) -> None:
        self._tag({"raynpu.last_failure": event["text"]})

    def _on_job_ended(self, event: Record) -> None:
        self._tag({f"raynpu.seconds.{name}": round(seconds, 1) for name, seconds in event["seconds"].items()})

    def _on_checkpoint_saved(self, event: Record) -> None:
        if self._models is None:
            return
        tags = {
            "step": str(event["step"]),
            # Not the event's `path`, which is stale if the run folder has been moved or copied.
            "address": str(self._run.location / "checkpoints" / f"step-{event['step']:08d}"),
            "state": "stored",
            "mlflow.model.isExternal": "true",
        }
        model_id = self._logged_model(_checkpoint_name(event["step"]), event["step"], "checkpoint")
        self._client.set_logged_model_tags(model_id, tags)
        self._link_metrics(model_id, event["step"])
        self._client.finalize_logged_model(model_id, "READY")

    def _on_checkpoint_deleted(self, event: Record) -> None:
        if model_id := (self._models or {}).get(_checkpoint_name(event["step"])):
            self._client.set_logged_model_tags(model_id, {"state": "deleted"})

    def _on_model_exported(self, event: Record) -> None:
        # The folder holds another step if a later job has trained further and exported again.
        if read_side_file(self._run.location / "model" / "raynpu.json").get("step") != event["step"]:
            return
        if self._models is None:
            with self._as_local_folder("model") as folder:
                self._client.log_artifacts(self.run_id, folder, "model")
            self._tag({"raynpu.model": f"runs:/{self.run_id}/model"})
            return
        model_id = self._logged_model(f"model-{event['step']:08d}", event["step"], "final")
        self._client.set_logged_model_tags(model_id, {"step": str(event["step"])})
        self._link_metrics(model_id, event["step"])
        with self._as_local_folder("model") as folder:
            upload(self._client, model_id, folder, event["loader_module"])
        self._tag({"raynpu.model": f"models:/{model_id}"})

    def _on_branched(self, event: Record) -> None:
        self._tag({"raynpu.source": event["source"], "raynpu.source_run_id": event["source_run_id"]})

    def _on_evaluated(self, event: Record) -> None:
        self._tag({"raynpu.source": event["source"], "raynpu.source_run_id": event["source_run_id"]})
        if not active_run(self._client, event["source_run_id"]):
            return
        models = self._models_of(event["source_run_id"]) or {}
        if model_id := models.get(_checkpoint_name(event["step"])):
            self._link_metrics(model_id, event["step"])

    def _on_artifact(self, event: Record) -> None:
        with self._as_local_folder(f"artifacts/{event['path']}") as folder:
            self._client.log_artifacts(self.run_id, folder, event["path"])

    @contextmanager
    def _as_local_folder(self, path: str) -> Iterator[str]:
        """Yields a local path of one of the run's subfolders, or of an empty folder if the user has deleted it."""
        source = self._run.location / path
        self._on_progress(True)
        with tempfile.TemporaryDirectory(prefix="raynpu-") as copy, quiet_calls(transfer=True):
            if source.exists() and not source.is_local:
                source.copy_to(Location.parse(copy))
            yield source.path if source.is_local and source.exists() else copy
        self._on_progress(False)

    def _link_metrics(self, model_id: str, step: int) -> None:
        """Attaches a step's evaluation scores to a logged model.

        It sends the run's own points again, since only an identical point does not show twice in the run's curve.
        """
        points = self._points["metrics"].scores_at(step)
        linked = [Metric(point.key, point.value, point.timestamp, step, model_id=model_id) for point in points]
        self._client.log_batch(self.run_id, metrics=linked)

    def _logged_model(self, name: str, step: int, kind: str) -> str:
        """Returns the id of the run's logged model of that name, which it creates if need be."""
        models = self._models
        assert models is not None
        if name not in models:
            try:
                model = self._client.create_logged_model(self._experiment_id, name, self.run_id, model_type=kind)
                self._client.log_outputs(self.run_id, [LoggedModelOutput(model.model_id, step)])
            except BaseException:
                # The server may have created the model despite the error, so drop the cached list.
                del self._models
                raise
            models[name] = model.model_id
        return models[name]

    @cached_property
    def _models(self) -> dict[str, str] | None:
        models = self._models_of(self.run_id)
        if models is None:
            self._say(
                "Warning: this MLflow server has no logged models, which came with MLflow 3. It gets no checkpoints, "
                "and the final model as an artifact of the run. Upgrade the server to have both."
            )
        return models

    def _models_of(self, run_id: str) -> dict[str, str] | None:
        """Returns the ids of a run's logged models by name, or None if the server has no logged models."""
        models: dict[str, str] = {}
        token = None
        info = self._client.get_run(run_id).info
        while True:
            query = f"source_run_id = '{info.run_id}'"
            try:
                page = self._client.search_logged_models([info.experiment_id], query, page_token=token)
            except MlflowException as error:
                if error.error_code in ("ENDPOINT_NOT_FOUND", "NOT_IMPLEMENTED"):
                    return None
                raise
            models |= {model.name: model.model_id for model in page}
            if not (token := page.token):
                return models

    def _tag(self, tags: Mapping[str, object]) -> None:
        given = [
            RunTag(valid_key(name), str(value)[:_MAX_VALUE_LENGTH])
            for name, value in tags.items()
            if value not in (None, [], "")
        ]
        self._client.log_batch(self.run_id, tags=given)

    def _save_state(self) -> None:
        # If this write fails, the next job only sends some records again.
        with suppress(OSError):
            self._run.write("mlflow.json", self._state)


def _checkpoint_name(step: int) -> str:
    return f"checkpoint-{step:08d}"
