"""Runs the Ray Train examples as they are, interrupts them, and records what their workers see."""

import json
import os
import runpy
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest

import raynpu

EXAMPLES = Path(__file__).parents[3] / "examples"


def drive():
    """The driver, on a head without NPUs."""
    raynpu.HcclConfig()
    assert "torch" not in sys.modules, "Ray Train's controller would need torch, and so CANN"
    import ray.train.torch

    folder = Path(sys.argv[1])
    os.environ.update(HCCL_EXEC_TIMEOUT="900", HCCL_LOGIC_SUPERPOD_ID="driver", ASCEND_RT_VISIBLE_DEVICES="0")
    os.environ["HCCL_BUFFSIZE"] = "100"
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    ray.init(runtime_env={"env_vars": {"HCCL_BUFFSIZE": "50"}})
    for example in ("ddp", "deepspeed"):
        run_example(example, folder / example)
    for name, resources, config in (("without-npus", {"CPU": 1}, {}), ("counted-early", {"NPU": 1}, {"": Counts()})):
        trainer = ray.train.torch.TorchTrainer(
            lambda: None,
            train_loop_config=config,
            torch_config=raynpu.HcclConfig(),
            scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker=resources),
            run_config=ray.train.RunConfig(storage_path=str(folder)),
        )
        with pytest.raises(ray.train.TrainingFailedError) as refusal:
            trainer.fit()
        (folder / name).write_text(str(refusal.value))


class Counts:
    """Has the runtime count its devices when it is unpickled in a worker, as the import of a model does."""

    def __getstate__(self):
        return True

    def __setstate__(self, state):
        if "EMULATED_NPU_DEVICES" in os.environ:
            import torch

            torch.npu.is_available()


def run_example(example, folder):
    import ray.train.torch

    def observed_trainer(train, **options):
        return trainer(lambda: observe(train, folder, kill=example == "ddp"), **options)

    folder.mkdir()
    trainer = ray.train.torch.TorchTrainer
    context = raynpu.HcclConfig().train_func_context
    sys.argv[1:] = ["--workers=4", f"--storage={folder}"]
    with (
        patch("ray.train.torch.TorchTrainer", observed_trainer),
        patch("raynpu.HcclConfig.train_func_context", staticmethod(lambda: on_a_busy_chip(context, folder))),
    ):
        result = runpy.run_path(str(EXAMPLES / f"ray_train_{example}.py"), run_name="__main__")["result"]
    (folder / "final").symlink_to(result.checkpoint.path)


@contextmanager
def on_a_busy_chip(context, folder):
    import ray.train.torch

    import raynpu.training.failures  # noqa: F401  (so that no import takes up the time for which it is busy)

    signs = folder / f"signs-{os.getpid()}"
    signs.mkdir()
    (signs / f"in-use-{ray.get_runtime_context().get_accelerator_ids()['NPU'][0]}").touch()
    os.environ.update(EMULATED_NPU_STATE=str(signs), EMULATED_NPU_BUSY_S="1")
    with context():
        yield


def observe(train, folder, kill):
    """Before the last report, a worker is killed, or else all call `train` anew, which is quicker than a restart."""
    import ray.train.torch
    import torch
    import torch.distributed as dist

    def opened():
        """Each chip that this process opens leaves a sign."""
        return ",".join(sign.name.removeprefix("in-use-") for sign in Path(os.environ["EMULATED_NPU_STATE"]).iterdir())

    def report(metrics, checkpoint):
        nonlocal must_interrupt
        if must_interrupt and metrics["epoch"] == 3:
            must_interrupt = False
            if not kill:
                raise InterruptedError
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        if dist.get_rank() == 0:
            append(folder / "reports", metrics)
        real_report(metrics, checkpoint)

    real_report = ray.train.report
    must_interrupt = not lines(folder / "reports")
    bound = torch.empty(1, device="npu").device
    prepared = ray.train.torch.prepare_model(torch.nn.Linear(1, 1), parallel_strategy=None).weight.device
    facts = {
        "node": ray.get_runtime_context().get_node_id(),
        "given": ray.get_runtime_context().get_accelerator_ids()["NPU"][0],
        "devices": [str(device) for device in (bound, ray.train.torch.get_device(), prepared)],
        "ranks": [dist.get_rank(), ray.train.get_context().get_world_rank(), int(os.environ["RANK"])],
        "backend": dist.get_backend(),
        "timeout_s": dist.group.WORLD._get_backend(bound).options._timeout.total_seconds(),
    }
    append(folder / "workers", facts | {"opened": opened(), "env": dict(os.environ)})
    with patch("ray.train.report", report):
        try:
            train()
        except InterruptedError:
            train()
    assert opened() == facts["given"], "DeepSpeed has bound another chip"


def append(path, row):
    with open(path, "a") as file:
        file.write(json.dumps(row) + "\n")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def assert_each_has_its_own_chip(workers):
    assert sorted(worker["ranks"] for worker in workers) == [[rank] * 3 for rank in range(4)]
    places = {"8": ("8,9", 0), "9": ("8,9", 1), "10": ("10,11", 0), "11": ("10,11", 1)}
    assert {worker["opened"] for worker in workers} == set(places)
    for worker in workers:
        env = worker["env"]
        mask, index = places[worker["given"]]
        assert worker["opened"] == worker["given"] and worker["backend"] == "hccl"
        assert worker["devices"] == [f"npu:{index}"] * 3 and env["ASCEND_RT_VISIBLE_DEVICES"] == mask
        assert (env["LOCAL_RANK"], env["LOCAL_WORLD_SIZE"]) == (str(index), "2")


def assert_variables_are_set(workers, taken_block):
    (ports,) = {worker["env"]["HCCL_HOST_SOCKET_PORT_RANGE"] for worker in workers}
    assert not ports.startswith(f"{61000 + 64 * taken_block}-")
    expected = {
        "HCCL_EXEC_TIMEOUT": "900",  # the driver's
        "HCCL_LOGIC_SUPERPOD_ID": "own",  # the node's
        "HCCL_BUFFSIZE": "50",  # the runtime environment's
        "HCCL_CONNECT_TIMEOUT": "600",
        "HCCL_SOCKET_IFNAME": "=lo",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
    }
    for worker in workers:
        assert {name: worker["env"].get(name) for name in expected} == expected and worker["timeout_s"] == 1020


def final_weights(folder):
    import torch

    (file,) = [*folder.glob("final/state.pt"), *folder.glob("final/state/*_model_states.pt")]
    return torch.load(file, map_location="cpu", weights_only=False)["module"]


def reference():
    """The examples' job in one process on the CPU: each epoch's last loss, and the final weights."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    batches = torch.randn(4, 64, 16)
    losses = {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for epoch in range(4):
        for batch in batches:
            loss = (model(batch)[:, 0] - batch.mean(1)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses[epoch] = loss.item()
    return losses, model.state_dict()
