"""A step's micro-batches on all ranks of training, each with the weight that it has there."""

from dataclasses import replace

from raynpu.checkpoint.reference import read_reference
from raynpu.checkpoint.reference_table import Table
from raynpu.data.loader import REFERENCE
from raynpu.data.order import derive_seed
from raynpu.storage import Location
from raynpu.tasks.base import METRICS, Task, count_samples
from raynpu.tasks.batches import training_batches
from raynpu.tasks.comparability import samples_digest
from raynpu.verification.comparing import Comparer
from raynpu.verification.side import WeightedBatch


def weighted_batches(task: Task, step: int, groups: int, loss_scale: float) -> list[WeightedBatch]:
    """Returns the micro-batches that so many data-parallel ranks take in that step, without their fillers."""
    ranks = (training_batches(task, groups, rank)[step - 1] for rank in range(groups))
    micro_batches = [each for of_rank in ranks for each in of_rank if each.samples]
    counts = [task.count_targets(each.data) for each in micro_batches]
    terms = sorted(term for term in counts[0] if not term.startswith(METRICS))
    term_weights = {term: 1 / max(sum(int(own[term]) for own in counts), 1) for term in terms}
    tokens = 0
    for micro_batch, own in zip(micro_batches, counts, strict=True):
        is_real = task.real_tokens(micro_batch.data)
        tokens += int(max(own.values()) if is_real is None else is_real.sum())
    return [
        WeightedBatch(
            each.data,
            each.samples,
            derive_seed("step", task.config.run.seed, step, each.first_slot),
            term_weights,
            gradient_scale=loss_scale * groups,
            token_weight=1 / max(tokens, 1),
        )
        for each in micro_batches
    ]


def use_stored_reference(task: Task, run: Location, step: int) -> bool:
    """Gives the task the run's `reference_values`, if those cover the step's samples. Returns whether they do."""
    reference = read_reference(run)
    file = reference and reference.table_file(run, samples_digest(task, "train"))
    if not file or not file.exists():
        return False
    table = Table.parse(file.read(), count_samples(task, "train"))
    batches, index = training_batches(task, 1, 0).locate(step)
    if table.values is None or not table.known[batches.sample_indices(index)].all():
        return False
    task.reference_tables["train"] = table.values
    return True


def with_own_reference(batch: WeightedBatch, comparer: Comparer) -> WeightedBatch:
    """Adds the `reference_values` that the step's own weights give."""
    return replace(batch, data={**batch.data, REFERENCE: comparer.reference_values(batch)})
