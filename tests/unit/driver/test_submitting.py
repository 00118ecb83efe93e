"""What `submit` hands to Ray's job server and `attach` gets back. tests/integration/test_ray.py uses a real server."""

import io
import shlex
from contextlib import redirect_stderr
from types import SimpleNamespace

import pytest
from ray.job_submission import JobStatus

import raynpu
from raynpu.config.environment import scoped_environment
from tests.support.runs import TOY, stored_in


@pytest.fixture
def sent(monkeypatch):
    jobs = []
    monkeypatch.setattr("raynpu.driver.remote._jobs", lambda _: SimpleNamespace(submit=lambda *job: jobs.append(job)))
    return jobs


@pytest.mark.parametrize(
    "secret",
    [
        {"run.storage": "s3://KEY:hunter2@bucket/runs"},
        {"mlflow.uri": "postgresql://me:hunter2@db/mlflow"},
        {"data.train": [{"path": "s3://KEY:hunter2@bucket/web", "weight": 1}]},
    ],
)
def test_a_secret_is_refused_before_ray_can_store_it(sent, secret):
    with pytest.raises(raynpu.InputError, match=f"{next(iter(secret))} has credentials") as refusal:
        raynpu.submit(secret)
    assert not sent and "hunter2" not in str(refusal.value)


def test_a_variables_name_and_the_servers_own_password_are_no_obstacle(sent):
    callback = {"name": "mine:Notify", "arguments": {"api_key": {"from_env": "NOTIFY_KEY"}}}
    raynpu.submit(
        TOY, {"callbacks": [callback], "optimizer.betas": (0.9, 0.9)}, "cluster.address=http://me:hunter2@head"
    )
    assert "NOTIFY_KEY" in str(sent) and "hunter2" not in str(sent)


class JobServer:
    """Stands for Ray's client. It runs a submitted job at once, in this process."""

    def __init__(self):
        self.jobs = []

    def submit_job(self, entrypoint, runtime_env, metadata):
        settings = [word for word in shlex.split(entrypoint) if "=" in word]
        with scoped_environment(runtime_env["env_vars"]), redirect_stderr(io.StringIO()) as log:
            try:
                self.result = raynpu.train(*settings)
                ending = JobStatus.SUCCEEDED, 0
            except raynpu.InputError as error:
                self.error = error
                ending = JobStatus.FAILED, error.exit_status
        self.end(*ending, log.getvalue() + "the same again, from the command line\n")

    def end(self, status, code, log):
        self.log = log
        facts = {"submission_id": "id", "start_time": 0, "metadata": {"raynpu.run": "run"}, "message": "Ray's message"}
        self.jobs = [SimpleNamespace(status=status, driver_exit_code=code, **facts)]

    def list_jobs(self):
        return self.jobs

    def get_job_logs(self, _):
        return self.log

    async def tail_job_logs(self, _):
        yield self.log


@pytest.fixture
def server(monkeypatch):
    server = JobServer()
    monkeypatch.setattr("raynpu.launch.ray.jobs.JobSubmissionClient", lambda _: server)
    return server


def test_attach_returns_the_jobs_result_without_its_storage(server, tmp_path, capsys):
    raynpu.submit(*stored_in(tmp_path / "runs", TOY, {"cluster.launcher": "local", "cluster.workers": 1}))
    (tmp_path / "runs").rename(tmp_path / "out of reach")
    assert raynpu.attach("run") == server.result
    shown = capsys.readouterr().err
    assert " loss " in shown and not any(text in shown for text in ("raynpu: ", "raynpu outcome", "the same again"))


def test_attach_raises_the_jobs_own_error(server, tmp_path):
    raynpu.submit(*stored_in(tmp_path, {"data.train": "absent.txt", "cluster.launcher": "local"}))
    with pytest.raises(raynpu.InputError, match=r"absent\.txt") as raised:
        raynpu.attach("run")
    assert str(raised.value) == str(server.error)


@pytest.mark.parametrize(
    ("status", "code", "error", "text"),
    [
        (JobStatus.FAILED, -11, raynpu.RunFailed, "^Ray's message$"),
        (JobStatus.FAILED, 2, raynpu.InputError, "^Ray's message$"),
        (JobStatus.FAILED, 130, raynpu.Interrupted, "was stopped"),
        (JobStatus.STOPPED, None, raynpu.Interrupted, "was stopped"),
        (JobStatus.SUCCEEDED, 0, raynpu.RunFailed, "no result"),
    ],
)
def test_a_job_that_wrote_no_outcome_is_judged_by_what_ray_says(server, status, code, error, text):
    server.end(status, code, '{"metrics": {}}\n')
    with pytest.raises(error, match=text):
        raynpu.attach("run")
