"""Delivery to MLflow: copies of a run, refusals, the embedded database, and work that follows what is new."""

import json
import os
import random
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import mlflow
import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import ENDPOINT_NOT_FOUND
from mlflow.utils import rest_utils

from raynpu import RunFailed
from raynpu.commands.export import export
from raynpu.commands.sync import sync_run
from raynpu.run import journal
from raynpu.run.journal import Journal
from raynpu.tracking.mlflow import client as mlflow_client
from raynpu.tracking.mlflow import uploader
from raynpu.tracking.mlflow.points import Points
from tests.support.runs import TOY
from tests.unit.tracking.test_mlflow import history


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db"


@pytest.fixture
def tracked(uri, request):
    return {"mlflow": {"enabled": True, "uri": uri, "experiment": request.node.name}, "schedule.name": "constant"}


@pytest.mark.parametrize("first", ["copy", "run"])
@pytest.mark.thorough
def test_a_copy_that_goes_its_own_way_gets_a_run_of_its_own(train, tracked, uri, first):
    began = train(TOY, tracked).result["mlflow_run_id"]
    shutil.copytree(train.run().folder, train.run("copy").folder)
    assert sync_run(str(train.run("copy").folder), []) == began
    rates = {"copy": 0.1, "run": 0.001}
    client = mlflow.MlflowClient(uri)
    for steps in (12, 14):
        for name in sorted(rates, key=lambda name: name != first):
            train(TOY, tracked, {"train.steps": steps, "optimizer.lr": rates[name]}, name=name)
    run = train.run()
    copy = train.run("copy")
    assert run.result["mlflow_run_id"] == began != copy.result["mlflow_run_id"]
    for one in (run, copy):
        assert history(client, one.result["mlflow_run_id"]) == sorted(one.curve().items())
    assert len(client.search_runs([client.get_run(began).info.experiment_id])) == 2


def test_a_folder_that_is_moved_keeps_its_run(train, tracked):
    began = train(TOY, tracked).result["mlflow_run_id"]
    train.run().folder.rename(train.run("moved").folder)
    assert train(TOY, tracked, "train.steps=12", name="moved").result["mlflow_run_id"] == began


def test_a_deleted_experiment_is_named_with_the_remedy(train, tracked, uri, capsys):
    run = train(TOY, tracked)
    client = mlflow.MlflowClient(uri)
    experiment = client.get_run(run.result["mlflow_run_id"]).info.experiment_id
    client.delete_experiment(experiment)
    train(TOY, tracked, "train.steps=12", "mlflow.flush_timeout_s=3600")
    assert capsys.readouterr().err.count(f"mlflow experiments restore -x {experiment}") == 1
    with pytest.raises(RunFailed, match="was deleted"):
        sync_run(str(run.folder), [])
    client.restore_experiment(experiment)
    assert history(client, sync_run(str(run.folder), [])) == sorted(run.curve().items())


@pytest.mark.parametrize(("status", "said"), [(401, "MLFLOW_TRACKING_USERNAME"), (503, "is not taking records")])
@pytest.mark.thorough
def test_a_refusal_is_not_repeated_and_an_outage_is_tried_again(train, monkeypatch, capsys, status, said):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(status)

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(uploader, "_EVERY_S", 0.05)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"enabled": True, "uri": f"http://127.0.0.1:{server.server_port}", "flush_timeout_s": 0}
        train(TOY, {"mlflow": options, "data.step_s": 0.1})
        server.shutdown()
    assert said in capsys.readouterr().err and (len(asked) == 2 if status == 401 else len(asked) > 4)


def test_a_server_without_logged_models_gets_the_rest(train, tracked, uri, monkeypatch, capsys):
    def absent(*arguments, **options):
        raise MlflowException("API request failed with error code 404", ENDPOINT_NOT_FOUND)

    for name in ("search_logged_models", "create_logged_model"):
        monkeypatch.setattr(mlflow.MlflowClient, name, absent)
    run = train(TOY, tracked, "checkpoint.every=2")
    said = capsys.readouterr().err
    assert said.count("has no logged models") == 1 and "lacks some records" not in said
    monkeypatch.undo()
    files = mlflow.MlflowClient(uri).list_artifacts(run.result["mlflow_run_id"], "model")
    assert "model/model.safetensors" in [file.path for file in files]


def test_raynpus_timeouts_touch_only_its_own_brief_calls(train, tracked, monkeypatch):
    def settings():
        monkeypatch.setattr(rest_utils, "_get_http_response_with_retries", lambda *a, **k: (a[2], k["timeout"]))
        return rest_utils.http_request(rest_utils.MlflowHostCreds("http://127.0.0.1"), "/", "GET")

    usual = settings()
    environment = dict(os.environ)
    train(TOY, tracked)
    assert settings() == usual and [name for name in os.environ if "MLFLOW" in name and name not in environment] == []
    with mlflow_client.quiet_calls():
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(settings()))
        thread.start()
        thread.join()
        assert settings() == (0, 20) != usual and elsewhere == [usual]
        with mlflow_client.quiet_calls(transfer=True):
            assert settings() == usual
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "5")
        assert settings() == (0, 5)


