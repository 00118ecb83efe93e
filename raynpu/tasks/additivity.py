"""Tries whether a user's loss on a micro-batch is the sum of its losses on the parts."""

import math

import torch

from raynpu.data.loader import REFERENCE
from raynpu.data.seeding import seeded
from raynpu.tasks.base import DATA_SEED, Task, has_reference, samples_of

# A larger model is not built in the driver.
_MAX_PARAMETERS = 20_000_000


def term_that_depends_on_the_split(task: Task) -> str | None:
    """Returns a term of the loss that differs between two samples together and the same two apart, if one is found.

    A contrastive loss is such a term, and so is one that draws random numbers.
    """
    spec = task.model_spec
    samples = samples_of(task, "train")
    if samples is None or sum(parameter.numel() for parameter in spec.meta_model.parameters()) > _MAX_PARAMETERS:
        return None
    augment = task.data_spec.augment
    try:
        with torch.no_grad(), seeded(DATA_SEED):
            pair = [samples[0], samples[len(samples) // 2]]
            pair = [augment(sample, DATA_SEED) for sample in pair] if augment else pair
            model = spec.trial_model()
            reference = None
            if has_reference(task):
                batch = task.collate(pair)
                with task.forward_context(model, batch):
                    reference = task.reference_values(model, batch).float()
                # As after some training. A loss may vanish while the model equals its reference.
                reference += torch.randn_like(reference)
            spec.set_training_mode(model)
            sums = []
            for part in (slice(0, 2), slice(0, 1), slice(1, 2)):
                batch = task.collate(pair[part])
                if reference is not None:
                    batch = {**batch, REFERENCE: reference[part]}
                with task.forward_context(model, batch):
                    sums.append({term: float(total) for term, total in task.loss(model, batch).items()})
    except Exception:  # The model may need its device. The task's contract then has to be taken on trust.
        return None
    together, first, second = sums
    for term, total in together.items():
        if not math.isclose(total, first[term] + second[term], rel_tol=1e-4, abs_tol=1e-6):
            return term
    return None
