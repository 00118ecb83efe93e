"""Finds the state that a rank resumes from, and loads it. Every rank makes the same choice."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from raynpu.checkpoint.manifest import Base, DamagedCheckpoint, Manifest, parse_manifest, read_manifest
from raynpu.checkpoint.shards import ShardFolder, fill, fill_with_weights, read_weights, verify_shards
from raynpu.checkpoint.snapshots.reader import SnapshotReader
from raynpu.checkpoint.store import checkpoint_folder
from raynpu.distributed.meta_init import RowWeights
from raynpu.distributed.read_once import read_once
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.distributed.world import World
from raynpu.engines.base import Engine, EvalEngine
from raynpu.errors import InputError
from raynpu.models.spec import ModelSpec
from raynpu.storage import Location
from raynpu.training.base_weights import fill_from_base
from raynpu.training.ema import Ema
from raynpu.training.job import TrainArguments
from raynpu.training.messages import Damaged, Resumed, SnapshotUnusable
from raynpu.training.worker import Worker


@dataclass(frozen=True)
class ResumeState:
    """A checkpoint or snapshot that has passed its checksums."""

    folder: ShardFolder
    manifest: Manifest


def find_saved_state(worker: Worker, run: Location, arguments: TrainArguments) -> ResumeState | None:
    """Returns the snapshot in memory, or else the first checkpoint that passes its checksums, or else None."""
    world = worker.world
    plan = arguments.snapshots
    worker.channel.mark("restore", slow=True)
    if plan is not None and plan.resume is not None:
        snapshot = SnapshotReader(plan.resume, plan.folders, world, worker.ask_node)
        if snapshot.verify():
            return ResumeState(snapshot, snapshot.manifest)
        if world.rank == 0:
            worker.channel.send(SnapshotUnusable(step=snapshot.manifest.step))
    for step in arguments.checkpoints:
        folder = checkpoint_folder(run, step)
        run.guard()
        manifest = parse_manifest(folder)
        if (damage := _damage(folder, manifest, world)) is None:
            return ResumeState(folder, manifest)
        if world.rank == 0:
            worker.channel.send(Damaged(step=step, reason=damage))
    return None


def restore(worker: Worker, engine: Engine, ema: Ema, saved: ResumeState, spec: ModelSpec, base: Base | None) -> None:
    """Loads the weights, the optimizer state and the EMA, and tells the driver that the run has resumed."""
    folder = saved.folder
    manifest = saved.manifest
    progress = saved.manifest.progress
    shards = engine.weights()
    if base is not None:
        shards = fill_from_base(engine, base, spec, manifest)
    read = partial(fill, folder=folder, manifest=manifest)
    read_once(shards, engine.world, read)
    engine.optimizer.restore_state(progress.updates, progress.optimizer_state)
    # A parameter that begins to train at this step has had no update, and so has no state to load.
    new = {name for name, since in engine.trainable_since.items() if since == progress.updates}
    read_once(
        [shard for shard in engine.optimizer_shards() if shard.name.split("/", 2)[2] not in new], engine.world, read
    )
    engine.refresh()
    ema.restart()
    read_once([shard for shard in ema.shards if shard.name in manifest.tensors], engine.world, read)
    if engine.world.rank == 0:
        worker.channel.send(
            Resumed(
                step=manifest.step,
                layout=manifest.layout,
                config=manifest.config,
                from_memory=isinstance(folder, SnapshotReader),
                scores_since=progress.scores_since,
            )
        )


def load_weights(
    engine: EvalEngine,
    spec: ModelSpec,
    initial: Mapping[str, Tensor],
    checkpoint: str | None = None,
    pretrained: str | None = None,
    base: Base | None = None,
) -> None:
    """Loads the weights of a `checkpoint` or a `pretrained` model, if one is given, without optimizer state.

    Other weights get their `initial` values, or those of the LoRA `base`.
    """
    shards = [*engine.weights(), *engine.base_weights()]
    given = spec.pretrained_weights(pretrained) if pretrained else {}
    if pretrained and not isinstance(engine, Engine):
        spec.check_complete(engine.model, given)
    if checkpoint:
        folder, manifest = _verified(checkpoint, engine.world)
        if base is not None:
            shards = fill_from_base(engine, base, spec, manifest)
        read_once(shards, engine.world, partial(fill_with_weights, folder=folder, manifest=manifest))
        shards = []
    for shard in shards:
        name = shard.name.removeprefix("model/")
        _fill_from(given if name in given else initial, name, shard, pretrained)
    engine.refresh()


def _fill_from(weights: Mapping[str, Tensor], name: str, shard: TensorShard, source: str | None) -> None:
    """Copies a weight into its shard. Only the shard's rows are read, where `weights` supports that."""

    def check(shape: tuple[int, ...]) -> None:
        if shape != shard.shape:
            raise InputError(f"{source} does not fit this model: {name} is {list(shape)} there.")

    if isinstance(weights, RowWeights) and name in weights:
        check(weights.shapes[name])
        if shard.data.numel():
            shard.copy_rows(weights.rows(name, shard.rows))
    elif (whole := weights.get(name)) is not None:
        check(tuple(whole.shape))
        shard.copy_whole(whole)


def stock_weights(
    spec: ModelSpec, world: World, checkpoint: str | None, pretrained: str | None
) -> Mapping[str, Tensor]:
    """Returns the unsharded tensors of a SOURCE. Each is read when it is asked for."""
    if checkpoint:
        return read_weights(*_verified(checkpoint, world), verify=False)
    return spec.pretrained_weights(str(pretrained), of_stock=True)


def _verified(checkpoint: str, world: World) -> tuple[Location, Manifest]:
    folder = Location.parse(checkpoint)
    manifest = read_manifest(folder)
    if damage := _damage(folder, manifest, world):
        raise InputError(f"{damage}.")
    return folder, manifest


def _damage(folder: Location, manifest: Manifest, world: World) -> str | None:
    """Returns what is wrong with a checkpoint, or None. The ranks split the checksums, and all get the same answer."""
    try:
        verify_shards(folder, manifest.files[world.rank :: world.size])
        damage = None
    except DamagedCheckpoint as error:
        damage = str(error)
    return next(filter(None, world.gather(damage)), None)
