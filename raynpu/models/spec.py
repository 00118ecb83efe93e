"""The interface through which raynpu builds, initializes, costs, parallelizes and exports a model."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Container, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from raynpu.accelerators.base import Accelerator
from raynpu.config.schema import Config
from raynpu.config.settings import with_settings
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.order import derive_seed
from raynpu.data.seeding import seeded
from raynpu.distributed.meta_init import materialize, move_to_meta
from raynpu.errors import InputError, RaynpuError
from raynpu.kernels.interface import Kernels
from raynpu.models.division import ParallelPlan
from raynpu.models.export_dtype import cast_model_for_export
from raynpu.models.freezing import check_still_frozen, freeze
from raynpu.models.lora import layers as lora_layers
from raynpu.models.lora.mixture import MixtureParts
from raynpu.models.lora.schema import LoraConfig
from raynpu.models.micro_batch_effects import micro_batch_effects
from raynpu.models.routing import Routing
from raynpu.optim.base import Role


@dataclass(frozen=True)
class SampleCost:
    """The tokens, FLOPs and activations of training on one sample, as far as they are known."""

    tokens: int | None = None
    flops: float | None = None
    layers: int = 0
    # Values in a layer's input, those that it keeps for the backward pass, and the part of these that is divided
    # under tensor parallelism.
    layer_input: int = 0
    layer_kept: int = 0
    layer_divided: int = 0
    # Values in the logits, which exist whole without `engine.fused_ops`.
    logits: int = 0
    # The part of `flops` that is the forward pass, which recomputing repeats.
    forward_flops: float = 0


class ModelSpec:
    """What raynpu needs to know about a kind of model. This default takes any module."""

    # Whether batches have their channels last, so that convolutions are faster with their weights laid out so too.
    channels_last = False
    # Whether `build_model` overrides that of one of raynpu's tasks.
    _is_overridden = False
    # Only `adapted_meta_model` and `add_adapters` give a model with adapters. The other methods build the plain one.
    lora: LoraConfig | None = None

    def __init__(
        self, config: Config, build: Callable[[], nn.Module], blocks: Callable[[nn.Module], list[nn.Module]]
    ) -> None:
        """`build` and `blocks` are the task's `build_model` and `blocks`."""
        self.config = config
        self._build = build
        self.blocks = blocks

    # Building

    @cached_property
    def meta_model(self) -> Any:
        """The model on the meta device, to count parameters and compare shapes."""
        return self._build_meta_model()

    @cached_property
    def adapted_meta_model(self) -> Any:
        """The model on the meta device as it trains: with `train.freeze` applied, and with any LoRA adapters."""
        return self._new_adapted_meta_model() if self.lora or self.config.train.freeze else self.meta_model

    def _new_adapted_meta_model(self) -> nn.Module:
        model = self._build_meta_model()
        self.add_adapters(model, {})
        return model

    def _build_meta_model(self) -> nn.Module:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
            try:
                with torch.device("meta"):
                    return self._build_unloaded()
            except RaynpuError:
                raise
            except Exception:
                # It needs real values, as `from_pretrained` does. A mistake in it is raised again below.
                pass
        return move_to_meta(self._build_unloaded())

    def start(
        self, needs_pretrained: bool = True, stock_weights: Mapping[str, Tensor] | None = None
    ) -> tuple[nn.Module, Mapping[str, Tensor]]:
        """Returns a new model and its initial weights. Parameters may be on the meta device until they are sharded.

        `needs_pretrained` is false where other weights will replace the initial ones. With a `stock_model`,
        `stock_weights` are the weights that the user's `build_model` finds in it.
        """
        model = self._build() if needs_pretrained else self._build_unloaded()
        return model, {name: parameter.detach() for name, parameter in model.named_parameters()}

    def add_adapters(self, model: nn.Module, initial: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Applies `train.freeze` and LoRA to the model from `start`. Returns the initial weights by their new names."""
        frozen = freeze(model, self.config.train.freeze)
        if self.lora is None:
            return initial
        lora_layers.add_adapters(model, self.blocks(model), self.lora, self._mixture_parts(model))
        check_still_frozen(frozen)
        return lora_layers.first_weights(model, initial, self.config.run.seed)

    def _mixture_parts(self, model: nn.Module) -> MixtureParts:
        """Readies a mixture's experts for adapters, and returns their stacks and the routers."""
        return MixtureParts()

    def restore(self, weights: Mapping[str, Tensor]) -> nn.Module:
        """Returns the model with these weights, on the CPU and in evaluation mode."""
        with seeded(self.seed):
            model = self._build_unloaded()
        self.check_complete(model, weights)
        model.load_state_dict(weights, strict=False)
        return model.eval()

    @property
    def seed(self) -> int:
        """The seed for `build_model`, which may draw tensors that no checkpoint holds."""
        return derive_seed("weights", self.config.run.seed)

    def set_training_mode(self, model: nn.Module) -> None:
        """Calls `model.train()`, except on frozen modules, such as a teacher, that the user has set to `eval()`.

        The exception holds only for a subclass of raynpu's tasks that overrides `build_model`.
        """
        kept = [module for module in model.modules() if self._is_overridden and _is_frozen_for_inference(module)]
        model.train()
        for module in kept:
            module.eval()

    def trial_model(self) -> nn.Module:
        """Returns a whole model on the CPU, with initial weights, for the driver to try the task on."""
        model, initial = self.start(needs_pretrained=False)
        for name, parameter in model.named_parameters():
            if parameter.is_meta:
                materialize(parameter, initial[name])
        return model.eval()

    def _build_unloaded(self) -> nn.Module:
        """Builds the model for a caller that has no use for pretrained weights."""
        return self._build()

    def stock_model(self) -> nn.Module | None:
        """Returns, on the meta device, the model that the user's `build_model` gets from `super()`, if any."""
        return None

    def describe_transfer(
        self, stored: Mapping[str, tuple[int, ...]], classes: list[str] | None, is_of_stock: bool
    ) -> str | None:
        """Describes how `transferred` adapts a SOURCE with these shapes and classes. None if it must fit as it is."""
        return None

    def transferred(self, weights: Mapping[str, Tensor], classes: list[str] | None) -> Mapping[str, Tensor]:
        """Returns a SOURCE's weights, adapted to the stock model."""
        return weights

    # Checking

    def lacking(self, model: nn.Module, weights: Container[str]) -> list[str]:
        """Returns the names of the parameters that the model needs and that `weights` lacks."""
        return [name for name, _ in model.named_parameters() if name not in weights]

    def check_complete(self, model: nn.Module, weights: Container[str]) -> None:
        if lacking := self.lacking(model, weights):
            raise InputError(f"The weights do not fit the model of task={self.config.task}: they have no {lacking[0]}.")

    def patched_code(self, model: nn.Module) -> list[str]:
        """Returns what the user has monkey-patched in the model's library, in this process."""
        return []

    def check_model(self) -> None:
        """Refuses a model that would give a wrong result."""

    def check_batches(self, layout: BatchLayout) -> None:
        """Refuses micro-batches that the model cannot train on."""

    def micro_batch_effect(self) -> str | None:
        """Describes a part of the model whose results depend on the micro-batch's size, if there is one."""
        model = self._build_meta_model()
        # In the order of training, where the mode does not reach the adapters' dropout.
        self.set_training_mode(model)
        self.add_adapters(model, {})
        return next(micro_batch_effects(model, self._keeps_statistics), None)

    def _keeps_statistics(self, norm_name: str) -> bool:
        """Returns whether that BatchNorm ignores its batch even in training mode."""
        return False

    def recomputes(self, share: bool | float) -> bool:
        """Returns whether the model takes this value of `engine.activation_checkpointing`."""
        spec = copy.copy(self)
        spec.config = with_settings(self.config, {"engine.activation_checkpointing": share})
        try:
            spec.checkpoint_activations(self._new_adapted_meta_model())
        except InputError:
            return False
        return True

    def architecture(self) -> dict[str, Any]:
        """Returns the settings that change what the weights mean without changing their shapes."""
        return {}

    def pinned(self, config: Config) -> Config:
        """Returns the config with the exact version of any published weights that a new model is built on."""
        return config

    def sample_cost(self, seq_len: int | None = None) -> SampleCost:
        return SampleCost()

    # Optimizing

    def roles(self, model: nn.Module) -> dict[str, Role]:
        """Returns each parameter's learning rate factor, and whether it is a matrix between hidden layers."""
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

    # Transforming, for `parallel.apply`

    def wanted_kernels(self, model: nn.Module) -> set[str]:
        """Returns the names of the fused operators that `apply_kernels` could use in this model."""
        return set()

    def apply_kernels(self, model: nn.Module, kernels: Kernels, undo: ExitStack) -> list[str]:
        """Swaps in faster code that gives the same results. Returns the names of the fused operators to report."""
        return []

    def castable_weights(self, model: nn.Module) -> list[nn.Parameter]:
        """Returns the frozen weights that autocast would cast at every use, and that may be stored in its dtype."""
        # The user's code may unfreeze one, or use it outside autocast.
        if self.lora is None or self._is_overridden or self.config.callbacks:
            return []
        return lora_layers.frozen_matrices(model)

    def routing(self, model: nn.Module, accelerator: Accelerator) -> Routing | None:
        """Prepares the routers and experts of a mixture of experts. Returns None for any other model."""
        return None

    @property
    def division(self) -> ParallelPlan:
        return ParallelPlan(self.config)

    def checkpoint_activations(self, model: nn.Module) -> None:
        raise InputError(f"engine.activation_checkpointing is not supported by task={self.config.task}.")

    def compile(self, model: nn.Module, backend: str) -> None:
        if self.config.engine.name != "fsdp":
            model.compile(backend=backend)
            return
        # FSDP's hooks stay outside each graph. A single layer, such as an embedding, has nothing to fuse.
        for block in [block for block in self.blocks(model) if list(block.children())] or [model]:
            block.forward = torch.compile(block.forward, backend=backend)

    # Exporting

    @property
    def mlflow_loader(self) -> str | None:
        """The module whose `_load_pyfunc` serves an exported folder through `mlflow.pyfunc`."""
        return None

    def export(self, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype = torch.float32) -> None:
        """Writes the model in the form that its own library loads."""
        safetensors.torch.save_model(
            cast_model_for_export(self.restore(weights), dtype), str(folder / "model.safetensors")
        )

    def pretrained_weights(self, source: str, of_stock: bool = False) -> Mapping[str, Tensor]:
        """Returns an export's weights, by their names in the model or, with `of_stock`, in `stock_model`."""
        stored = safetensors.torch.load_file(Path(source, "model.safetensors"))
        model = self.stock_model() if of_stock else self.meta_model
        assert model is not None
        # A tied weight is stored under one of its names, and need not be under the first.
        names = dict(model.named_parameters(remove_duplicate=False))
        values = {parameter: stored[name] for name, parameter in names.items() if name in stored}
        return stored | {name: values[parameter] for name, parameter in names.items() if parameter in values}


def _is_frozen_for_inference(module: nn.Module) -> bool:
    parameters = list(module.parameters())
    return not module.training and bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
