"""The command line and the local launchers, in processes of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial
from resource import RLIMIT_NOFILE, getrlimit, setrlimit

import pytest

from tests.support.runs import (
    ROOT,
    TINY_LM,
    TOY,
    Run,
    background,
    descendants,
    heed_signals,
    is_alive,
    largest_difference,
    overrides,
    raynpu_command,
    run_raynpu,
    stored_in,
    wait_until,
)

pytestmark = pytest.mark.slow


def local(tmp_path, *layers):
    return stored_in(tmp_path, {"cluster.launcher": "local"}, *layers)


def test_help_and_a_wrong_key_import_neither_torch_nor_ray():
    for arguments, status in ((["--help"], 0), (["train", "train.stpes=3"], 2)):
        done = run_raynpu(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == status and "typer" in imported and not imported & {"torch", "ray", "mlflow"}
    assert "Error: Unknown key train.stpes. Did you mean train.steps?" in done.stderr


@pytest.mark.thorough
def test_plan_describes_the_shakespeare_recipe(shared_data, tmp_path):
    text = f"data.train={shared_data / 'text/tinyshakespeare/input.txt'}"
    done = run_raynpu("plan", ROOT / "configs/pretrain/shakespeare.yaml", text, "cluster.workers=5", "--json")
    plan = json.loads(done.stdout)
    assert plan["parameters"] <= 810_000 and plan["tokens"] == 1_536_000
    assert plan["batch"] == {"size": 12, "workers": 5, "tensor_parallel": 1, "micro_batches": 1, "micro_batch_size": 3}


def test_one_process_trains_and_prints_only_its_result(tmp_path):
    done = run_raynpu("train", *local(tmp_path, TINY_LM, {"engine.name": "deepspeed", "log.every": 3}), "--json")
    result = json.loads(done.stdout)
    run = Run(tmp_path / "run")
    assert result["metrics"] == run.result["metrics"] and result["checkpoint"] == str(run.checkpoint(4))
    assert list(run.curve()) == [1, 3, 4] and "step 3/4  loss" in done.stderr and "\x1b" not in done.stderr
    names = {"train/lr", "train/grad_norm", "val/perplexity", "perf/tokens_per_s", "perf/data_wait_s", "perf/goodput"}
    assert names <= result["metrics"].keys() and "perf/mfu" not in result["metrics"]


def test_a_named_device_never_falls_back(tmp_path):
    done = run_raynpu("train", *local(tmp_path, TINY_LM, {"cluster.device": "npu"}))
    assert done.returncode == 2 and "needs torch_npu" in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())


def test_storage_inside_a_jobs_upload_is_refused(tmp_path):
    upload = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    upload.mkdir(parents=True)
    done = run_raynpu("train", *overrides(TOY), "run.storage=runs", cwd=upload)
    assert done.returncode == 2 and "upload folder" in done.stderr and not list(upload.iterdir())


@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("slurm", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_ranks_started_by_a_launcher_join(train, tmp_path, launcher):
    look = f"""
