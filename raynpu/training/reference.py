"""Computes a task's `reference_values` with the run's own engine, so that no second model takes memory.

Each sample is computed in the micro-batch in which the run first meets it, so the values do not depend on when a job
stopped or on how long the run was meant to be.
"""

from __future__ import annotations

import time
from collections import ChainMap
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from raynpu.checkpoint.manifest import Base
from raynpu.checkpoint.reference import Reference
from raynpu.checkpoint.reference_table import Table
from raynpu.data.loader import Batches, MicroBatch, PhasedBatches, prefetch
from raynpu.data.seeding import seeded
from raynpu.distributed.torch_private import map_tensors
from raynpu.engines.base import EvalEngine
from raynpu.errors import InputError, RunFailed
from raynpu.storage import Location
from raynpu.tasks.base import Task, has_own_data_code, samples_of
from raynpu.tasks.batches import training_batches
from raynpu.tasks.comparability import samples_digest
from raynpu.training.base_weights import read_base
from raynpu.training.channel import DriverChannel
from raynpu.training.evaluation import in_eval_mode
from raynpu.training.resuming import load_weights

_SAVE_EVERY_S = 120


@dataclass
class _Work:
    """The reference values that one split still needs."""

    split: str
    file: Location
    table: Table
    batches: Batches | PhasedBatches
    # For each batch to compute, by its index: the samples that it is the first to have, by their slots.
    pending: dict[int, dict[int, int]]


