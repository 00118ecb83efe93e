"""Tries a user's own task before a device is taken, and says which method breaks the contract and how."""

import logging
import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from raynpu.data.loader import REFERENCE, Samples
from raynpu.data.seeding import seeded
from raynpu.distributed.torch_private import tree_leaves
from raynpu.errors import InputError, RaynpuError
from raynpu.tasks.base import DATA_SEED, Task, has_reference, samples_of

# A larger model is not built in the driver, and its loss is first seen by the workers.
_MAX_PARAMETERS_TO_TRY = 20_000_000
T = TypeVar("T")


def check(task: Task) -> None:
    """Calls each of the task's methods on a few samples, and raises InputError for one that breaks its contract."""

    def call(method: str, function: Callable[[], T], must: str, holds: Callable[[T], bool]) -> T:
        name = f"{type(task).__name__}.{method}"
        try:
            value = function()
        except RaynpuError:
            raise
        except Exception as error:
            raise InputError(f"{name} raised {type(error).__name__}: {error}") from error
        if not holds(value):
            raise InputError(f"{name} must return {must}; it returned {_described(value)}.")
        return value

    def batch_of(samples: list[object]) -> object:
        with seeded(DATA_SEED):
            return call("collate", lambda: task.collate(samples), "a batch", lambda batch: batch is not None)

    indexable = "None, or something with a length and an index"
    held_out = None
    if task.config.eval.enabled:
        held_out = call("dataset", lambda: samples_of(task, task.config.eval.split), indexable, _is_indexable)
    samples = call("dataset", lambda: samples_of(task, "train"), indexable, _is_indexable)
    if samples is None or not len(samples):
        raise InputError(f'{type(task).__name__}.dataset("train") has no samples.')
    sample, again = (call("dataset", lambda: _first_sample(task, samples), "samples", lambda _: True) for _ in range(2))
    once = batch_of([sample] * 2)
    twice = batch_of([sample] * 4)
    _warn_if_unrepeatable(task, once, batch_of([again] * 2))
    whole_numbers = "a dict of whole numbers, one for each term"
    counts = call("count_targets", lambda: task.count_targets(once), whole_numbers, _are_counts)
    if has_reference(task) and not isinstance(once, Mapping):
        raise InputError(f"{type(task).__name__}.collate must return a dict, to take its `reference_values`.")
    module = "a torch.nn.Module with something to train"
    meta_model = call("build_model", lambda: task.model_spec.meta_model, module, _is_trainable)
    if sum(parameter.numel() for parameter in meta_model.parameters()) > _MAX_PARAMETERS_TO_TRY:
        return
    with torch.no_grad(), seeded(DATA_SEED):
        try:
            model = task.model_spec.trial_model()
            sums = task.loss(model, _with_reference(task, model, once))
            doubled = task.loss(model, _with_reference(task, model, twice))
        except Exception:  # The model may need its device or training mode. A real fault shows up on the workers.
            return
        check_loss(task, sums, list(counts))
        for term, total in sums.items():
            is_unchanged = total and math.isclose(doubled[term], total, rel_tol=1e-4)
            if is_unchanged and task.count_targets(twice)[term] > counts[term]:
                raise InputError(
                    f"{type(task).__name__}.loss must return sums, and {term!r} is a mean: twice the samples give the "
                    'same value. Use reduction="sum"; raynpu divides by `count_targets` over all workers.'
                )
        if held_out is not None and len(held_out):
            batch = _with_reference(task, model, batch_of([held_out[0]] * 2))
            tensors = "a dict of tensors"
            totals = call("evaluate", lambda: task.evaluate(model, batch), tensors, lambda v: _is_dict_of(v, Tensor))
            call(
                "summarize",
                lambda: task.summarize(totals),
                f"a dict of plain numbers that has {task.best_metric!r}, its best_metric",
                lambda metrics: _is_dict_of(metrics, Real) and task.best_metric in metrics,
            )


def _with_reference(task: Task, model: nn.Module, batch: Any) -> object:
    return {**batch, REFERENCE: task.reference_values(model, batch).float()} if has_reference(task) else batch


def _first_sample(task: Task, samples: Samples) -> object:
    with seeded(DATA_SEED):
        augment = task.data_spec.augment
        return augment(samples[0], DATA_SEED) if augment else samples[0]


def _warn_if_unrepeatable(task: Task, batch: object, again: object) -> None:
    """Warns if two batches of the same sample, each read under the same seed, differ."""
    tensors = ([leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)] for each in (batch, again))
    pairs = zip(*tensors, strict=False)
    if any(one.shape != other.shape or not torch.allclose(one, other, equal_nan=True) for one, other in pairs):
        logging.getLogger("raynpu").warning(
            "%s.dataset gives another sample each time, from a generator that raynpu cannot seed, so a resumed run "
            "would see other data. Draw from the global generator of `random`, `numpy.random` or torch instead.",
            type(task).__name__,
        )


def check_loss(task: Task, sums: dict[str, Tensor], terms: list[str]) -> None:
    """Raises InputError unless `sums`, the result of the task's `loss`, has one scalar tensor for each term."""
    if not _is_dict_of(sums, Tensor) or sums.keys() != set(terms) or any(total.ndim for total in sums.values()):
        raise InputError(
            f"{type(task).__name__}.loss must return a dict with one scalar tensor for each of {terms}, the terms of "
            f"`count_targets`; it returned {_described(sums)}."
        )


def _is_indexable(samples: object) -> bool:
    return samples is None or (hasattr(samples, "__len__") and hasattr(samples, "__getitem__"))


def _are_counts(counts: Any) -> bool:
    return _is_dict_of(counts, (Real, Tensor)) and all(torch.tensor(float(n)) % 1 == 0 for n in counts.values())


def _is_trainable(model: object) -> bool:
    return isinstance(model, nn.Module) and any(parameter.requires_grad for parameter in model.parameters())


def _is_dict_of(value: object, kind: type | tuple[type, ...]) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, kind) for item in value.values())


def _described(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_described(item)}" for key, item in list(value.items())[:5]) + "}"
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return repr(value) if value is None or isinstance(value, Real) else f"a {type(value).__name__}"