import json, resource
driver = json.load(open("{tmp_path}/run/lease.json"))["pid"]
run.log({{"is_driver": driver == os.getpid(), "files": resource.prlimit(driver, resource.RLIMIT_NOFILE)[0]}})
"""
    looking = {"callbacks": [{"name": "tests.support.own:Script", "arguments": {"code": look, "step": 1}}]}
    arguments = ["train", *local(tmp_path, TOY, looking), "--json"]
    most_files = getrlimit(RLIMIT_NOFILE)[1]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    if launcher == "torchrun":
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
        launches = [([*command, "-m", "raynpu", *arguments], {})]
    else:
        step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost", "MASTER_PORT": port}
        launches = [(raynpu_command(*arguments), step | {"SLURM_PROCID": r, "SLURM_LOCALID": r}) for r in "01"]
    options = {"stdout": subprocess.PIPE, "preexec_fn": partial(setrlimit, RLIMIT_NOFILE, (256, most_files))}
    processes = [subprocess.Popen(command, env=os.environ | env, **options) for command, env in launches]
    printed = b"".join(process.communicate(timeout=300)[0] for process in processes)
    assert [process.returncode for process in processes] == [0] * len(processes)
    run = Run(tmp_path / "run")
    assert json.loads(printed)["step"] == 10 and len(run.events("worker_started")) == 2
    assert (run.curve("is_driver"), run.curve("files")) == ({1: 0}, {1: most_files})
    assert largest_difference(run.tensors(), train(TOY, workers=2).tensors()) == 0


@pytest.mark.thorough
def test_under_torchrun_a_hang_is_named_and_fails_the_job(tmp_path):
    stuck = {"data.faults": [{"kind": "hang", "at": 3, "rank": 1}], "recovery.hang_timeout_s": 3}
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*command, "-m", "raynpu", "train", *local(tmp_path, TOY, stuck)], capture_output=True, text=True
    )
    assert done.returncode == 1 and "Worker rank 1 " in done.stderr and "sleep_for_good" in done.stderr
    assert Run(tmp_path / "run").result["status"] == "failed"


@pytest.mark.thorough
def test_signals_save_a_live_job_is_not_joined_and_a_killed_one_resumes(train, tmp_path):
    options = [TOY, {"train.steps": 300, "checkpoint.every": 25, "model.dropout": 0.1, "cluster.workers": 2}]
    command = raynpu_command("train", *local(tmp_path, *options, {"data.step_s": 0.3}))
    run = Run(tmp_path / "run")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
        reached = run.last_step
        with background(command, tmp_path / "log", start_new_session=True, preexec_fn=heed_signals) as job:
            wait_until(lambda reached=reached: run.last_step > reached + 2, "some steps", job)
            if number == signal.SIGINT:
                second = run_raynpu(*command[3:])
                assert second.returncode == 2 and f"already running, as process {job.pid}" in second.stderr
            family = descendants(job.pid)
            os.killpg(job.pid, number)
            status = job.wait(120)
            wait_until(lambda family=family: not any(map(is_alive, family)), "the workers to end", timeout_s=30)
        if number != signal.SIGKILL:
            assert (status, run.result["status"]) == (130, "interrupted") and run.checkpoints()[-1] == run.last_step
    finished = train(*options, {"run.storage": str(tmp_path), "data.step_s": 0}, workers=2)
    assert finished.returned.step == 300
    assert largest_difference(run.tensors(), train(*options, name="whole", workers=2).tensors()) == 0


@pytest.mark.thorough
def test_after_an_interrupt_the_same_process_trains_again(tmp_path):
    """This is what a notebook's kernel goes through."""
    script = """
import json, os, signal, sys, threading, time, raynpu
config, metrics = json.loads(sys.argv[1]), sys.argv[2]
def interrupt():
    while not os.path.exists(metrics) or not os.path.getsize(metrics):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt).start()
try:
    raynpu.train(*config, "data.step_s=1", "train.steps=100")
except raynpu.Interrupted as stop:
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler and "RANK" not in os.environ
    print(raynpu.train(*config, "data.step_s=0", "train.steps=100").step)
"""
    arguments = json.dumps(local(tmp_path, TOY, {"engine.name": "deepspeed"}))
    done = subprocess.run(
        [sys.executable, "-c", script, arguments, tmp_path / "run/metrics.jsonl"], capture_output=True, text=True
    )
    assert done.stdout.split()[-1:] == ["100"], done.stderr
    assert len(Run(tmp_path / "run").events("resumed")) == 1


@pytest.mark.thorough
def test_inspect_reads_every_kind_of_file(shared_data, train):
    run = train(TOY)
    files = {
        shared_data / "configs/npu-smi/910C_16chip_24.1.rc3.3.txt": ("devices", 16),
        shared_data / "configs/rank_table/v1.2_superpod_1server_2dev_masked.json": ("devices", 2),
        shared_data / "configs/hccn/hccn_8npu.conf": ("devices", 8),
        shared_data / "megatron/meg-gpt2-openwebtext_text_document.idx": ("tokens", 1_361_845),
        run.folder: ("step", 10),
    }
    for path, (key, expected) in files.items():
        found = json.loads(run_raynpu("inspect", path, "--json").stdout)[key]
        assert (len(found) if key == "devices" else found) == expected
        assert run_raynpu("inspect", path).returncode == 0
    assert run_raynpu("inspect", shared_data / "README.md").returncode == 2


@pytest.mark.thorough
def test_an_interrupt_saves_though_it_ends_the_reader_of_the_log_too(tmp_path):
    command = raynpu_command("train", *local(tmp_path, TOY, {"train.steps": 10**6, "data.step_s": 0.01}))
    run = Run(tmp_path / "run")
    with subprocess.Popen(command, stderr=subprocess.PIPE) as job:
        try:
            assert any(line.startswith(b"step 3/") for line in job.stderr)
            job.stderr.close()
            job.send_signal(signal.SIGINT)
            assert job.wait(120) == 130 and run.checkpoints() == [run.last_step]
        finally:
            job.kill()
