"""Finds or makes the MLflow run of a run folder. A copy of a folder that is trained further gets a run of its own."""

import os
import re
import shlex
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from raynpu.errors import Refusal
from raynpu.run.folder import RunFolder
from raynpu.run.side_files import read_side_file
from raynpu.storage import Location
from raynpu.tracking.mlflow.client import sqlite_file


def run_for(client: MlflowClient, folder: RunFolder, known_id: str | None, experiment: str) -> Any:
    run = live_run(client, known_id)
    if run is None:
        query = f"tags.`raynpu.id` = '{_own_id(folder)}'"
        run = next(iter(client.search_runs([experiment_named(client, experiment)], query, max_results=1)), None)
    if run is not None and not _belongs_to_other_folder(run.data.tags, folder):
        return run
    tags = {} if run is None else {"raynpu.copy_of": run.info.run_id}
    experiment_id = experiment_named(client, experiment)
    folder.open(anew=run is not None)
    started = next((int(event["time"] * 1000) for event, _ in folder.events.read()), None)
    return client.create_run(experiment_id, started, tags | {"raynpu.id": _own_id(folder)}, folder.name)


def live_run(client: MlflowClient, run_id: str | None) -> Any:
    try:
        run = client.get_run(run_id) if run_id else None
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    return run if run and run.info.lifecycle_stage == "active" else None


def experiment_named(client: MlflowClient, name: str) -> str:
    if experiment := client.get_experiment_by_name(name):
        check_active(experiment)
        return str(experiment.experiment_id)
    # MLflow would put a SQLite store's artifacts under the current folder.
    database = sqlite_file(client.tracking_uri)
    # Without the tag, MLflow's pages open on its view for traces of language-model applications.
    tags = {"mlflow.experimentKind": "custom_model_development"}
    try:
        artifacts = database.with_name("mlflow-artifacts").as_uri() if database else None
        return str(client.create_experiment(name, artifacts, tags))
    except MlflowException:
        # Another job may have been quicker.
        if experiment := client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        raise


def check_active(experiment: Any) -> None:
    if experiment.lifecycle_stage != "active":
        restore = f"mlflow experiments restore -x {shlex.quote(experiment.experiment_id)}"
        raise Refusal(
            f"The experiment {experiment.name} was deleted. Bring it back with `{restore}`, "
            "or set mlflow.experiment to another name."
        )


def _own_id(folder: RunFolder) -> str:
    return re.sub(r"\W", "", folder.identity["id"])


def _belongs_to_other_folder(tags: dict[str, str], folder: RunFolder) -> bool:
    jobs = folder.events_named("job_started")
    if "raynpu.job" in tags and tags["raynpu.job"] not in [job.get("job") for job in jobs]:
        return True
    # Otherwise the run stays with the folder that it began in, if that is still there.
    home = tags.get("raynpu.folder", "")
    here = str(folder.location)
    if not (jobs and jobs[-1].get("folder") == here and folder.location.is_local and os.path.isdir(home)):
        return False
    has_same_id = read_side_file(Location.parse(home) / "run.json").get("id") == folder.identity["id"]
    return has_same_id and not os.path.samefile(home, here)
