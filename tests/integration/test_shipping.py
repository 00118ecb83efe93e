"""The cluster files, the job upload and the wheel."""

import copy
import os
import shlex
import shutil
import site
import subprocess
import sys
import zipfile

import pytest
import ray
import yaml
from ray._private.runtime_env.packaging import create_package
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from raynpu.config.loading import load_config
from tests.support.runs import ROOT

CLUSTER = ROOT / "configs/cluster"


def read(name):
    return yaml.safe_load((CLUSTER / name).read_text())


@pytest.fixture
def checkout(tmp_path):
    """The files that a clone would have."""
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: name and os.path.lexists(ROOT / name), listed.split("\0")):
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "checkout" / name, follow_symlinks=False)
    return tmp_path / "checkout"


@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_the_autoscaler_learns_of_each_nodes_npus(name):
    manifest = read(name)
    spec = manifest["spec"].get("rayClusterSpec", manifest["spec"])
    types = _derive_autoscaling_config_from_ray_cr(manifest | {"spec": spec})["available_node_types"]
    limits = spec["workerGroupSpecs"][0]["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert types["ascend"]["resources"]["NPU"] == int(limits["huawei.com/Ascend910"]) == 8
    assert types["headgroup"]["resources"]["CPU"] == 0 and "NPU" not in types["headgroup"]["resources"]
    assert spec["authOptions"] == {"mode": "token"} and spec["rayVersion"] == ray.__version__


def test_the_ray_job_runs_a_valid_config_on_the_same_cluster():
    job = read("rayjob.yaml")["spec"]
    _, script, recipe, *settings = shlex.split(job["entrypoint"])
    assert (ROOT / script).exists() and load_config([ROOT / recipe, *settings]).cluster.workers == (8, 64)
    assert job["rayClusterSpec"] == read("raycluster.yaml")["spec"]


def test_the_launcher_file_passes_rays_schema():
    prepared = prepare_config(copy.deepcopy(read("machines.yaml")))
    validate_config(prepared)
    assert prepared["max_workers"] == len(prepared["provider"]["worker_ips"])


def test_the_slurm_script_hands_its_arguments_to_srun(tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "CANN_SET_ENV": os.devnull}
    words = subprocess.check_output(["bash", CLUSTER / "slurm.sh", "run.name=a b"], env=env, text=True).splitlines()
    config = load_config(words[2:])
    assert (words[:2], config.run.name, config.cluster.launcher) == (["raynpu", "train"], "a b", "local")


def test_a_used_checkout_uploads_only_code_and_configs(checkout, tmp_path):
    used = ".git/objects/a .venv/lib/a.py raynpu_runs/a/result.json runs/a/result.json data/corpus.txt mlflow.db"
    used += " mlruns/0/meta.yaml corpus.bin shards/a.jsonl.zst out/model.safetensors .mypy_cache/a.json"
    for name in used.split():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text("x")
    create_package(str(checkout), tmp_path / "upload.zip", include_gitignore=True)
    sent = set(zipfile.ZipFile(tmp_path / "upload.zip").namelist())
    needed = {
        str(path.relative_to(checkout)) for part in ("raynpu", "jobs") for path in (checkout / part).rglob("*.py")
    }
    assert needed | {"configs/pretrain/quickstart.yaml"} <= sent and not sent & set(used.split())
    beside_the_source = [
        each for each in zipfile.ZipFile(tmp_path / "upload.zip").infolist() if each.filename not in needed
    ]
    assert sum(each.file_size for each in beside_the_source) < 150_000


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.thorough
def test_an_install_trains_from_an_empty_folder(checkout, tmp_path, source):
    """The new environment borrows this one's dependencies, and nothing of raynpu."""

    def run(*command, cwd=tmp_path):
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    pip = [tmp_path / "env/bin/python", "-m", "pip"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, checkout)
        (package,) = tmp_path.glob("raynpu-*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
            run("git", *arguments, cwd=checkout)
        package = f"git+file://{checkout}"
    run(*pip, "install", *offline, "--ignore-installed", package)
    shutil.rmtree(checkout)
    raynpu = tmp_path / "env/bin/raynpu"
    empty = tmp_path / "empty"
    empty.mkdir()
    (empty / "corpus.txt").write_text("to be or not to be " * 99)
    assert len(run(raynpu, "recipes", "mine", cwd=empty).splitlines()) == len(list((ROOT / "configs").glob("*/*")))
    settings = ["data.train=corpus.txt", "train.steps=2", "cluster.launcher=local", "mlflow.enabled=false"]
    assert "2 steps" in run(raynpu, "train", "mine/pretrain/quickstart.yaml", *settings, "run.storage=runs", cwd=empty)
    assert "finished" in run(raynpu, "runs", "runs", cwd=empty) and (packages / "raynpu/py.typed").exists()
