"""Tries a user's own task before a device is taken, and says which method breaks the contract and how."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from raynpu.errors import InputError, RaynpuError
from raynpu.tasks.base import Task

# A larger model is not built in the driver, and its loss is first seen by the workers.
_MOST_PARAMETERS_TO_TRY = 20_000_000


def check(task: Task) -> None:
    def call(method: str, *arguments: Any, must: str, holds: Callable[[Any], bool]) -> Any:
        name = f"{type(task).__name__}.{method.replace('_outline', 'build_model')}"
        try:
            value = getattr(task, method)(*arguments)
        except RaynpuError:
            raise
        except Exception as error:
            raise InputError(f"{name} raised {type(error).__name__}: {error}") from error
        if not holds(value):
            raise InputError(f"{name} must return {must}; it returned {_described(value)}.")
        return value

    for split in (task.config.eval.split, "train"):
        samples = call("dataset", split, must="None, or something with a length and an index", holds=_is_indexable)
    if samples is None or not len(samples):
        raise InputError(f'{type(task).__name__}.dataset("train") has no samples.')
    once, twice = (call("collate", [samples[0]] * n, must="a batch", holds=lambda b: b is not None) for n in (2, 4))
    counts = call("count_targets", once, must="a dict of whole numbers, one for each term", holds=_are_counts)
    outline = call("_outline", must="a torch.nn.Module with something to train", holds=_is_trainable)
    if sum(parameter.numel() for parameter in outline.parameters()) > _MOST_PARAMETERS_TO_TRY:
        return
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        try:
            model = task.build_model().eval()
            sums, doubled = task.loss(model, once), task.loss(model, twice)
        except Exception:  # It may need its device or its training mode. If it is wrong, the workers will say so.
            return
        check_loss(task, sums, list(counts))
        for term, total in sums.items():
            if (
                total
                and math.isclose(doubled[term], total, rel_tol=1e-4)
                and task.count_targets(twice)[term] > counts[term]
            ):
                raise InputError(
                    f"{type(task).__name__}.loss must return sums, and {term!r} is a mean: twice the samples give the "
                    'same value. Use reduction="sum"; raynpu divides by `count_targets` over all workers.'
                )
        if task.config.eval.enabled and task.dataset(task.config.eval.split) is not None:
            totals = call("evaluate", model, once, must="a dict of tensors", holds=lambda v: _is_dict_of(v, Tensor))
            must = f"a dict of plain numbers that has {task.best_metric!r}, its best_metric"
            call("summarize", totals, must=must, holds=lambda v: _is_dict_of(v, Real) and task.best_metric in v)


def check_loss(task: Task, sums: Any, terms: list[str]) -> None:
    if not _is_dict_of(sums, Tensor) or sums.keys() != set(terms) or any(total.ndim for total in sums.values()):
        raise InputError(
            f"{type(task).__name__}.loss must return a dict with one scalar tensor for each of {terms}, the terms of "
            f"`count_targets`; it returned {_described(sums)}."
        )


def _is_indexable(samples: Any) -> bool:
    return samples is None or (hasattr(samples, "__len__") and hasattr(samples, "__getitem__"))


def _are_counts(counts: Any) -> bool:
    return _is_dict_of(counts, (Real, Tensor)) and all(torch.tensor(float(n)) % 1 == 0 for n in counts.values())


def _is_trainable(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(parameter.requires_grad for parameter in model.parameters())


def _is_dict_of(value: Any, kind: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(isinstance(item, kind) for item in value.values())


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_described(item)}" for key, item in list(value.items())[:5]) + "}"
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return repr(value) if value is None or isinstance(value, Real) else f"a {type(value).__name__}"
