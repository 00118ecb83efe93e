"""What `submit` hands to Ray's job server. tests/integration/test_ray.py submits to a real one."""

from types import SimpleNamespace

import pytest

import raynpu
from tests.support.runs import TOY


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