class ReferencePass:
    """Fills in `task.reference_tables` for the samples that a job will meet. Every rank calls each method."""

    def __init__(
        self,
        task: Task,
        engine: EvalEngine,
        channel: DriverChannel,
        reference: Reference,
        run: Location,
        steps: range | None,
    ) -> None:
        """`steps` are the indices of the steps that are left. With None the job only evaluates, and writes nothing."""
        self._task = task
        self._engine = engine
        self._world = engine.world
        self._channel = channel
        self._reference = reference
        self._run = run
        self._keeps_tables = steps is not None
        self._works: list[_Work] = []
        channel.mark("restore", slow=True)
        if steps:
            self._plan("train", training_batches(task, self._world.dp_size, self._world.dp_rank), steps)
        options = task.config.eval
        samples = samples_of(task, options.split) if options.enabled or steps is None else None
        if samples is not None and (count := min(len(samples), options.max_samples or len(samples))):
            limit = options.micro_batch_size or task.config.train.micro_batch_size
            layout = replace(engine.options.layout, micro_batch_limit=limit)
            seeds = has_own_data_code(task)
            batches = Batches(samples, task.collate, layout, self._world.dp_rank, limit=count, seeds_globals=seeds)
            self._plan(options.split, batches, range(-(-count // layout.batch_size)))

    def complete(self, loads_weights: bool) -> bool:
        """Computes what is missing. Returns False if the job was stopped meanwhile.

        With `loads_weights`, the engine first gets the reference's weights if anything is missing, and the caller must
        load its own afterwards. Otherwise the engine must have the reference's weights already.
        """
        if loads_weights and any(work.pending for work in self._works):
            self._load_weights()
        for work in self._works:
            if work.pending:
                with in_eval_mode(self._engine.model):
                    if not self._compute(work):
                        return False
            assert work.table.values is not None
            self._task.reference_tables[work.split] = work.table.values
        return True

    def _plan(self, split: str, batches: Batches | PhasedBatches, indices: range) -> None:
        """Reads a split's table, and finds the batches that have a sample which it lacks."""
        file = self._reference.table_file(self._run, samples_digest(self._task, split))
        # One rank reads, since all must agree on what is left to do.
        stored = self._world.gather(file.read() if self._world.rank == 0 and file.exists() else b"")[0]
        table = Table.parse(stored, len(samples_of(self._task, split) or ()))
        missing = set((~table.known).nonzero()[:, 0].tolist())
        pending: dict[int, dict[int, int]] = {}
        for index in indices:
            if not missing:
                break
            own, within = batches.locate(index + 1) if isinstance(batches, PhasedBatches) else (batches, index)
            for slot, sample in enumerate(own.sample_indices(within)):
                if sample in missing:
                    missing.remove(sample)
                    pending.setdefault(index, {})[slot] = sample
        self._works.append(_Work(split, file, table, batches, pending))

    def _load_weights(self) -> None:
        model = self._reference.model
        try:
            load_weights(self._engine, self._task.model_spec, _start_weights(self._task, model))
        except (InputError, OSError) as error:
            split = next(work.split for work in self._works if work.pending)
            raise InputError(
                f"Some {split} samples have not been scored by the reference model yet, and {model} no longer has its "
                "weights. Put them back, or name a copy or an export of them as train.reference."
            ) from error

    def _compute(self, work: _Work) -> bool:
        """Runs the pending batches, and saves the table now and then. Returns False if the job was stopped."""
        if self._world.rank == 0 and len(work.pending) >= 100:
            count = sum(map(len, work.pending.values()))
            self._channel.warn(f"The reference model first scores {count:,} {work.split} samples, once for the run.")
        found: dict[int, Tensor] = {}
        done: list[int] = []
        saved_at = time.monotonic()
        last = max(work.pending)
        with closing(prefetch(work.batches, list(work.pending), self._task.config.train.loader_workers)) as loader:
            for (index, samples), micro_batches in zip(work.pending.items(), loader, strict=True):
                # The phase tells the driver which micro-batch to shrink if memory runs out.
                self._channel.mark("reference model" if work.split == "train" else "evaluation", slow=True)
                for micro_batch in micro_batches:
                    values = self._values_of(micro_batch)
                    rows = enumerate(values[: micro_batch.samples], micro_batch.first_slot)
                    found |= {samples[slot]: row for slot, row in rows if slot in samples and self._world.is_counted}
                done += samples.values()
                requests = [self._channel.stop_requested, time.monotonic() - saved_at > _SAVE_EVERY_S]
                must_stop, must_save = self._world.start_sum(torch.tensor(requests, dtype=torch.int64)).result()
                if must_stop or must_save or index == last:
                    self._record(work, done, found, values.shape[1:])
                    found = {}
                    done = []
                    saved_at = time.monotonic()
                if must_stop:
                    return False
        work.pending = {}
        return True

    def _values_of(self, micro_batch: MicroBatch) -> Tensor:
        data = map_tensors(self._world.accelerator.to_device, micro_batch.data)
        values = self._engine.infer(partial(_reference_values, self._task, data))
        # A filler has one sample.
        if not isinstance(values, Tensor) or values.shape[:1] != (micro_batch.samples or 1,):
            name = type(self._task).__name__
            raise InputError(f"{name}.reference_values must return a tensor with one row for each sample.")
        return values.float().cpu()

    def _record(self, work: _Work, done: list[int], found: dict[int, Tensor], row_shape: torch.Size) -> None:
        """Adds the samples in `done` to every rank's table, and saves it. `found` has this rank's part of them."""
        table = work.table
        blank = torch.zeros(row_shape)
        rows = self._world.sum_on_host(torch.stack([found.get(sample, blank) for sample in done])).float()
        if not rows.isfinite().all():
            raise RunFailed(
                f"The reference model gives a value that is not finite for a {work.split} sample. Check its weights, "
                "or set engine.precision=bf16 or fp32."
            )
        if table.values is None:
            table.values = torch.zeros(len(table.known), *row_shape)
        table.values[done] = rows
        table.known[done] = True
        if self._keeps_tables and self._world.rank == 0:
            work.file.write([table.serialize()])


def _reference_values(task: Task, batch: object, model: nn.Module) -> Tensor:
    with task.forward_context(model, batch):
        return task.reference_values(model, batch)


def _start_weights(task: Task, base: Base) -> Mapping[str, Tensor]:
    """Returns the weights with which a run starts from that model. Its LoRA adapters then change nothing."""
    spec = task.model_spec
    stored = read_base(base, spec)
    with seeded(spec.seed):
        model, initial = spec.start(False, stored if base.is_of_stock else None)
    return spec.add_adapters(model, initial if base.is_of_stock else ChainMap(stored, initial))  # type: ignore[arg-type]
