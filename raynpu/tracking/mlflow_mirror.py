"""Copies a run folder's records to MLflow. Every write can be repeated, so a backlog can be delivered at any time."""

from __future__ import annotations

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from raynpu.config.layers import flatten
from raynpu.config.text import read_mapping
from raynpu.redaction import redact
from raynpu.storage import Location
from raynpu.tracking.journal import Journal
from raynpu.tracking.mlflow_models import experiment_named, upload
from raynpu.tracking.run_folder import RunFolder

_STATUS = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_LONGEST_VALUE = 6000
_LINES_IN_A_BATCH = 80


def ping(uri: str) -> None:
    """Raises whatever MLflow raises."""
    MlflowClient(uri).search_experiments(max_results=1)


def open_store(uri: str) -> None:
    """The database is created if need be."""
    MlflowClient(uri)


class MlflowMirror:
    def __init__(self, run: RunFolder, uri: str, experiment: str, on_progress: Callable[[bool], None]) -> None:
        """`on_progress` is called as work goes on, with whether the next step is an upload of any length."""
        self._run, self._on_progress = run, on_progress
        self._client = MlflowClient(uri)
        stored = run.read("mlflow.json")
        self._state = stored if stored.get("uri") == redact(uri) and self._is_live(stored.get("run_id")) else {}
        if not self._state:
            self._state = {"uri": redact(uri), "run_id": self._find_or_create_run(experiment)}
            self._save_state()
        self.run_id: str = self._state["run_id"]
        info = self._client.get_run(self.run_id).info
        self._experiment_id, self._status = info.experiment_id, info.status
        self._events_sent: set[int] = set()
        # MLflow cannot overwrite a point, so of a replayed step it gets the first.
        self._steps_sent: defaultdict[str, set[int]] = defaultdict(set)
        self._points_at: defaultdict[int, list[Metric]] = defaultdict(list)
        for record, offset in run.metrics.read():
            if offset > self._state.get("metrics", 0):
                break
            self._note_sent(self._new_points([record]))

    def deliver(self) -> None:
        """Raises whatever MLflow raises. The next call goes on from there."""
        status = _STATUS[self._run.read("result.json").get("status", "running")]
        # An interrupted job may have only seconds, and its status matters most.
        if status in ("RUNNING", "KILLED"):
            self._set_status(status)
        # Events are read first, so that the metrics of each checkpoint are sent before it.
        events = list(self._run.events.read(self._state.get("events", 0)))
        self._send_metrics("metrics", self._run.metrics)
        self._send_metrics("system", self._run.system)
        refusal = None
        for event, offset in events:
            try:
                if offset not in self._events_sent and (handler := getattr(self, f"_on_{event['event']}", None)):
                    handler(event)
                self._events_sent.add(offset)
            except Exception as error:
                # If the server still answers, it refuses this one, which must not hold up the rest.
                self._client.get_run(self.run_id)
                refusal = refusal or error
            if refusal is None:
                self._advance("events", offset)
        self._set_status(status)
        if refusal:
            raise refusal

    def _set_status(self, status: str) -> None:
        if status != self._status:
            (self._client.update_run if status == "RUNNING" else self._client.set_terminated)(self.run_id, status)
            self._status = status

    def _send_metrics(self, name: str, journal: Journal) -> None:
        while lines := list(islice(journal.read(self._state.get(name, 0)), _LINES_IN_A_BATCH)):
            points = self._new_points([record for record, _ in lines])
            self._client.log_batch(self.run_id, metrics=points)
            self._note_sent(points)
            self._advance(name, lines[-1][1])

    def _new_points(self, records: list[dict[str, Any]]) -> list[Metric]:
        points: dict[tuple[str, int], Metric] = {}
        for record in records:
            step = record["step"]
            for name, value in record.items():
                if name not in ("step", "time") and step not in self._steps_sent[key := _key(name)]:
                    points.setdefault((key, step), Metric(key, value, int(record["time"] * 1000), step))
        return list(points.values())

    def _note_sent(self, points: list[Metric]) -> None:
        for point in points:
            self._steps_sent[point.key].add(point.step)
            if point.key.startswith(("val/", "test/")) and point.key.count("/") == 1:
                self._points_at[point.step].append(point)

    def _on_job_started(self, event: dict[str, Any]) -> None:
        config = self._run.live / "config.yaml"
        logged = self._client.get_run(self.run_id).data.params
        values = {_key(name): str(value)[:_LONGEST_VALUE] for name, value in flatten(read_mapping(config))}
        self._client.log_batch(self.run_id, params=[Param(k, v) for k, v in values.items() if k not in logged])
        # Parameters cannot change, so a resumed run's new values become tags.
        tags = {f"changed.{name}": value for name, value in values.items() if logged.get(name, value) != value}
        tags |= {f"version.{name}": version for name, version in event["versions"].items()}
        tags |= {"raynpu.folder": str(self._run.location), "mlflow.source.git.commit": event["git_commit"]}
        tags["mlflow.parentRunId"] = (read_mapping(config).get("mlflow") or {}).get("parent_run_id") or ""
        self._tag(tags | {"raynpu.parameters": event["parameters"]})
        self._client.log_artifact(self.run_id, str(config))

    def _on_worker_started(self, event: dict[str, Any]) -> None:
        if event["rank"] == 0:
            names = ("workers", "chip", "backend", "precision", "fused_ops", "peak_tflops")
            versions = {f"version.{name}": version for name, version in event["versions"].items()}
            self._tag({f"raynpu.{name}": event[name] for name in names} | versions)

    def _on_straggler(self, event: dict[str, Any]) -> None:
        self._tag({f"raynpu.straggler.rank_{event['rank']}": event["text"]})

    def _on_failure(self, event: dict[str, Any]) -> None:
        self._tag({"raynpu.last_failure": event["text"]})

    def _on_job_ended(self, event: dict[str, Any]) -> None:
        self._tag({f"raynpu.seconds.{name}": round(seconds, 1) for name, seconds in event["seconds"].items()})

    def _on_checkpoint_saved(self, event: dict[str, Any]) -> None:
        tags = {
            "step": str(event["step"]),
            "address": event["path"],
            "state": "stored",
            "mlflow.model.isExternal": "true",
        }
        model_id = self._logged_model(_checkpoint_name(event["step"]), event["step"], "checkpoint")
        self._client.set_logged_model_tags(model_id, tags)
        self._link_metrics(model_id, event["step"])
        self._client.finalize_logged_model(model_id, "READY")

    def _on_checkpoint_deleted(self, event: dict[str, Any]) -> None:
        if model_id := self._models.get(_checkpoint_name(event["step"])):
            self._client.set_logged_model_tags(model_id, {"state": "deleted"})

    def _on_model_exported(self, event: dict[str, Any]) -> None:
        # A later job has written other weights there since.
        if any(
            e["event"] == event["event"] and e["step"] != event["step"] and e["time"] > event["time"]
            for e, _ in self._run.events.read()
        ):
            return
        model_id = self._logged_model(f"model-{event['step']:08d}", event["step"], "final")
        self._client.set_logged_model_tags(model_id, {"step": str(event["step"])})
        self._link_metrics(model_id, event["step"])
        with self._fetched("model") as folder:
            upload(self._client, model_id, folder, event["loader_module"])
        self._tag({"raynpu.model": f"models:/{model_id}"})

    def _on_evaluated(self, event: dict[str, Any]) -> None:
        self._tag({"raynpu.source": event["source"], "raynpu.source_run_id": event["source_run_id"]})
        if self._is_live(event["source_run_id"]) and (
            model_id := self._models_of(event["source_run_id"]).get(_checkpoint_name(event["step"]))
        ):
            self._link_metrics(model_id, event["step"])

    def _on_artifact(self, event: dict[str, Any]) -> None:
        with self._fetched(f"artifacts/{event['path']}") as folder:
            self._client.log_artifacts(self.run_id, folder, event["path"])

    @contextmanager
    def _fetched(self, path: str) -> Iterator[str]:
        """A folder of the run as a local one. It is empty if the user has deleted it."""
        source = self._run.location / path
        self._on_progress(True)
        with tempfile.TemporaryDirectory(prefix="raynpu-") as copy:
            if source.exists() and not source.is_local:
                source.copy_to(Location.parse(copy))
            yield source.path if source.is_local and source.exists() else copy
        self._on_progress(False)

    def _link_metrics(self, model_id: str, step: int) -> None:
        """Sends the run's own points again, since only an identical point does not show twice in its curve."""
        points = self._points_at.get(step, [])
        linked = [Metric(point.key, point.value, point.timestamp, step, model_id=model_id) for point in points]
        self._client.log_batch(self.run_id, metrics=linked)

    def _logged_model(self, name: str, step: int, kind: str) -> str:
        if name not in self._models:
            try:
                model = self._client.create_logged_model(self._experiment_id, name, self.run_id, model_type=kind)
                self._client.log_outputs(self.run_id, [LoggedModelOutput(model.model_id, step)])
            except BaseException:
                # The server may have made it all the same.
                del self._models
                raise
            self._models[name] = model.model_id
        return self._models[name]

    @cached_property
    def _models(self) -> dict[str, str]:
        return self._models_of(self.run_id)

    def _models_of(self, run_id: str) -> dict[str, str]:
        models: dict[str, str] = {}
        token = None
        info = self._client.get_run(run_id).info
        while True:
            query = f"source_run_id = '{info.run_id}'"
            page = self._client.search_logged_models([info.experiment_id], query, page_token=token)
            models |= {model.name: model.model_id for model in page}
            if not (token := page.token):
                return models

    def _tag(self, tags: dict[str, Any]) -> None:
        given = [
            RunTag(_key(name), str(value)[:_LONGEST_VALUE])
            for name, value in tags.items()
            if value not in (None, [], "")
        ]
        self._client.log_batch(self.run_id, tags=given)

    def _advance(self, journal: str, offset: int) -> None:
        self._state[journal] = offset
        self._save_state()
        self._on_progress(False)

    def _save_state(self) -> None:
        # Without it, the same records are merely sent again.
        with suppress(OSError):
            self._run.write("mlflow.json", self._state)

    def _is_live(self, run_id: str | None) -> bool:
        try:
            return bool(run_id and self._client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def _find_or_create_run(self, name: str) -> str:
        experiment_id = experiment_named(self._client, name)
        own_id = re.sub(r"\W", "", self._run.identity["id"])
        found = self._client.search_runs([experiment_id], f"tags.`raynpu.id` = '{own_id}'", max_results=1)
        started = next((int(event["time"] * 1000) for event, _ in self._run.events.read()), None)
        run = (
            found[0]
            if found
            else self._client.create_run(experiment_id, started, {"raynpu.id": own_id}, self._run.name)
        )
        return str(run.info.run_id)


def _checkpoint_name(step: int) -> str:
    return f"checkpoint-{step:08d}"


def _key(name: str) -> str:
    """MLflow takes few characters in a key, and no part that reads as a relative path."""
    parts = re.sub(r"[^\w\-. /:]", "_", name)[:250].split("/")
    return "/".join(part if part and not part.startswith(".") else f"_{part[1:]}" for part in parts)
