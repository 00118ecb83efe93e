"""Training and the self-test on emulated NPUs, with local ranks."""

import json
import re
import socket

import pytest

from raynpu import InputError, RunFailed
from tests import emulator
from tests.support.lm import chats
from tests.support.lm.tiny import save_model, save_tokenizer
from tests.support.runs import TINY_LM, TOY, Run, largest_difference, overrides, run_raynpu, stored_in
from tests.unit.data.text.test_s3_tokens import module_store, store  # noqa: F401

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
        {"engine": {"name": "deepspeed", "precision": "fp32", "disabled_kernels": ["cross_entropy"]}},
        {"cluster.peak_tflops": 1},
        env=env,
    )
    assert done.returncode == 0, done.stderr
    assert "The fused swiglu is switched off: its backward pass differs" in done.stderr
    assert run.events("worker_started")[0]["fused_ops"] == ["rms_norm", "rotary", "linear", "causal_attention"]
    assert largest_difference(run.curve(), train(*llama).curve()) < 1e-5
    assert 0 < run.result["metrics"]["perf/mfu"] < 1
    (trace,) = (run.folder / "artifacts/profile").rglob("trace_view.json")
    assert "npu::npu_rms_norm" in trace.read_text()
    assert not re.search("Stop profiler while|silently incorrect|FutureWarning", done.stdout + done.stderr)
    received = json.loads((trace.parents[1] / "PROF_emulated/settings.json").read_text())
    # ACL_AICORE_MEMORY_BANDWIDTH, and the bits of ACL_PROF_AICPU, which level 2 adds, and of ACL_PROF_L2CACHE.
    assert received["metrics"] == 2 and received["kinds_of_data"] & 0x18 == 0x18

    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    logged = client.get_run(run.result["mlflow_run_id"])
    readings = ("utilization_percentage", "memory_usage_megabytes", "power_usage_watts", "temperature_celsius")
    assert {f"system/npu_{chip}_{reading}" for chip in (4, 5) for reading in readings} <= logged.data.metrics.keys()
    assert logged.data.tags["raynpu.peak_tflops"] == "1.0" and client.list_artifacts(logged.info.run_id, "profile")


@pytest.mark.thorough
def test_a_profiler_that_does_not_start_leaves_a_warning_and_no_profile(on_npus):
    on_npus.forks.variables["EMULATED_NPU_REFUSED_OP"] = "profiler"
    run = on_npus(TOY, {"profile.steps": [2, 2], "train.steps": 2})
    assert any("CANN's profiler did not start" in event["text"] for event in run.events("warning"))
    assert not (run.folder / "artifacts/profile").exists()


@pytest.mark.thorough
def test_hccl_gets_a_table_that_matches_the_placement(on_npus, tmp_path, shared_data, monkeypatch):
    table = json.loads((shared_data / "configs/rank_table/v1.0_1server_4dev_device_port.json").read_text())
    table["server_list"][0]["server_id"] = socket.gethostname()
    (tmp_path / "table.json").write_text(json.dumps(table))
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", first := table["server_list"][0]["device"][1]["device_id"])
    options = {"cluster.rank_table": str(tmp_path / "table.json"), "data.environment_to": f"{tmp_path}/env"}
    on_npus(TOY, options, "train.steps=1")
    (device,) = json.loads(json.loads((tmp_path / "env0").read_text())["rank table"])["server_list"][0]["device"]
    assert (device["device_id"], device["rank_id"]) == (first, "0")
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "7")
    with pytest.raises(InputError, match=r"cluster\.rank_table.*7"):
        on_npus(TOY, options, name="other")


@pytest.mark.thorough
def test_what_needs_a_compiler_reaches_the_wheel_or_is_refused(on_npus):
    with pytest.raises(RunFailed, match=r"compiled operator \w+ is not emulated"):
        on_npus(TOY, {"npu.jit_compile": True, "recovery.max_failures": 0})
    with pytest.raises(InputError, match="needs Triton-Ascend: it is not installed"):
        on_npus(TOY, {"engine.compile": True}, name="compiled")


def test_the_default_family_trains_as_on_the_cpu_with_its_exact_gelu(on_npus, train):
    on_npus.forks.variables["TORCH_NPU_FALLBACK_CPU_DISABLE"] = "1"
    # Large weights reach the values where the two forms differ. torch_npu would run a fused Adam on the CPU.
    options = [TINY_LM, {"model.config.initializer_range": 0.3, "optimizer.name": "adam", "engine.precision": "fp32"}]
    run = on_npus(*options, workers=2)
    assert run.events("worker_started")[0]["fused_ops"] == ["rotary", "cross_entropy", "linear", "causal_attention"]
    assert largest_difference(run.curve(), train(*options).curve()) < 1e-5


@pytest.mark.thorough
def test_only_the_operators_that_the_model_uses_are_checked(on_npus):
    on_npus.forks.variables["EMULATED_NPU_WRONG_OP"] = "npu_swiglu,npu_grouped_matmul,npu_rotary_mul"
    warnings = [event["text"] for event in on_npus(TINY_LM, "train.steps=1").events("warning")]
    assert [text.split()[2] for text in warnings if "is switched off" in text] == ["rotary"]


@pytest.mark.thorough
def test_a_changed_model_a_callback_and_ones_own_optimizer_give_the_cpus_losses(on_npus, train):
    freezes = {"code": "run.model.lm_head.requires_grad_(False)", "step": 2}
    options = [
        TINY_LM,
        {
            "task": "tests.support.own:ChangedLlama",
            "model.family": "llama",
            "optimizer.name": "tests.support.own:Anchored",
        },
    ]
    options.append(
        {"callbacks": [{"name": "tests.support.own:Script", "arguments": freezes}], "engine.precision": "fp32"}
    )
    run = on_npus(*options, "checkpoint.every=1", workers=2)
    fused = run.events("worker_started")[0]["fused_ops"]
    assert fused == ["rms_norm", "rotary", "swiglu", "cross_entropy", "linear", "causal_attention"]
    assert largest_difference(run.curve(), train(*options).curve()) < 1e-5


@pytest.mark.thorough
def test_lora_on_chats_gives_the_cpus_losses(on_npus, train, tmp_path):
    save_model(tmp_path / "base", "llama", vocab_size=320)
    save_tokenizer(tmp_path / "base")
    records = [{"messages": chats.turns(("user", f"{n}+{n}?"), ("assistant", str(2 * n)))} for n in range(60)]
    data = {"format": "chat", "chat_template": chats.PLAIN, "train": chats.write_lines(tmp_path / "a.jsonl", records)}
    options = {"data": data | {"seq_len": 48}, "model.lora": {"rank": 4}, "engine.precision": "fp32"}
    options |= {"train": {"init_from": str(tmp_path / "base"), "steps": 4, "batch_size": 4}, "optimizer.lr": 0.01}
    run = on_npus(options, workers=2)
    on_cpu = train(options)
    assert "varlen_attention" in run.events("worker_started")[0]["fused_ops"]
    assert largest_difference(run.curve(), on_cpu.curve()) < 1e-5
    assert largest_difference(run.curve("val/loss"), on_cpu.curve("val/loss")) < 1e-5


@pytest.mark.thorough
def test_phases_on_token_files_from_s3_give_the_cpus_losses(on_npus, train, store):  # noqa: F811
    phases = {"train.phases": [{"from_step": 3, "seq_len": 24, "batch_size": 6}], "model.family": "llama"}
    options = [TINY_LM, store.data(store.address), phases, {"engine.precision": "fp32"}]
    assert largest_difference(on_npus(*options, workers=2).curve(), train(*options).curve()) < 1e-5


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
