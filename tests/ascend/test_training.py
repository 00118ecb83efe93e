"""Training and the self-test on emulated NPUs, with local ranks."""

import json
import socket

import pytest

from tests import emulator
from tests.runs import TINY_LM, TOY, Run, largest_difference, overrides, run_raynpu, stored_in

pytestmark = pytest.mark.slow
LOCAL = {"cluster": {"launcher": "local", "device": "npu"}}


def train_on_npus(tmp_path, *layers, env=None, chip="Ascend910B3"):
    options = stored_in(tmp_path, LOCAL, *layers)
    return run_raynpu("train", *options, env=emulator.environment(chip=chip) | (env or {})), Run(tmp_path / "run")


def selftest(workers, *arguments, env=None):
    options = overrides(LOCAL, {"cluster.workers": workers})
    done = run_raynpu("selftest", *options, *arguments, "--json", env=emulator.environment() | (env or {}))
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.thorough
def test_fused_operators_the_profiler_telemetry_and_a_rank_table(train, tmp_path, shared_data):
    (tmp_path / "npu-smi").write_text(f"#!/bin/sh\ncat {shared_data}/configs/npu-smi/910B4_8npu_24.1.rc3.txt\n")
    (tmp_path / "npu-smi").chmod(0o755)
    table = json.loads((shared_data / "configs/rank_table/v1.0_1server_8dev.json").read_text())
    table["server_list"][0]["server_id"] = socket.gethostname()
    (tmp_path / "table.json").write_text(json.dumps(table))
    llama = [TINY_LM, {"model.family": "llama", "model.config": {"hidden_size": 32, "num_key_value_heads": 1}}]
    llama.append({"optimizer.name": "muon"})
    profile = {"steps": [2, 3], "level": 2, "aic_metrics": "Memory", "l2_cache": True, "shapes": True}
    options = {
        "profile": profile,
        "cluster": {"workers": 2, "rank_table": str(tmp_path / "table.json")},
        "mlflow.enabled": True,
    }
    env = {
        "PATH": f"{tmp_path}:/usr/bin:/bin",
        "ASCEND_RT_VISIBLE_DEVICES": "4,5",
        "EMULATED_NPU_WRONG_OP": "npu_swiglu:backward",
    }
    done, run = train_on_npus(
        tmp_path,
        *llama,
        options,
        {"engine": {"precision": "fp32", "disabled_kernels": ["cross_entropy"]}, "cluster.peak_tflops": 1},
        env=env,
    )
    assert done.returncode == 0, done.stderr
    assert "The fused swiglu is switched off: its backward pass differs" in done.stderr
    assert run.events("worker_started")[0]["fused_ops"] == ["rms_norm", "rotary", "causal_attention"]
    assert largest_difference(run.curve(), train(*llama).curve()) < 1e-5
    assert 0 < run.result["metrics"]["perf/mfu"] < 1
    (trace,) = (run.folder / "artifacts/profile").rglob("trace_view.json")
    assert {"npu::npu_rms_norm", "npu::npu_rotary_mul"} <= {
        event.get("name") for event in json.loads(trace.read_text())
    }
    received = trace.with_name("emulator_options.json").read_text()
    assert "Level2" in received and "MEMORY" in received.upper()

    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    logged = client.get_run(run.result["mlflow_run_id"])
    readings = ("utilization_percentage", "memory_usage_megabytes", "power_usage_watts", "temperature_celsius")
    assert {f"system/npu_{chip}_{reading}" for chip in (4, 5) for reading in readings} <= logged.data.metrics.keys()
    assert logged.data.tags["raynpu.peak_tflops"] == "1.0" and client.list_artifacts(logged.info.run_id, "profile")