def test_a_model_goes_to_the_registry_that_the_user_has_set(train, tracked, uri, tmp_path, monkeypatch):
    run = train(TOY, tracked)
    shutil.copy(uri.removeprefix("sqlite:///"), tmp_path / "registry.db")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry := f"sqlite:///{tmp_path}/registry.db")
    export(str(run.folder), str(tmp_path / "out"), [{"task": TOY["task"]}], "toy")
    names = [
        [model.name for model in mlflow.MlflowClient(uri, one).search_registered_models()] for one in (registry, uri)
    ]
    assert names == [["toy"], []]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_kill_while_the_database_is_built_leaves_none(tmp_path):
    script = """
import os, sys, alembic.op
from raynpu.tracking.mlflow.client import connect
alembic.op.add_column = lambda *arguments, **options: os.kill(os.getpid(), 9)
connect(sys.argv[1])
"""
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    assert subprocess.run([sys.executable, "-c", script, uri]).returncode == -9
    assert [experiment.name for experiment in mlflow_client.connect(uri).search_experiments()] == ["Default"]
    assert [path.name for path in tmp_path.iterdir()] == ["mlflow.db"]


def test_sync_sends_full_batches_and_then_reads_only_what_is_new(train, tracked, uri, monkeypatch):
    run = train(TOY, tracked, "mlflow.enabled=false")
    batches = []
    parsed = []

    def add_lines(steps):
        with open(run.folder / "metrics.jsonl", "a") as file:
            file.writelines(json.dumps({"step": step, "time": 1.0, "a": 1, "b": step}) + "\n" for step in steps)

    log_batch = mlflow.MlflowClient.log_batch
    parse_line = journal.parse_line

    def count_points(client, run_id, metrics=(), **others):
        batches.append(len(metrics))
        log_batch(client, run_id, metrics, **others)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", count_points)
    monkeypatch.setattr(journal, "parse_line", lambda *arguments: parsed.append(1) or parse_line(*arguments))
    add_lines(range(11, 2011))
    sync_run(str(run.folder), [])
    assert all(999 <= size <= 1000 for size in batches[:4])
    # As an earlier release left it.
    state = json.loads((run.folder / "mlflow.json").read_text())
    del state["metrics_step"]
    (run.folder / "mlflow.json").write_text(json.dumps(state))
    add_lines(range(2006, 2016))
    parsed.clear()
    run_id = sync_run(str(run.folder), [])
    assert len(parsed) < 50 and history(mlflow.MlflowClient(uri), run_id, "b") == [(s, s) for s in range(11, 2016)]


@pytest.mark.parametrize("seed", range(20))
def test_of_a_replayed_step_the_first_point_is_sent_however_delivery_is_cut_up(tmp_path, seed):
    chance = random.Random(seed)
    log = Journal(tmp_path / "metrics.jsonl")
    expected = {}
    sent = []
    points = Points(log, 0, None)
    step = 0
    saved = 0
    for line in range(300):
        step += 1
        for name in ["loss", *["val/loss"] * (chance.random() < 0.2)]:
            log.append({"step": step, "time": 1.0, name: line})
            expected.setdefault((name, step), line)
        saved = step if chance.random() < 0.1 else saved
        step = saved if chance.random() < 0.1 else step
        if chance.random() < 0.2 or line == 299:
            sent += [((point.key, point.step), point.value) for batch in points.batches() for point in batch]
            points = chance.choice(
                [points, Points(log, points.offset, points.highest_step), Points(log, points.offset, None)]
            )
    assert sorted(sent) == sorted(expected.items())
    assert all([p.value for p in points.scores_at(s)] == [v] for (name, s), v in expected.items() if name != "loss")


@pytest.mark.parametrize("is_one_reader", [True, False])
def test_steps_that_a_wrong_device_has_spoilt_are_sent_again(tmp_path, is_one_reader):
    log = Journal(tmp_path / "metrics.jsonl")
    points = Points(log, 0, None)
    sent = []
    rows = [
        (1, "val/loss", 1),
        (2, "val/loss", 9),
        (1, "train/undone_steps", 1),
        (2, "val/loss", 2),
        (2, "val/loss", 3),
    ]
    for step, name, value in rows:
        log.append({"step": step, "time": 1.0, name: value})
        sent += [(point.step, point.key, point.value) for batch in points.batches() for point in batch]
        points = points if is_one_reader else Points(log, points.offset, None)
    assert sent == rows[:-1] and [point.value for point in points.scores_at(2)] == [2]
