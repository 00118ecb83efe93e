"""A task's training batches, phase by phase."""

from typing import Any

from raynpu.config.phases import phases_of
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.loader import Batches, PhasedBatches
from raynpu.tasks.base import Task, has_own_data_code, samples_of


def training_batches(task: Task, workers: int, rank: int) -> PhasedBatches:
    """`workers` and `rank` count the groups that each take other samples."""
    samples = samples_of(task, "train")
    phases = phases_of(task.config)
    batches = []
    assert samples is not None
    for index, phase in enumerate(phases):
        own = task.data_spec.phase_samples(index)
        batches.append(
            Batches(
                samples if own is None else own,
                task.collate,
                BatchLayout(phase.batch_size, workers, phase.micro_batch_size),
                rank,
                task.config.run.seed,
                augment=task.data_spec.augment,
                seeds_globals=has_own_data_code(task),
                offset=phase.first_position,
                is_shuffled=own is not None,
            )
        )
    return PhasedBatches(phases, batches)


def phase_identities(task: Task, thorough: bool) -> list[list[Any]]:
    """For each phase that changes which samples a step takes: its first step, batch size, context and sources."""
    identities: list[list[Any]] = []
    for index, phase in enumerate(phases_of(task.config)):
        context = phase.seq_len if task.data_spec.phase_samples(index) is not None else None
        settings = [phase.batch_size, context, task.data_spec.phase_identity(index, thorough)]
        if not identities or settings != identities[-1][1:]:
            identities.append([phase.first_step, *settings])
    return identities[1:]