@pytest.mark.thorough
def test_hccl_gets_a_table_that_matches_the_placement(tmp_path, shared_data):
    table = json.loads((shared_data / "configs/rank_table/v1.0_1server_4dev_device_port.json").read_text())
    table["server_list"][0]["server_id"] = socket.gethostname()
    (tmp_path / "table.json").write_text(json.dumps(table))
    first = table["server_list"][0]["device"][1]["device_id"]
    options = {
        "cluster": {"workers": 1, "rank_table": str(tmp_path / "table.json")},
        "data.environment_to": f"{tmp_path}/env",
    }
    done, _ = train_on_npus(tmp_path, TOY, options, env={"ASCEND_RT_VISIBLE_DEVICES": first, "JIT_COMPILE": "1"})
    seen = json.loads((tmp_path / "env0").read_text())
    (device,) = json.loads(seen["rank table"])["server_list"][0]["device"]
    assert (done.returncode, device["device_id"], device["rank_id"], seen["jit compile"]) == (0, first, "0", True)
    done, _ = train_on_npus(tmp_path / "other", TOY, options, env={"ASCEND_RT_VISIBLE_DEVICES": "15"})
    assert done.returncode == 2 and "cluster.rank_table" in done.stderr and "15" in done.stderr


@pytest.mark.thorough
def test_a_compiled_graph_gives_the_eager_results(train, tmp_path):
    """With attention, which TorchAir lacks, and with Adam, whose fused form torch_npu runs on the CPU."""
    options, compiled = [TINY_LM, {"optimizer.name": "adam"}], {"engine": {"compile": True, "precision": "fp32"}}
    env = {"TORCH_NPU_FALLBACK_CPU_DISABLE": "1"}
    done, run = train_on_npus(tmp_path, *options, compiled, "cluster.workers=1", env=env)
    assert done.returncode == 0, done.stderr
    assert largest_difference(run.curve(), train(*options).curve()) < 1e-5


@pytest.mark.thorough
def test_a_changed_model_a_callback_and_ones_own_optimizer_give_the_cpus_losses(train, tmp_path):
    freezes = {"code": "run.model.lm_head.requires_grad_(False)", "step": 2}
    options = [
        TINY_LM,
        {"task": "tests.own:ChangedLlama", "model.family": "llama", "optimizer.name": "tests.own:Anchored"},
    ]
    options.append({"callbacks": [{"name": "tests.own:Script", "arguments": freezes}], "engine.precision": "fp32"})
    done, run = train_on_npus(tmp_path, *options, "cluster.workers=2", "checkpoint.every=1")
    assert done.returncode == 0, done.stderr
    fused = run.events("worker_started")[0]["fused_ops"]
    assert fused == ["rms_norm", "rotary", "swiglu", "cross_entropy", "causal_attention"]
    assert largest_difference(run.curve(), train(*options).curve()) < 1e-5


@pytest.mark.thorough
def test_fp16_under_zero_follows_the_same_loss_scale_as_ddp(train, tmp_path):
    scale = {"engine": {"precision": "fp16", "initial_loss_scale": 2.0**20, "loss_scale_window": 3}}
    done, run = train_on_npus(tmp_path, TOY, scale, {"engine.name": "deepspeed", "cluster.workers": 2})
    on_cpu = train(TOY, scale, workers=2)
    assert done.returncode == 0 and run.curve("train/skipped"), done.stderr
    assert run.curve("train/loss_scale") == on_cpu.curve("train/loss_scale")
    assert largest_difference(run.curve(), on_cpu.curve()) < 5e-3


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("override", "mask", "said"),
    [
        ("bf16", "0", "engine.precision=bf16: Ascend910A has no bf16"),
        ("fp16", "0", "saturates instead of overflowing"),
        ("fp32", "1,0", "finds none with ASCEND_RT_VISIBLE_DEVICES=1,0"),
    ],
)
def test_what_the_chip_cannot_do_is_refused_with_nothing_written(tmp_path, override, mask, said):
    done, _ = train_on_npus(
        tmp_path, TOY, {"engine.precision": override}, env={"ASCEND_RT_VISIBLE_DEVICES": mask}, chip="Ascend910A"
    )
    assert done.returncode == 2 and said in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.thorough
def test_the_self_test_names_a_rank_that_never_joins():
    status, report = selftest(3, "recovery.device_timeout_s=5", env={"EMULATED_NPU_DEAD_DEVICE": "2"})
    (problem,) = report["problems"]
    assert (status, problem["kind"], problem["rank"]) == (1, "stuck", 2) and "set_device" in problem["text"]
