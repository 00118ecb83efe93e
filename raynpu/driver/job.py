"""One training job from end to end."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from raynpu.checkpoint.manifest import DamagedCheckpoint
from raynpu.checkpoint.shards import verify_shards
from raynpu.checkpoint.store import CheckpointStore
from raynpu.cluster.fleet import Fleet
from raynpu.config.paths import in_job_upload
from raynpu.config.schema import Config
from raynpu.driver.export import write_model
from raynpu.driver.plan import Plan, make_plan
from raynpu.driver.recorder import Recorder
from raynpu.driver.result import Result
from raynpu.driver.signals import stop_requests
from raynpu.driver.source import Source
from raynpu.driver.supervisor import Supervisor
from raynpu.errors import InputError, Interrupted
from raynpu.redaction import redact
from raynpu.storage import Location
from raynpu.tracking.console import Console
from raynpu.tracking.courier import tracking_uri
from raynpu.tracking.lease import Lease
from raynpu.tracking.run_folder import RunFolder

# The closing export passes through the driver's disk and is uploaded to MLflow.
MOST_PARAMETERS_TO_EXPORT = 2_000_000_000
# The closing sample needs the whole model in the driver.
MOST_PARAMETERS_TO_SAMPLE = 200_000_000


def run_job(config: Config[Any, Any], fleet: Fleet, started: float, keep_fleet: bool = False) -> Result:
    """`config` has a name, and `started` is the command's `time.monotonic()`.

    The fleet's devices are given up as soon as training ends, unless `keep_fleet` says that it has more to do.
    """
    console, plan, run = Console(), make_plan(config), open_run(config)
    store = CheckpointStore(run.location)
    store.scan()
    if store.latest is not None:
        plan.check_resume(store.manifest(store.latest))
        if store.latest > plan.steps and run.read("result.json").get("status") != "finished":
            raise InputError(f"The run has a checkpoint at step {store.latest}, beyond its {plan.steps} steps.")
    try:
        initial_weights = plan.initial_weights()
    except InputError:
        # A run with a checkpoint needs them only if every checkpoint turns out to be damaged.
        if store.latest is None:
            raise
        initial_weights = None
    recorder = None
    with (
        run.removed_unless_used(lambda: bool(recorder and recorder.is_open)),
        Lease(run.location, console.say) as lease,
    ):
        run.open()
        recorder = Recorder(plan, run, console, started)
        return _conduct(plan, fleet, recorder, lease, initial_weights, keep_fleet)


def open_run(config: Config[Any, Any]) -> RunFolder:
    storage = Location.parse(config.run.storage)
    run = RunFolder(storage / str(config.run.name))
    database = tracking_uri(config.mlflow, run).removeprefix("sqlite:///") if config.mlflow.enabled else ""
    for key, path in (("run.storage", storage.path if storage.is_local else ""), ("mlflow.uri", database)):
        if path.startswith("/") and in_job_upload(path):
            raise InputError(
                f"{key} is {path}, inside the job's upload folder, which Ray deletes after the job.\n"
                "Use an absolute path that every node shares, or a URI."
            )
    return run


def _conduct(
    plan: Plan, fleet: Fleet, recorder: Recorder, lease: Lease, initial_weights: Source | None, keep_fleet: bool
) -> Result:
    def on_damage(step: int, reason: str) -> None:
        recorder.warn("checkpoint_skipped", f"Skipping a checkpoint: {reason}.", step=step)

    store = CheckpointStore(recorder.run.location, on_damage)
    status, error, sample = "failed", None, None
    try:
        if _is_finished(plan, store, recorder):
            recorder.console.say(f"{recorder.run.name} has finished already, at step {store.latest}.")
            recorder.start_delivery()
        else:
            recorder.console.say(f"Run {recorder.run.name}, in {recorder.run.location}")
            if fleet.seats is None:
                fleet.request()
            # A rank in this process would only compete with it.
            if fleet.restarts:
                recorder.prepare_delivery()
            with stop_requests() as interrupted:
                Supervisor(plan, fleet, store, recorder, lease, initial_weights).run(interrupted)
            recorder.console.close()
            if not keep_fleet:
                fleet.close(0)
            sample = _export(plan, store, recorder)
        status = "finished"
    except BaseException as problem:
        status = "interrupted" if isinstance(problem, Interrupted | KeyboardInterrupt | SystemExit) else "failed"
        error = str(problem) if status == "failed" else None
        if not isinstance(problem, InputError) and not recorder.run.read("result.json"):
            recorder.open()
        raise
    finally:
        recorder.console.close()
        if not lease.lost:
            recorder.close(status, error)
    result = recorder.result
    return Result(
        metrics=result["metrics"],
        checkpoint=str(store.folder(store.latest or 0)),
        mlflow_run_id=result["mlflow_run_id"],
        step=result["step"],
        folder=str(recorder.run.location),
        seconds=result.get("seconds", {}),
        sample=sample,
        mlflow_uri=recorder.mlflow_uri and redact(recorder.mlflow_uri),
    )


def _is_finished(plan: Plan, store: CheckpointStore, recorder: Recorder) -> bool:
    store.scan()
    step = store.latest
    if recorder.result["status"] != "finished" or step is None or step < plan.steps:
        return False
    try:
        verify_shards(store.folder(step), store.manifest(step).files)
    except DamagedCheckpoint as damage:
        store.mark_damaged(step, str(damage))
        return False
    return True


def _export(plan: Plan, store: CheckpointStore, recorder: Recorder) -> str | None:
    """Writes the final weights to `<run>/model`, for MLflow to pick up. Returns the model's sample."""
    step = store.latest
    assert step is not None
    if plan.parameters > MOST_PARAMETERS_TO_EXPORT:
        recorder.console.say(f"A model above {MOST_PARAMETERS_TO_EXPORT:,} parameters is left to `raynpu export`.")
        return None
    try:
        with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
            weights = write_model(plan.task, Source({}, store.folder(step), step=step), Path(folder))
            Location.parse(folder).copy_to(recorder.run.location / "model")
        recorder.run.event("model_exported", step=step, loader_module=plan.task._loader_module)
        is_small = plan.parameters <= MOST_PARAMETERS_TO_SAMPLE and not plan.config.engine.shards_weights
        return plan.task._sample(weights) if is_small else None
    except (OSError, MemoryError, RuntimeError, DamagedCheckpoint) as error:
        recorder.warn("warning", f"The final model could not be exported: {error}")
        return None
