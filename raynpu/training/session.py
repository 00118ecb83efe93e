"""Sets a rank up, for training or for one evaluation: its task, its model, and the state to start from."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from raynpu import plugins
from raynpu.checkpoint.manifest import DamagedCheckpoint, Manifest, Progress, parse_manifest, read_manifest
from raynpu.checkpoint.shards import ShardFolder, fill, fill_with_weights, verify_shards
from raynpu.checkpoint.store import checkpoint_folder
from raynpu.config.epochs import in_steps
from raynpu.config.layers import Draft
from raynpu.config.validation import validate
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.order import derive_seed
from raynpu.distributed.world import World
from raynpu.engines.base import Engine, EngineOptions, EvalEngine, create_engine, create_replica
from raynpu.errors import InputError
from raynpu.kernels.interface import Kernels
from raynpu.snapshots.plan import SnapshotPlan
from raynpu.snapshots.reader import SnapshotReader
from raynpu.storage import Location
from raynpu.tasks import section_types, task_class
from raynpu.tasks.base import Task
from raynpu.tracking.lease import await_lease, holds_lease
from raynpu.training.device_check import check_pairs
from raynpu.training.ema import Ema
from raynpu.training.evaluation import evaluate
from raynpu.training.job import TrainArguments
from raynpu.training.loop import Trainer
from raynpu.training.messages import Damaged, Resumed, SnapshotUnusable, Telemetry
from raynpu.training.worker import Worker

_TELEMETRY_EVERY_S = 10


def train(worker: Worker) -> dict[str, Any]:
    arguments = TrainArguments.model_validate(worker.job.arguments)
    run, task = _run_folder(worker, arguments.lease), _open_task(worker, arguments.data_keys)
    if task.fingerprint() != arguments.fingerprint:
        files = ", ".join(task._data_digests())
        where = f" It is read from {files}." if files else ""
        raise InputError(f"The training data on node {worker.info.node} differs from the driver's.{where}")
    task.config = in_steps(task.config, len(task.dataset("train") or ()))
    task._starts_fresh = not task.config.train.init_from
    if arguments.pair_check is not None:
        check_pairs(worker.world, worker.channel, arguments.pair_check)
    model, options, initial = _prepare(worker, task, arguments.deepspeed_tuning)
    engine = create_engine(model, options)
    average = Ema(engine)
    worker.channel.mark("restore", slow=True)
    resumed = _resume_from_memory(worker, engine, average, arguments.snapshots)
    resumed = resumed or _resume(worker, engine, average, run, arguments.checkpoints)
    if resumed is None and (arguments.checkpoints or (arguments.snapshots and arguments.snapshots.resume)):
        return {"outcome": "damaged"}
    if resumed is None:
        _load_weights(engine, task, initial, **arguments.init_from or {})
        average.restart()
    del initial
    if worker.info.device == "npu" and worker.info.local_rank == 0:
        _report_telemetry(worker)
    trainer = Trainer(worker, task, engine, average, run, arguments, resumed.progress if resumed else Progress())
    return trainer.run(evaluated=resumed.metrics if resumed else None)


def score(worker: Worker) -> dict[str, Any]:
    arguments = worker.job.arguments
    run, task = _run_folder(worker, arguments["lease"]), _open_task(worker, {})
    task._starts_fresh = False
    model, options, initial = _prepare(worker, task, {})
    replica = create_replica(model, options)
    _load_weights(replica, task, initial, **arguments["weights"])
    del initial
    return {"metrics": evaluate(task, replica, worker.channel, run, arguments["step"])}


def _run_folder(worker: Worker, lease: str) -> Location:
    run = Location.parse(worker.config.run.storage) / str(worker.config.run.name)
    if not holds_lease(run, lease):
        raise InputError(
            f"run.storage={run.parent} is not shared: node {worker.info.node} does not see the run there.\n"
            "Use a path that every node mounts, or a URI such as s3://bucket/runs."
        )
    patience_s = worker.config.recovery.storage_timeout_s
    return run.guarded(partial(await_lease, run, lease, patience_s, lambda: worker.channel.closed))


def _open_task(worker: Worker, data_keys: dict[str, str]) -> Task:
    plugins.unpack(worker.job.packed_classes)
    config = validate(Draft(worker.job.config), *section_types(worker.config.task))
    task = task_class(config.task)(config)
    task._use_data_keys(data_keys)
    # Any preparing of data happens now, before a peer can be waiting in a collective.
    task.dataset(config.eval.split)
    return task


def _prepare(
    worker: Worker, task: Task, deepspeed_tuning: dict[str, Any]
) -> tuple[nn.Module, EngineOptions, Mapping[str, Tensor]]:
    config, accelerator = task.config, worker.accelerator
    precision = accelerator.precision(config.engine)
    worker.cleanup.enter_context(accelerator.allocating(favour_memory=config.engine.shards_weights))
    world = worker.world
    worker.channel.mark("building the model", slow=True)
    accelerator.seed(derive_seed("weights", config.run.seed))
    model, initial = task._start()
    model.train()
    # Sharded weights are flat, and an NPU has layouts of its own.
    if task._channels_last and config.engine.is_ddp and accelerator.kind != "npu":
        model.to(memory_format=torch.channels_last)
    kernels = accelerator.kernels(precision, worker.channel.warn) if task._uses_kernels else Kernels()
    fused = worker.cleanup.enter_context(task._tuned(model, kernels))
    if config.engine.activation_checkpointing:
        task._checkpoint_activations(model)
    if config.engine.compile:
        task._compile(model, accelerator.compile_backend)
    peak_tflops = config.cluster.peak_tflops or accelerator.known_peak_tflops(precision)
    worker.announce(precision=precision, fused_ops=fused, peak_tflops=peak_tflops)
    layout = BatchLayout(config.train.batch_size, world.dp_size, config.train.micro_batch_size)
    plan = task._tensor_parallel_plan(model) if world.tensor_parallel > 1 else {}
    options = EngineOptions(
        config, world, precision, layout, task._roles(model), deepspeed_tuning, task.blocks(model), plan
    )
    return model, options, initial


def _load_weights(
    replica: EvalEngine,
    task: Task,
    initial: Mapping[str, Tensor],
    checkpoint: str | None = None,
    pretrained: str | None = None,
) -> None:
    if checkpoint:
        folder = Location.parse(checkpoint)
        manifest = read_manifest(folder)
        if damage := _damage(folder, manifest, replica.world):
            raise InputError(f"{damage}.")
        fill_with_weights(replica.weights(), folder, manifest)
    else:
        given = task._pretrained_weights(pretrained) if pretrained else {}
        for piece in replica.weights():
            name = piece.name.removeprefix("model/")
            if (whole := (given if name in given else initial).get(name)) is not None:
                if tuple(whole.shape) != piece.shape:
                    raise InputError(f"{pretrained} does not fit this model: {name} is {list(whole.shape)} there.")
                piece.copy_whole(whole)
    replica.refresh()


def _resume_from_memory(worker: Worker, engine: Engine, average: Ema, plan: SnapshotPlan | None) -> Manifest | None:
    if plan is None or plan.resume is None:
        return None
    with closing(SnapshotReader(plan.resume, plan.holders, engine.world)) as snapshot:
        if snapshot.verify():
            _restore(worker, engine, average, snapshot, snapshot.manifest)
            return snapshot.manifest
    if engine.world.rank == 0:
        worker.channel.send(SnapshotUnusable(step=snapshot.manifest.step))
    return None


def _resume(worker: Worker, engine: Engine, average: Ema, run: Location, steps: list[int]) -> Manifest | None:
    for step in steps:
        folder = checkpoint_folder(run, step)
        run.guard()
        manifest = parse_manifest(folder)
        if damage := _damage(folder, manifest, engine.world):
            if engine.world.rank == 0:
                worker.channel.send(Damaged(step=step, reason=damage))
            continue
        _restore(worker, engine, average, folder, manifest)
        return manifest
    return None


def _restore(worker: Worker, engine: Engine, average: Ema, folder: ShardFolder, manifest: Manifest) -> None:
    fill(engine.pieces(), folder, manifest)
    engine.optimizer.set_updates(manifest.progress.updates)
    engine.refresh()
    average.restart()
    fill([piece for piece in average.pieces if piece.name in manifest.tensors], folder, manifest)
    if engine.world.rank == 0:
        from_memory = isinstance(folder, SnapshotReader)
        worker.channel.send(
            Resumed(step=manifest.step, layout=manifest.layout, config=manifest.config, from_memory=from_memory)
        )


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
                worker.channel.send(Telemetry(readings=readings))
            ended.wait(_TELEMETRY_EVERY_S)

    threading.Thread(target=report, name="raynpu-telemetry", daemon=True).start()
