"""A rank's side of checkpoints and snapshots. The driver commits them, from what the ranks report."""

import operator
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch

from raynpu.checkpoint.index import Index, merge
from raynpu.checkpoint.manifest import Progress, ShardFile
from raynpu.checkpoint.snapshots.writer import SnapshotWriter
from raynpu.checkpoint.store import checkpoint_folder, shard_name
from raynpu.checkpoint.writer import ShardWriter, index_of, share_of, stored_dtype
from raynpu.config.optimization import CustomOptimizerConfig
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.engines.base import Engine
from raynpu.errors import RunFailed
from raynpu.plugins import is_import_path
from raynpu.storage import Location
from raynpu.training.base_weights import BaseGuard
from raynpu.training.callback_runner import CallbackRunner
from raynpu.training.ema import Ema
from raynpu.training.heir import SAVES_TO_REMEMBER
from raynpu.training.job import TrainArguments
from raynpu.training.messages import ShardIndex, ShardWritten, StateCopied
from raynpu.training.worker import Worker


class Saver:
    """Writes this rank's share of the state. All ranks call `save` and `snapshot` at the same steps."""

    def __init__(
        self,
        worker: Worker,
        engine: Engine,
        ema: Ema,
        callbacks: CallbackRunner,
        run: Location,
        arguments: TrainArguments,
        score_of: Callable[[dict[str, float] | None], float | None],
        step_metrics: Callable[[], dict[str, float]],
    ) -> None:
        self._channel = worker.channel
        self._config = worker.config
        self._world = engine.world
        self._engine = engine
        self._ema = ema
        self._run = run
        self._tag = arguments.tag
        self._callbacks = callbacks
        self._score_of = score_of
        self._step_metrics = step_metrics
        self._last_shards: deque[tuple[int, ShardFile]] = deque(maxlen=SAVES_TO_REMEMBER)
        self._own_index: Index | None = None
        self._first_forms: dict[str, tuple[tuple[int, ...], torch.dtype]] = {}
        # A callback may change which parameters have state, and the user's optimizer creates its state when it likes.
        self._state_may_change = bool(self._config.callbacks) or isinstance(
            self._config.optimizer, CustomOptimizerConfig
        )
        runs_users_code = self._config.callbacks or is_import_path(self._config.task)
        self._base_guard = BaseGuard(engine) if arguments.base and runs_users_code else None
        self._saved_at = time.monotonic()
        self.last_saved_step: int | None = None
        self._writer = ShardWriter()
        self._last_save_is_kept = False
        worker.cleanup.callback(self._writer.close)
        self._snapshots: SnapshotWriter | None = None
        if arguments.snapshots:
            every = self._config.recovery.snapshot_every
            steps = None if every == "auto" else every
            plan = arguments.snapshots
            channel = self._channel
            self._snapshots = SnapshotWriter(
                plan, steps, self._tag, self._world, worker.ask_node, channel.warn, channel.allow_slow_work
            )
            worker.cleanup.callback(self._snapshots.close)
            self._snapshots.begin(self._local_share())

    @property
    def save_is_due(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed since the last save. Only rank 0's clock counts."""
        minutes = self._config.checkpoint.every_minutes
        return self._world.rank == 0 and minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def must_skip_snapshot(self, step: int) -> bool:
        """Returns whether this rank needs all ranks to go without a snapshot after this step."""
        # If a pinned or best checkpoint fails to be written, the run needs the snapshot from before it.
        is_awaited = self._last_save_is_kept and self._writer.is_writing
        return self._snapshots is None or is_awaited or self._snapshots.must_skip(step)

    def save(self, progress: Progress, metrics: dict[str, float] | None, is_best: bool) -> None:
        """Copies the state to host memory and writes it as a checkpoint's shard, by default in the background."""
        started = time.monotonic()
        self.last_saved_step = step = progress.step
        self._last_save_is_kept = is_best or step in self._config.checkpoint.at
        target = checkpoint_folder(self._run, step) / shard_name(self._world.rank, self._tag)
        self._writer.save(self._indexed_share(), target, partial(self._report_shard, step))
        if not self._config.checkpoint.background:
            self._writer.wait()
        self._saved_at = time.monotonic()
        self._report_state("storage", progress, metrics, self._saved_at - started)

    def snapshot(self, progress: Progress, metrics: dict[str, float] | None) -> None:
        """Copies the state to the node's shared memory, if snapshots are on."""
        if self._snapshots is None:
            return
        started = time.monotonic()
        self._snapshots.take(progress.step, self._indexed_share)
        self._report_state("memory", progress, metrics, time.monotonic() - started)

    def await_all_ranks(self) -> None:
        """Waits until every rank has written the last save."""
        self._writer.wait()
        self._world.sum_on_host(torch.zeros(1))

    def finish(self) -> list[tuple[int, ShardFile]] | None:
        """Waits for the last save. Rank 0 gets the step and file of all ranks' latest shards, in rank order."""
        self._writer.wait()
        return self._world.reduce(list(self._last_shards), operator.add)

    def _local_share(self) -> list[TensorShard]:
        return share_of(self._engine.shards() + self._ema.shards, self._world.rank, self._world.size)

    def _indexed_share(self) -> list[TensorShard]:
        """Returns this rank's share. The first time, and after a change, the ranks send the driver their index."""
        if self._base_guard:
            self._base_guard.check()
        share = self._local_share()
        own_index = index_of(share, self._world.rank)
        is_new = own_index != self._own_index
        if is_new:
            self._check_shapes_and_dtypes()
        if self._state_may_change:
            is_new = bool(self._world.start_sum(torch.tensor([int(is_new)])).result()[0])
        if is_new:
            self._own_index = own_index
            if (index := self._world.reduce(own_index, merge)) is not None:
                self._channel.send(ShardIndex(index=index))
        return share

    def _check_shapes_and_dtypes(self) -> None:
        forms = {shard.name: (shard.shape, stored_dtype(shard)) for shard in self._engine.weights()}
        # A LoRA run begins to save a weight of its base when a callback unfreezes it.
        self._first_forms = forms | self._first_forms
        for name, form in forms.items():
            if form != self._first_forms.get(name):
                raise RunFailed(f"{name} has changed its shape or type during training, so it cannot be saved.")

    def _report_state(
        self, to: Literal["storage", "memory"], progress: Progress, metrics: dict[str, float] | None, held_s: float
    ) -> None:
        # Every rank does this, since the user's `state_dict` may run a collective.
        progress.callback_states = self._callbacks.states()
        if self._world.rank == 0:
            progress.optimizer_state = self._engine.optimizer.describe_state()
            is_kept = to == "storage" and self._last_save_is_kept
            self._channel.send(
                StateCopied(
                    to=to,
                    progress=progress,
                    metrics=metrics,
                    held_s=held_s,
                    is_kept=is_kept,
                    score=self._score_of(metrics),
                    step_metrics=self._step_metrics(),
                )
            )

    def _report_shard(self, step: int, written: ShardFile | OSError) -> None:
        if isinstance(written, OSError):
            self._channel.send(ShardWritten(step=step, file=None, error=str(written)))
        else:
            self._last_shards.append((step, written))
            self._channel.send(ShardWritten(step=step, file=written))
