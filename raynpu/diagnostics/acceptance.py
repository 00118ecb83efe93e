"""The acceptance test, which trains a small model on the cluster and compares its losses with a run on one CPU."""

import secrets
import time

from raynpu.config.layers import Layer
from raynpu.config.loading import load_config
from raynpu.config.schema import Config
from raynpu.diagnostics.results import TrainingStage
from raynpu.driver.job import open_run, run_job
from raynpu.errors import InputError, RunFailed
from raynpu.launch.launcher import Launcher
from raynpu.launch.local import LocalLauncher, local_pool
from raynpu.storage import Location
from raynpu.tasks import section_types

_STEPS = 3
# Each stage is an engine and the tolerance of its loss. It resumes from the previous stage's checkpoint, so that
# saving and resuming are tested too.
_STAGES = [
    ({"name": "ddp", "precision": "fp32"}, 1e-3),
    *(({"name": "deepspeed", "zero_stage": stage, "precision": "fp32"}, 1e-3) for stage in (1, 2, 3)),
    ({"name": "fsdp", "precision": "fp32"}, 1e-3),
    ({"name": "deepspeed", "zero_stage": 2, "precision": "auto"}, 3e-2),
]
_RUN = {
    "task": "lm",
    "model": {"family": "llama", "config": {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}},
    "data": {"train": "builtin://python-docs", "seq_len": 16},
    "schedule.name": "constant",
    "eval.enabled": False,
    "log.every": 1,
    "mlflow.enabled": False,
    "recovery.max_failures": 0,
}


def compare_training_with_cpu(layers: list[Layer], launcher: Launcher, workers: int) -> list[TrainingStage]:
    """Trains a few steps under each engine, returns each stage's comparison with the CPU, and deletes both runs."""
    name = f"acceptance-{secrets.token_hex(4)}"

    def config_for(suffix: str, steps: int, *changes: Layer) -> Config:
        base = load_config(layers).plain()
        kept = {section: base[section] for section in ("run", "cluster", "npu")}
        length = {"run.name": name + suffix, "train": {"steps": steps, "batch_size": 2 * workers}}
        return load_config([kept, _RUN, length, *changes], section_types)

    on_cpu = config_for(
        "-cpu", _STEPS * len(_STAGES), {"cluster": {"launcher": "local", "device": "cpu", "workers": 1}}
    )
    stages = []
    try:
        with LocalLauncher(on_cpu, "cpu", local_pool("cpu", 1)) as cpu:
            reference = _losses(on_cpu, cpu)
        for index, (engine, tolerance) in enumerate(_STAGES):
            config = config_for("", _STEPS * (index + 1), {"engine": engine})
            stages.append(_stage(config, launcher, reference, tolerance))
    finally:
        for suffix in ("", "-cpu"):
            run = open_run(config_for(suffix, 1))
            run.location.delete()
            Location.parse(run.live).delete()
    return stages


def _stage(config: Config, launcher: Launcher, reference: dict[int, float], tolerance: float) -> TrainingStage:
    """Continues the run under one engine, and compares the new steps' losses with the `reference`."""
    label = f"{config.engine.label} {config.engine.precision}"
    stage: TrainingStage = {"engine": label, "tolerance": tolerance, "loss_difference": None, "fault": None}
    try:
        losses = _losses(config, launcher)
    except (InputError, RunFailed) as error:
        return stage | {"fault": f"Training under {label} failed: {error}"}
    steps = range(max(losses, default=0) - _STEPS + 1, (config.train.steps or 0) + 1)
    events = [event for event, _ in open_run(config).events.read()]
    stage["resumed_from"] = next((event["step"] for event in reversed(events) if event["event"] == "resumed"), None)
    if not all(step in losses for step in steps):
        return stage | {"fault": f"Training under {label} gave a loss that is not finite."}
    stage["loss_difference"] = difference = max(abs(losses[step] - reference[step]) for step in steps)
    if difference > tolerance:
        stage["fault"] = f"Under {label} the loss differs from the CPU's by {difference:.2g}, beyond {tolerance:g}."
    return stage


def _losses(config: Config, launcher: Launcher) -> dict[int, float]:
    """Trains the run to the config's last step, and returns the loss of every step so far."""
    run_job(config, launcher, time.monotonic())
    return {row["step"]: row["train/loss"] for row, _ in open_run(config).metrics.read() if "train/loss" in row}
