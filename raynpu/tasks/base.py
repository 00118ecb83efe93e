"""The contract between a task and the training loop."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.loader import Samples
from raynpu.errors import InputError
from raynpu.kernels.interface import Kernels
from raynpu.optim.optimizers import Role


@dataclass(frozen=True)
class SampleCost:
    """What training on one sample takes, as far as the task knows."""

    tokens: int | None = None
    flops: float | None = None
    layers: int = 0
    # Values in a layer's input, those that it keeps for the backward pass, and the part of these that is divided
    # under tensor parallelism.
    layer_input: int = 0
    layer_kept: int = 0
    layer_divided: int = 0

    def activations(self, recomputed: bool, tensor_parallel: int) -> float:
        layer = self.layer_kept - self.layer_divided * (1 - 1 / tensor_parallel)
        return self.layers * self.layer_input + layer if recomputed else self.layers * layer


class Task(ABC):
    """Define `build_model`, `dataset`, `count_targets` and `loss`. Everything else has a default."""

    # The types of the config's `model` and `data` sections, usually pydantic models.
    ModelConfig: ClassVar[Any] = dict[str, Any]
    DataConfig: ClassVar[Any] = dict[str, Any]
    # The metric of `summarize` that picks the best checkpoint.
    best_metric: ClassVar[str] = "loss"
    higher_is_better: ClassVar[bool] = False

    def __init__(self, config: Config[Any, Any]) -> None:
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
        samples = self.dataset("train") or ()
        digest = xxhash.xxh3_64()
        for index in range(0, len(samples), max(len(samples) // 8, 1)):
            for leaf in tree_leaves(self.collate([samples[index]])):
                if isinstance(leaf, Tensor):
                    digest.update(leaf.float().contiguous().numpy().tobytes())
        return f"{len(samples)} samples, {digest.hexdigest()}"

    # The rest serves raynpu's own tasks, and is no part of the public interface.

    # Whether an evaluation that is the best so far gets a checkpoint of its own.
    _saves_best: ClassVar[bool] = False
    # The module whose `_load_pyfunc` serves an exported folder through `mlflow.pyfunc`.
    _loader_module: ClassVar[str | None] = None
    # False when the model's first weights will be replaced, so that none need be fetched.
    _starts_fresh = True
    # Whether `_tuned` has a use for a device's fused operators.
    _uses_kernels: ClassVar[bool] = False
    # Whether batches have their channels last, so that convolutions are faster with their weights laid out so too.
    _channels_last: ClassVar[bool] = False
    # Takes a training sample and a seed of its position.
    _augment: Any = None

    def _check_data(self, splits: list[str]) -> None:  # noqa: B027
        """Find bad data before a device is taken. The driver alone calls this."""

    def _check_model(self, outline: nn.Module) -> None:  # noqa: B027
        """Refuse a model that would give a wrong result. The driver alone calls this."""

    def _data_files(self, splits: list[str]) -> list[str]:
        """The files that training goes on reading. A job stops when one changes."""
        return []

    def _data_digests(self) -> dict[str, str]:
        """For each source of training data, by its path, a digest that covers more of it than `fingerprint` does."""
        return {}

    def _data_keys(self) -> dict[str, str]:
        """What lets a rank find the data as it was when the job began."""
        return {}

    def _use_data_keys(self, keys: dict[str, str]) -> None:  # noqa: B027
        """A rank calls this before it opens any data."""

    def _check_layout(self, layout: BatchLayout) -> None:  # noqa: B027
        """Refuse micro-batches that the model cannot train on."""

    def _roles(self, model: nn.Module) -> dict[str, Role]:
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        ends = {parameter for module in [*tables, *self._output_layers(model)] for parameter in module.parameters()}
        return {
            # Three axes are a stack of experts, which is no single matrix.
            name: Role(self._rate_factor(name), parameter.ndim in (2, 4) and parameter not in ends)
            for name, parameter in model.named_parameters()
        }

    def _output_layers(self, model: nn.Module) -> list[nn.Module]:
        return []

    def _rate_factor(self, parameter_name: str) -> float:
        return 1.0

    def _score(self, metrics: dict[str, float] | None) -> float | None:
        """The deciding metric, signed so that lower is better."""
        value = (metrics or {}).get(f"{self.config.eval.split}/{self.best_metric}", math.nan)
        return (-value if self.higher_is_better else value) if math.isfinite(value) else None

    def _illustrate(self, run: Callable[[Any, Any], Any], sums: dict[str, Tensor], folder: Path) -> None:  # noqa: B027
        """Write files that show an evaluation. `run(function, batch)` gives `function(model, batch)` on the device."""

    def _start(self) -> tuple[nn.Module, Mapping[str, Tensor]]:
        """A new model and its first weights. Its parameters may be on the meta device, to be filled once sharded."""
        model = self.build_model()
        return model, {name: parameter.detach() for name, parameter in model.named_parameters()}

    def _tensor_parallel_degrees(self) -> list[int]:
        return [1]

    def _check_tensor_parallel(self) -> None:
        if self.config.engine.tensor_parallel > 1:
            raise InputError(f"engine.tensor_parallel must be 1: task={self.config.task} has no plan for it.")

    def _tensor_parallel_plan(self, model: nn.Module) -> dict[str, Any]:
        return {}

    def _outline(self) -> nn.Module:
        """The model without its values, to count and compare shapes."""
        with torch.device("meta"):
            return self.build_model()

    def _architecture(self) -> dict[str, Any]:
        """Settings that change what the weights mean without changing their shapes."""
        return {}

    def _sample_cost(self, outline: nn.Module) -> SampleCost:
        return SampleCost()

    def _checkpoint_activations(self, model: nn.Module) -> None:
        raise InputError(f"engine.activation_checkpointing is not supported by task={self.config.task}.")

    @contextmanager
    def _tuned(self, model: nn.Module, kernels: Kernels) -> Iterator[list[str]]:
        """Swap in faster code that gives the same results, while the model is in use. Yields the kernels taken."""
        yield []

    def _compile(self, model: nn.Module, backend: str) -> None:
        model.compile(backend=backend)

    def _restore(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """The trained model on the CPU, ready to be used."""
        self._starts_fresh = False
        model = self.build_model()
        model.load_state_dict(weights, strict=False)
        return model.eval()

    def _export(self, weights: Mapping[str, Tensor], folder: Path) -> None:
        """Write the model in the form that its own library loads."""
        safetensors.torch.save_model(self._restore(weights), str(folder / "model.safetensors"))

    def _keep_with_run(self, folder: Path) -> None:  # noqa: B027
        """Write the files that the run's checkpoints cannot be used without."""

    def _sample(self, weights: Mapping[str, Tensor]) -> str | None:
        """Something that the model has made, for the end of the job."""
        return None

    @classmethod
    def _pretrained_config(cls, source: str) -> dict[str, Any]:
        """The config layer for a model that raynpu did not write."""
        raise InputError(f"{source} was not written by raynpu.")

    def _pretrained_weights(self, source: str) -> Mapping[str, Tensor]:
        return safetensors.torch.load_file(Path(source, "model.safetensors"))
