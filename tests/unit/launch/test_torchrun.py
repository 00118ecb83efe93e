"""What the driver makes of the way that torchrun or Slurm started it."""

import pytest

from raynpu import InputError
from raynpu.config.loading import load_config
from raynpu.launch import torchrun


class Store(dict):
    def set(self, key, value):
        self[key] = value.encode()


@pytest.mark.parametrize(("seen_by_others", "address"), [("192.0.2.7", "192.0.2.7"), ("127.0.1.1", "127.0.0.1")])
def test_a_master_whose_name_maps_to_loopback_takes_the_address_that_other_nodes_see(
    monkeypatch, seen_by_others, address
):
    monkeypatch.setattr(torchrun, "_route_to", lambda host: ("127.0.0.1", "127.0.1.1"))
    store = Store({"master/1": b"127.0.1.1", "master/2": seen_by_others.encode()})
    assert torchrun._own_address(store, torchrun.ExternalRank(0, 3, 0), "head") == address


def test_a_job_under_srun_may_use_the_ray_cluster_that_the_same_step_has_started(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(InputError, match=r"Set cluster\.launcher=local"):
        torchrun.is_external_rank(load_config(["cluster.address=local"]))
    assert not torchrun.is_external_rank(load_config(["cluster.address=127.0.0.1:6379"]))
