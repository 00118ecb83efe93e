"""The CUDA paths, on one GPU. These skip where there is none."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.images import SMALL
from tests.support.runs import ENGINES, QUIET, TINY_LM, TOY, Run, largest_difference, overrides, run_raynpu

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no GPU")]
GPU = {"CUDA_VISIBLE_DEVICES": "0"}
LLAMA = [TINY_LM, {"model.family": "llama", "train": {"steps": 8, "micro_batch_size": 2}}]


def on_gpu(tmp_path, *layers, name="gpu"):
    place = {"run": {"name": name, "storage": str(tmp_path)}, "cluster": {"launcher": "local", "device": "cuda"}}
    return overrides(QUIET, place, *layers)


def train_on_gpu(tmp_path, *layers, name="gpu"):
    done = run_raynpu("train", *on_gpu(tmp_path, *layers, name=name), env=GPU)
    assert done.returncode == 0, done.stderr
    return Run(tmp_path / name)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02), ("fp16", 0.003)])
@pytest.mark.parametrize("engine", ENGINES)
def test_losses_follow_the_cpus(train, tmp_path, engine, precision, tolerance):
    run = train_on_gpu(
        tmp_path, *LLAMA, ENGINES[engine], {"engine": {"precision": precision, "initial_loss_scale": 1024}}
    )
    assert largest_difference(run.curve(), train(*LLAMA).curve()) < tolerance
    assert run.events("worker_started")[0]["backend"] == "nccl"


def test_a_compiled_model_follows_the_eager_one(train, tmp_path):
    run = train_on_gpu(tmp_path, *LLAMA, {"engine": {"precision": "fp32", "compile": True}})
    assert largest_difference(run.curve(), train(*LLAMA).curve()) < 1e-4


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_resume_is_bitwise_with_deterministic_kernels(tmp_path, engine):
    options = [
        TINY_LM,
        ENGINES[engine],
        {"model.config.hidden_dropout": 0.1, "schedule.name": "constant", "engine.deterministic": True},
    ]
    train_on_gpu(tmp_path, *options, {"train.steps": 3})
    resumed, whole = (train_on_gpu(tmp_path, *options, {"train.steps": 8}, name=name) for name in ("gpu", "whole"))
    assert largest_difference(resumed.tensors(), whole.tensors()) == 0


@pytest.mark.parametrize("task", [LLAMA, [SMALL, {"model.loss": {"ohem": 1, "lovasz": 1}}]], ids=["lm", "segmentation"])
def test_a_step_waits_for_the_device_once(tmp_path, task):
    script = """
import json, sys, warnings, torch, raynpu
counts = []
for steps in (3, 13):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        raynpu.train(*sys.argv[1:], f"train.steps={steps}", f"run.name=steps{steps}")
    counts.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))
print(json.dumps(counts))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, *on_gpu(tmp_path, *task)], env=os.environ | GPU)
    few, many = json.loads(printed.splitlines()[-1])
    assert many - few == 10


def test_running_out_of_memory_names_the_setting(tmp_path):
    huge = {"model.config.hidden_size": 4096, "data.seq_len": 2048, "train.batch_size": 4096}
    done = run_raynpu("train", *on_gpu(tmp_path, TINY_LM, huge), env=GPU)
    assert done.returncode == 1 and "Lower train.micro_batch_size" in done.stderr


def test_the_profiler_records_kernels_and_the_self_test_passes(tmp_path):
    run = train_on_gpu(tmp_path, TOY, {"profile.steps": [2, 3]})
    (trace,) = run.folder.glob("artifacts/profile/*/*.json")
    assert any(event.get("cat") == "kernel" for event in json.loads(trace.read_text())["traceEvents"])
    done = run_raynpu("selftest", "cluster.launcher=local", "cluster.device=cuda", "--acceptance", env=GPU)
    assert done.returncode == 0, done.stdout + done.stderr
