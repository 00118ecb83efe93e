"""Tells which of a run's scores may be compared: those from the same data and the same method."""

import json
from collections.abc import Callable
from typing import Any

import xxhash

from raynpu.config.layers import Tree
from raynpu.data.loader import Samples
from raynpu.data.seeding import seeded
from raynpu.tasks.base import DATA_SEED, Task, has_own_data_code, overrides, samples_of, tensor_bytes

# The key of the task's own evaluation among the digests. No benchmark can have this name.
TASK_EVALUATION = ""
_METHOD_KEYS = ("split", "max_samples", "benchmark", "stride", "scales", "flip", "window")
_MAX_TASK_SAMPLES = 64
_MAX_QUESTIONS = 20_000


def scoring_digests(task: Task) -> dict[str, str]:
    """Returns a digest of what is scored and how, for the task's own evaluation and for each benchmark."""
    options = task.config.eval
    if not options.enabled:
        return {}
    digests = {
        name: _digest_of(scoring.samples, scoring.collate, _MAX_QUESTIONS) for name, scoring in task.benchmarks.items()
    }
    if (samples := samples_of(task, options.split)) is not None:
        content = None if overrides(task, "dataset") else task.data_spec.split_digest(options.split)
        content = content or _digest_of(samples, task.collate, _MAX_TASK_SAMPLES)
        # A limit above the number of samples is no limit.
        scored = min(options.max_samples or len(samples), len(samples))
        method = scoring_method_of(task.config.plain()) | {"max_samples": scored}
        described = json.dumps([content, method, task.best_metric, task.higher_is_better], sort_keys=True)
        digests[TASK_EVALUATION] = xxhash.xxh3_64_hexdigest(described.encode())
    return digests


def samples_digest(task: Task, split: str) -> str:
    """Returns a digest of a split's samples, under which their reference values are kept."""
    samples = samples_of(task, split)
    assert samples is not None
    content = None if has_own_data_code(task) else task.data_spec.split_digest(split)
    content = content or _digest_of(samples, task.collate, _MAX_QUESTIONS)
    return xxhash.xxh3_64_hexdigest(json.dumps([split, len(samples), content]).encode())


def scoring_method_of(config: Tree) -> Tree:
    """Returns the settings of a stored config that say how samples are scored."""
    return {name: value for name, value in config.get("eval", {}).items() if name in _METHOD_KEYS}


def _digest_of(samples: Samples, collate: Callable[[list[Any]], object], most: int) -> str:
    """Returns a digest of the number of samples, and of the tensors of up to `most` evenly spread samples."""
    digest = xxhash.xxh3_64(str(len(samples)).encode())
    with seeded(DATA_SEED):
        for index in range(0, len(samples), max(-(-len(samples) // most), 1)):
            digest.update(tensor_bytes(collate([samples[index]])))
    return digest.hexdigest()
