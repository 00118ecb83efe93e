"""Sets a rank up for training: its task, model and engine, at the state where the run left off."""

from __future__ import annotations

import threading
from typing import Any

from raynpu.checkpoint.manifest import DamagedCheckpoint, Manifest, Progress, read_manifest
from raynpu.checkpoint.shards import fill, verify_shards
from raynpu.checkpoint.store import checkpoint_folder
from raynpu.config.layers import Draft
from raynpu.config.validation import validate
from raynpu.data.layout import BatchLayout
from raynpu.data.order import derive_seed
from raynpu.distributed.world import World
from raynpu.engines.base import Engine, EngineOptions, create_engine
from raynpu.errors import InputError
from raynpu.storage import Location
from raynpu.tasks import section_types, task_class
from raynpu.tasks.base import Task
from raynpu.tracking.lease import holds_lease
from raynpu.training.job import TrainArguments
from raynpu.training.loop import Trainer
from raynpu.training.worker import Worker

_TELEMETRY_EVERY_S = 10


def train(worker: Worker) -> dict[str, Any]:
    arguments = TrainArguments(**worker.job.arguments)
    task = open_task(worker)
    run = Location.parse(task.config.run.storage) / str(task.config.run.name)
    if not holds_lease(run, arguments.lease):
        raise InputError(
            f"run.storage={run.parent} is not shared: node {worker.seat.node} does not see the run there.\n"
            "Use a path that every node mounts, or a URI such as s3://bucket/runs."
        )
    task.dataset(task.config.eval.split)
    if task.fingerprint() != arguments.fingerprint:
        raise InputError(f"The training data on node {worker.seat.node} differs from the driver's.")
    engine = start_engine(worker, task, arguments.deepspeed_tuning)
    worker.link.mark("restore", slow=True)
    resumed = _resume(worker, engine, run, arguments.checkpoints)
    if resumed is None and arguments.init_from:
        load_weights(engine, arguments.init_from)
    if worker.seat.device == "npu" and worker.seat.local_rank == 0:
        _report_telemetry(worker)
    return Trainer(worker, task, engine, run, arguments, resumed.progress if resumed else Progress()).run(
        evaluated=resumed.metrics if resumed else None
    )


def open_task(worker: Worker) -> Task:
    config = validate(Draft(worker.job.config), *section_types(worker.config.task))
    return task_class(config.task)(config)


def start_engine(worker: Worker, task: Task, deepspeed_tuning: dict[str, Any]) -> Engine:
    config, accelerator = task.config, worker.accelerator
    precision = accelerator.precision(config.engine)
    world = worker.world
    worker.link.mark("building the model", slow=True)
    accelerator.seed(derive_seed("weights", config.run.seed))
    model = task.build_model()
    kernels = accelerator.kernels(precision, worker.link.warn)
    worker.cleanup.enter_context(task._tuned(model, kernels))
    if config.engine.activation_checkpointing:
        task._checkpoint_activations(model)
    if config.engine.compile:
        task._compile(model, accelerator.compile_backend)
    layout = BatchLayout(config.train.batch_size, world.dp_size, config.train.micro_batch_size)
    engine = create_engine(model.train(), EngineOptions(config, world, precision, layout, deepspeed_tuning))
    peak_tflops = config.cluster.peak_tflops or accelerator.known_peak_tflops(precision)
    worker.announce(precision=precision, fused_ops=kernels.names(), peak_tflops=peak_tflops)
    return engine


def load_weights(engine: Engine, address: str) -> None:
    folder = Location.parse(address)
    manifest = read_manifest(folder)
    if damage := _damage(folder, manifest, engine.world):
        raise InputError(f"{damage}.")
    fill([piece for piece in engine.pieces() if piece.name.startswith("model/")], folder, manifest)
    engine.refresh()


def _resume(worker: Worker, engine: Engine, run: Location, steps: list[int]) -> Manifest | None:
    for step in steps:
        folder = checkpoint_folder(run, step)
        manifest = read_manifest(folder)
        if damage := _damage(folder, manifest, engine.world):
            worker.link.send("damaged", step=step, reason=damage)
            continue
        fill(engine.pieces(), folder, manifest)
        engine.optimizer.set_updates(manifest.progress.updates)
        engine.refresh()
        if engine.world.rank == 0:
            worker.link.send("resumed", step=step, layout=manifest.layout)
        return manifest
    return None


def _damage(folder: Location, manifest: Manifest, world: World) -> str | None:
    """The ranks share out the checksums, and all get the same answer."""
    try:
        verify_shards(folder, manifest.files[world.rank :: world.size])
        damage = None
    except DamagedCheckpoint as error:
        damage = str(error)
    return next(filter(None, world.gather(damage)), None)


def _report_telemetry(worker: Worker) -> None:
    ended = threading.Event()
    worker.cleanup.callback(ended.set)

    def report() -> None:
        while not ended.is_set():
            if readings := worker.accelerator.telemetry():
                worker.link.send("telemetry", readings=readings)
            ended.wait(_TELEMETRY_EVERY_S)

    threading.Thread(target=report, name="raynpu-telemetry", daemon=True).start()
