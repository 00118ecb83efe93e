"""The contract between a task and the training loop."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from raynpu.config.schema import Config
from raynpu.data.loader import Samples
from raynpu.data.seeding import seeded
from raynpu.data.spec import DataSpec
from raynpu.errors import InputError
from raynpu.models.spec import ModelSpec

# Not `run.seed`: an evaluation of the model must find the samples that its run held out.
DATA_SEED = 0
# Begins the name of a result of `evaluate` that has a value for each sample. Those are put in a row, and not added.
EACH = "raynpu/each/"
# The metric that counts the classes which an evaluation could not see. It is absent where there are none.
UNSEEN = "unseen_classes"


@dataclass(frozen=True)
class Scoring:
    """Samples, and the functions that turn them into metrics, as a task's methods of the same names do."""

    samples: Samples
    collate: Callable[[list[Any]], Any]
    evaluate: Callable[[nn.Module, Any], dict[str, Tensor]]
    summarize: Callable[[dict[str, Tensor]], dict[str, float]]


class Task(ABC):
    """Define `build_model`, `dataset`, `count_targets` and `loss`. Everything else has a default."""

    # The types of the config's `model` and `data` sections, usually pydantic models.
    ModelConfig: ClassVar[Any] = dict[str, Any]
    DataConfig: ClassVar[Any] = dict[str, Any]
    # The metric of `summarize` that picks the best checkpoint.
    best_metric: ClassVar[str] = "loss"
    higher_is_better: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new model. torch is seeded before this is called."""

    @abstractmethod
    def dataset(self, split: str) -> Samples | None:
        """The samples of "train", "val" or "test", or None for a part that the task lacks."""

    @abstractmethod
    def count_targets(self, batch: Any) -> dict[str, int]:
        """For each term of the loss, how many targets this batch adds to its sum."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """For each term, the sum over the batch's targets. raynpu divides by the count over all ranks."""

    def collate(self, samples: list[Any]) -> Any:
        return default_collate(samples)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Sums over the batch. They are added up over all batches and handed to `summarize`."""
        counts = {f"count/{term}": torch.tensor(count) for term, count in self.count_targets(batch).items()}
        return {f"sum/{term}": total for term, total in self.loss(model, batch).items()} | counts

    def summarize(self, sums: dict[str, Tensor]) -> dict[str, float]:
        terms = [name.removeprefix("sum/") for name in sums if name.startswith("sum/")]
        return {"loss": sum(float(sums[f"sum/{term}"]) / max(int(sums[f"count/{term}"]), 1) for term in terms)}

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The modules whose weights FSDP gathers one at a time. Every pass must call each; the rest go together."""
        return []

    def fingerprint(self) -> str:
        """Tells this training data from other data, by its size and some of its samples."""
        samples = self.dataset("train")
        assert samples is not None
        digest = xxhash.xxh3_64()
        for index in range(0, len(samples), max(len(samples) // 8, 1)):
            digest.update(tensor_bytes(self.collate([samples[index]])))
        return f"{len(samples)} samples, {digest.hexdigest()}"

    # The rest is how raynpu's own packages use a task, and is no part of the public interface.

    # Whether an evaluation that is the best so far gets a checkpoint of its own.
    checkpoints_best: ClassVar[bool] = False

    @cached_property
    def model_spec(self) -> ModelSpec:
        return ModelSpec(self.config, self.build_model, self.blocks)

    @cached_property
    def data_spec(self) -> DataSpec:
        return DataSpec()

    @cached_property
    def benchmarks(self) -> dict[str, Scoring]:
        return {}

    def refuse_foreign_settings(self) -> None:
        """Those that this task would pass over."""
        config = self.config
        of_language_models = {
            "eval.benchmarks": config.eval.benchmarks,
            "train.tokens": config.train.tokens,
            "A phase's seq_len": any(phase.seq_len for phase in config.train.phases),
            "A phase's weights": any(phase.weights for phase in config.train.phases),
        }
        if given := [name for name, value in of_language_models.items() if value]:
            raise InputError(f"{given[0]} is for task=lm and its subclasses, and not for task={config.task}.")

    def real_tokens(self, batch: Any) -> Tensor | None:
        """[rows, tokens], false for the padding that a mixture's routers are not to be balanced on; or None."""
        return None

    def forward_context(self, model: nn.Module, batch: Any) -> AbstractContextManager[None]:
        """Encloses `loss` and `evaluate`, so that a setting such as a document mask holds in the user's own too."""
        return nullcontext()

    def write_evaluation_files(self, run: Callable[[Any, Any], Any], sums: dict[str, Tensor], folder: Path) -> None:  # noqa: B027
        """`run(function, batch)` gives `function(model, batch)` on the device."""

    def closing_sample(self, weights: Mapping[str, Tensor]) -> str | None:
        """Something that the model has made, for the end of the job."""
        return None


def tensor_bytes(batch: Any) -> bytes:
    """Returns the values of a batch's tensors in fp32, for a digest. Checkpoints rely on the result."""
    tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
    return b"".join(tensor.float().contiguous().numpy().tobytes() for tensor in tensors)


def overrides(task: Task, method: str) -> bool:
    """Whether that method is the user's own code."""
    return not getattr(getattr(task, method), "__module__", "").startswith("raynpu.")


def has_own_data_code(task: Task) -> bool:
    """Whether samples or batches come from the user's code, which may draw from the global generators."""
    return overrides(task, "dataset") or overrides(task, "collate")


def samples_of(task: Task, split: str) -> Samples | None:
    """Every split in every process gets the same seed, so that a random split is the same in all of them."""
    with seeded(DATA_SEED):
        return task.dataset(split)


def count_samples(task: Task, split: str) -> int:
    samples = samples_of(task, split)
    return 0 if samples is None else len(samples)


def has_evaluation(task: Task) -> bool:
    return bool(task.benchmarks) or samples_of(task, task.config.eval.split) is not None


def fingerprint_of(task: Task) -> str:
    with seeded(DATA_SEED):
        return task.fingerprint()


def is_blind(task: Task, metrics: Mapping[str, float] | None) -> bool:
    """Whether an evaluation could not see some class, so that the worst model may score best."""
    return bool((metrics or {}).get(f"{task.config.eval.split}/{UNSEEN}"))


def score_of(task: Task, metrics: Mapping[str, float] | None) -> float | None:
    """The metric that picks the best checkpoint, signed so that lower is better."""
    value = (metrics or {}).get(f"{task.config.eval.split}/{task.best_metric}", math.nan)
    if not math.isfinite(value) or is_blind(task, metrics):
        return None
    return -value if task.higher_is_better else value
