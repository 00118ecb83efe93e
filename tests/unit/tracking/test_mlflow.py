"""MLflow, as a SQLite store and as a real server; S3; and the run folder's own files."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import mlflow
import pytest

from raynpu import InputError, RunFailed
from raynpu.commands.sync import sync_run
from raynpu.run import lease
from raynpu.run.journal import Journal
from raynpu.storage import Location
from tests.support import services
from tests.support.runs import TINY_LM, TOY, Run, largest_difference, wait_until

TRACKED = {"mlflow.enabled": True}


def history(client, run_id, metric="train/loss"):
    return sorted((point.step, point.value) for point in client.get_metric_history(run_id, metric))


def runs_named(client, name, experiment="raynpu"):
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id], f"run_name = '{name}'")


class TestSqlite:
    @pytest.fixture(scope="class")
    @classmethod
    def storage(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("odd") / "my runs? 50% #1"

    @pytest.fixture
    def train(self, train, storage):
        train.storage = storage
        return train

    def test_a_run_holds_its_config_metrics_checkpoints_and_model(self, train, storage, tmp_path):
        run = train(TINY_LM, TRACKED, "checkpoint.every=2", "eval.every=2", "profile.steps=[2,3]", name="lm", workers=2)
        assert (storage / "mlflow.db").exists()
        mlflow.set_tracking_uri(run.returned.mlflow_uri)
        client = mlflow.MlflowClient()
        (logged,) = runs_named(client, "lm")
        run_id = logged.info.run_id
        tags = logged.data.tags
        assert run_id == run.result["mlflow_run_id"] == run.returned.mlflow_run_id and logged.info.status == "FINISHED"
        assert logged.data.params["model.config.hidden_size"] == "32" and tags["version.torch"]
        assert mlflow.artifacts.load_text(f"runs:/{run_id}/config.yaml") == (run.folder / "config.yaml").read_text()
        for metric in ("train/loss", "val/loss"):
            assert history(client, run_id, metric) == sorted(run.curve(metric).items())
        models = {model.name: model for model in client.search_logged_models([logged.info.experiment_id])}
        checkpoint = models["checkpoint-00000002"]
        assert (checkpoint.tags["step"], checkpoint.tags["address"]) == ("2", str(run.checkpoint(2)))
        assert {point.key: point.value for point in checkpoint.metrics}["val/loss"] == run.curve("val/loss")[2]
        # Under Python 3.14, MLflow cuts the path of a model that it loads in place at ? or #.
        copy_to = str(tmp_path) if sys.version_info >= (3, 14) else None
        served = mlflow.pyfunc.load_model(tags["raynpu.model"], dst_path=copy_to)
        weights = {name: value.detach() for name, value in served.get_raw_model().named_parameters()}
        assert largest_difference(weights, run.weights()) == 0 and len(served.predict(["The", "A"])) == 2
        trace = mlflow.artifacts.load_dict(f"runs:/{run_id}/profile/rank0-step2/rank0-step2.trace.json")
        assert sum(event["name"].startswith("Optimizer.step") for event in trace["traceEvents"]) == 2

    def test_restarts_continue_one_run_whose_curve_shows_each_step_once(self, train):
        crash = {"data.faults": [{"kind": "raise", "at": 14}], "recovery.max_failures": 0}
        with pytest.raises(RunFailed):
            train(TOY, TRACKED, crash, "train.steps=20", "checkpoint.every=10", name="again")
        run = train.run("again")
        client = mlflow.MlflowClient(json.loads((run.folder / "mlflow.json").read_text())["uri"])
        first = run.curve()
        assert runs_named(client, "again")[0].info.status == "FAILED" and max(first) == 13
        train(TOY, TRACKED, "train.steps=30", {"data": {"note": "x" * 10_000, "faults": []}}, name="again")
        (logged,) = runs_named(client, "again")
        assert run.curve()[13] != first[13]
        assert history(client, logged.info.run_id) == sorted((run.curve() | first).items())
        assert logged.info.status == "FINISHED" and logged.data.tags["changed.train.steps"] == "30"

    @pytest.mark.thorough
    def test_a_straggler_is_named_there(self, train):
        slow = {"data.faults": [{"kind": "slow", "rank": 1, "until": 99, "seconds": 0.1}], "train.steps": 50}
        result = train(TOY, TRACKED, slow, name="slow", workers=2).returned
        tags = mlflow.MlflowClient(result.mlflow_uri).get_run(result.mlflow_run_id).data.tags
        assert "rank 1 " in tags["raynpu.straggler.rank_1"]


@pytest.mark.slow
@pytest.mark.thorough
class TestServer:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        port = services.free_port()
        with services.mlflow_server(tmp_path_factory.mktemp("mlflow"), port) as process:
            process.uri = f"http://127.0.0.1:{port}"
            yield process

    def test_training_goes_on_while_it_is_silent_and_the_job_delivers_the_backlog(self, train, server):
        run = train.run("silent")
        options = {"mlflow": {"uri": server.uri, "flush_timeout_s": 120}, "data.step_s": 0.05}
        with ThreadPoolExecutor() as pool:
            job = pool.submit(train, TOY, TRACKED, options, "train.steps=200", name="silent", workers=2)
            wait_until(lambda: (run.folder / "mlflow.json").exists(), "the MLflow run")
            with services.suspended(server.pid):
                assert run.last_step < 200
                wait_until(lambda: run.result["status"] == "finished", "training to end")
            run_id = job.result().returned.mlflow_run_id
        client = mlflow.MlflowClient(server.uri)
        assert history(client, run_id) == sorted(run.curve().items()) and len(run.curve()) == 200
        assert client.get_run(run_id).info.status == "FINISHED"

    def test_what_a_dead_server_missed_is_delivered_by_a_command(self, train, server, capsys):
        dead = f"http://someone:hunter2@127.0.0.1:{services.free_port()}"
        run = train(TOY, TRACKED, {"mlflow": {"uri": dead, "flush_timeout_s": 0}}, name="late")
        said = capsys.readouterr().err
        assert f"raynpu sync {run.folder}" in said and run.result["mlflow_run_id"] is None
        alive = f"mlflow.uri={server.uri.replace('://', '://someone:hunter2@')}"
        run_id = sync_run(str(run.folder), [alive])
        client = mlflow.MlflowClient(server.uri)
        (run.folder / "mlflow.json").unlink()
        assert sync_run(str(run.folder), [alive]) == run_id == run.result["mlflow_run_id"]
        assert history(client, run_id) == sorted(run.curve().items())
        stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
        assert b"hunter2" not in stored and "hunter2" not in said + str(client.get_run(run_id))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_on_s3_resumes_from_another_machine(train, tmp_path, monkeypatch, capsys):
    with services.s3_server(tmp_path, "bucket") as endpoint:
        storage = f"s3://key:hunter2@bucket/runs?endpoint_override={endpoint}&scheme=http&region=us-east-1"
        options = [TOY, {"schedule.name": "constant", "checkpoint": {"every": 2, "keep": 2}, "eval.enabled": False}]
        for machine, steps, workers in (("one", 6, 2), ("other", 10, 3)):
            monkeypatch.setenv("HOME", str(tmp_path / machine))
            result = train(*options, {"run.storage": storage, "train.steps": steps}, workers=workers).returned
        (Location.parse(storage) / "run").copy_to(Location.parse(tmp_path / "copy"))
    copy = Run(tmp_path / "copy")
    assert copy.checkpoints() == [8, 10] and copy.result["status"] == "finished"
    assert (
        sorted(copy.curve()) == list(range(1, 11)) and copy.curve() == Run(tmp_path / "other/raynpu_runs/run").curve()
    )
    assert largest_difference(copy.tensors(), train(*options).tensors()) < 1e-5
    stored = b"".join(path.read_bytes() for path in copy.folder.rglob("*") if path.is_file())
    assert b"hunter2" not in stored and "hunter2" not in capsys.readouterr().err + str(result)


def test_a_lease_from_another_machine_is_waited_out_or_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_S", 1.5)
    run = Location.parse(tmp_path)
    said = []
    holder = {"token": "theirs", "beat": 0, "host": "far", "pid": 2**22, "process_space": "far"}
    (run / "lease.json").write_json(holder)
    with pytest.raises(InputError, match="already running, as process 4194304 on far"):
        lease.Lease(run, lambda _: (run / "lease.json").write_json(holder | {"beat": 1})).__enter__()
    with lease.Lease(run, said.append) as ours:
        assert "expires in 1.5 s" in said[0] and lease.holds_lease(run, ours.token)
        (run / "lease.json").write_json(holder)
        wait_until(lambda: ours.lost, "the takeover to be noticed")
    assert (run / "lease.json").read_json() == holder


def test_a_journal_drops_a_torn_line_and_outlasts_a_full_disk(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"step": 1}\n{"st')
    journal = Journal(path)
    journal.append({"step": 2})
    journal.path = type(path)("/dev/full")
    journal.append({"step": 3})
    with pytest.raises(OSError, match="No space"):
        journal.flush()
    journal.path = path
    journal.flush()
    assert path.read_text() == '{"step": 1}\n{"step": 2}\n{"step": 3}\n'


@pytest.mark.thorough
def test_a_refused_upload_holds_up_neither_the_checkpoints_nor_the_status(train, tmp_path):
    uri = f"sqlite:///{tmp_path}/own.db"
    client = mlflow.MlflowClient(uri)
    experiment = client.create_experiment("raynpu", "/dev/null/unwritable")
    run = train(TOY, TRACKED, {"mlflow": {"uri": uri, "flush_timeout_s": 5}})
    wait_until(
        lambda: client.get_run(run.result["mlflow_run_id"]).info.status == "FINISHED", "the status", timeout_s=60
    )
    assert "checkpoint-00000010" in [model.name for model in client.search_logged_models([experiment])]
    with pytest.raises(InputError, match="uri=localhost:5000 is no server"):
        train(TOY, TRACKED, "mlflow.uri=localhost:5000", name="other")
