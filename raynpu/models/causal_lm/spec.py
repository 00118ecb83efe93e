"""The spec of a causal language model: a transformers family, plus any changes by the user's `build_model`."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from raynpu.accelerators.base import Accelerator
from raynpu.config.phases import longest_context
from raynpu.config.schema import Config
from raynpu.data.batch_layout import BatchLayout
from raynpu.data.seeding import seeded
from raynpu.data.text.chat.template import ChatTemplate
from raynpu.data.text.tokenizing.tokenizer import Tokenizer
from raynpu.distributed.meta_init import materialize, meta_init
from raynpu.errors import InputError
from raynpu.kernels import chunked_loss
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm import added_rows, families, initialization, recompute, routers, transformers_private
from raynpu.models.causal_lm.checks import patches
from raynpu.models.causal_lm.checks.causality import check_causal
from raynpu.models.causal_lm.checks.isolation import check_isolation, packing_fault
from raynpu.models.causal_lm.cost import layer_configs, sample_cost
from raynpu.models.causal_lm.fused.apply_kernels import apply_kernels, skip_hub_kernel_routing, wanted_kernels
from raynpu.models.causal_lm.fused.loss_head import loss_head_of
from raynpu.models.causal_lm.hf import export, pretrained
from raynpu.models.causal_lm.hf.untrained import Untrained, untrained_parts
from raynpu.models.causal_lm.parallel.division import CausalLmParallelPlan
from raynpu.models.changes import changed_modules
from raynpu.models.deferred_init import DeferredInit
from raynpu.models.division import ParallelPlan
from raynpu.models.lora import layers as lora_layers
from raynpu.models.lora.mixture import MixtureParts
from raynpu.models.routing import Routing
from raynpu.models.spec import ModelSpec, SampleCost

_ARCHITECTURE = ("num_attention_heads", "num_key_value_heads", "use_parallel_residual", "tie_word_embeddings")


class CausalLmSpec(ModelSpec):
    """Builds, checks, transforms and exports a causal language model.

    For a module that is not from transformers, methods that need transformers fall back on those of `ModelSpec`.
    """

    def __init__(
        self,
        config: Config,
        build: Callable[[], nn.Module],
        blocks: Callable[[nn.Module], list[nn.Module]],
        tokenizer: Tokenizer,
        is_overridden: bool,
    ) -> None:
        super().__init__(config, build, blocks)
        self._tokenizer = tokenizer
        self._is_overridden = is_overridden
        self.lora = config.model.lora
        self.model_config = families.transformers_config(config.model, tokenizer, longest_context(config))
        self._generation = families.generation_config(config.model)
        # Set while `start` runs the user's `build_model`.
        self._deferred: DeferredInit | None = None
        self._stock_weights: Mapping[str, Tensor] | None = None
        self._has_built_stock = False

    def build_stock(self) -> nn.Module:
        """Builds the unchanged model that the config describes, for the task's `build_model`."""
        self._has_built_stock = True
        if torch.get_default_device().type == "meta":
            return self._stock_meta_model()
        model, initial = self._start_stock()
        if self._stock_weights is not None:
            initial = self._stock_weights
            _copy_buffers(model, initial)
        if self._deferred is not None:
            self._deferred.defer(model, initial)
        else:
            for name, parameter in model.named_parameters():
                materialize(parameter, initial[name])
        return model

    def start(
        self, needs_pretrained: bool = True, stock_weights: Mapping[str, Tensor] | None = None
    ) -> tuple[nn.Module, Mapping[str, Tensor]]:
        if not self._is_overridden:
            model, initial = self._start_stock()
            if stock_weights is None:
                return model, initial
            _copy_buffers(model, stock_weights)
            return model, stock_weights
        self._deferred = deferred = DeferredInit()
        self._stock_weights = stock_weights
        try:
            with deferred:
                model = self._build()
        finally:
            self._deferred = self._stock_weights = None
        return model, deferred.first_weights(model)

    def _build_unloaded(self) -> nn.Module:
        # A `build_model` that needs real values still does not need those of the stock model.
        is_on_meta = torch.get_default_device().type == "meta"
        return self._build() if is_on_meta else self.start()[0]

    def restore(self, weights: Mapping[str, Tensor]) -> nn.Module:
        with seeded(self.seed):
            model = self.start()[0].float()
        self.check_complete(model, weights)
        for name, parameter in model.named_parameters():
            materialize(parameter, weights[name].float())
        _copy_buffers(model, weights)
        return model.eval()

    def stock_model(self) -> nn.Module | None:
        _ = self.meta_model
        return self._stock_meta_model() if self._is_overridden and self._has_built_stock else None

    def describe_transfer(
        self, stored: Mapping[str, tuple[int, ...]], classes: list[str] | None, is_of_stock: bool
    ) -> str | None:
        model = self._stock_meta_model()
        wanted = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name in stored}
        grows = added_rows.lacks_only_rows(stored, wanted, self.model_config.vocab_size, self._tokenizer.size)
        return (
            "each added token starts as the mean of the others" if grows and not self.lacking(model, stored) else None
        )

    def transferred(self, weights: Mapping[str, Tensor], classes: list[str] | None) -> Mapping[str, Tensor]:
        return added_rows.with_added_rows(weights, self._stock_meta_model())

    def patched_code(self, model: nn.Module) -> list[str]:
        return patches.patched_code(model)

    def _start_stock(self) -> tuple[nn.Module, Mapping[str, Tensor]]:
        """Returns the unchanged model with parameters on the meta device, and its initial weights."""
        options = self.config.model
        seed = self.config.run.seed
        model = self._without_weights(self.model_config)
        if families.is_registered_by_user(model):
            return model, initialization.weights_by_construction(
                lambda: self._construct(self.model_config), model, options, seed
            )
        return model, initialization.initial_weights(self._without_weights(self.model_config), options, seed)

    def _construct(self, model_config: PreTrainedConfig) -> PreTrainedModel:
        config = copy.deepcopy(model_config)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def _without_weights(self, model_config: PreTrainedConfig) -> PreTrainedModel:
        with meta_init(), transformers_private.no_init_weights():
            model = self._construct(model_config)
        model.tie_weights()
        if self._generation:
            model.generation_config = copy.deepcopy(self._generation)
        return model

    def _stock_meta_model(self) -> PreTrainedModel:
        try:
            with torch.device("meta"):
                model = self._without_weights(self.model_config)
            families.check_rotary_width(model, layer_configs(self.model_config)[0])
        except (ValueError, TypeError, KeyError, RuntimeError, AssertionError) as error:
            raise InputError(f"model.config does not build a {self.config.model.family}: {error!r}") from None
        initialization.check_output_layers(model, self.config.model)
        return model

    @property
    def _is_from_transformers(self) -> bool:
        return isinstance(self.meta_model, PreTrainedModel)

    @cached_property
    def _changed_modules(self) -> list[str]:
        """The names of the modules, or of patched code, that transformers would not rebuild from the model's config."""
        if (patched := self.patched_code(self.meta_model)) or not self._is_overridden:
            return patched
        with seeded(self.seed):
            model = self.start()[0]
        if not isinstance(model, PreTrainedModel) or not families.is_causal_lm(type(model.config)):
            return [name for name, _ in model.named_modules()]
        if patches.has_own_attention(model):
            return [f"{model.base_model_prefix}.layers' attention"]
        return changed_modules(model, self._without_weights(model.config))

    def check_batches(self, layout: BatchLayout) -> None:
        layerdrop = getattr(getattr(self.meta_model, "config", None), "layerdrop", 0)
        if layerdrop and layout.workers > 1 and not self.config.engine.is_ddp:
            raise InputError(
                f"model.config.layerdrop={layerdrop} has each worker skip other layers, which "
                f"{self.config.engine.label} cannot follow. Set engine.name=ddp."
            )

    @cached_property
    def packing_fault(self) -> str | None:
        """Why the documents of a row would meet in this model, or None if they stay apart."""
        return packing_fault(self.meta_model, self.restore, self._tokenizer.size)

    def check_model(self) -> None:
        table = self.meta_model.get_input_embeddings() if self._is_overridden and self._is_from_transformers else None
        if isinstance(table, nn.Embedding) and table.num_embeddings < self._tokenizer.size:
            raise InputError(
                f"The model of task={self.config.task} has {table.num_embeddings:,} embeddings, and "
                f"data.tokenizer={self.config.data.tokenizer} has {self._tokenizer.size:,} tokens."
            )
        if warning := routers.check(self.meta_model, self.config.model):
            logging.getLogger("raynpu").warning(warning)
        check_causal(self.meta_model, self.restore, self.config.data.seq_len, self._tokenizer.size)
        if self.config.data.isolates_documents:
            check_isolation(self.meta_model, self.packing_fault, longest_context(self.config))
        if longest_context(self.config) > self.config.data.seq_len:
            families.check_lengthening(self.config.model, self.model_config)

    @property
    def division(self) -> ParallelPlan:
        return CausalLmParallelPlan(self.config, lambda: self.meta_model, lambda: self._changed_modules)

    def routing(self, model: nn.Module, accelerator: Accelerator) -> Routing | None:
        return routers.routing_of(model, self.config.model, accelerator)

    def _mixture_parts(self, model: nn.Module) -> MixtureParts:
        return routers.parts_for_lora(model)

    def architecture(self) -> dict[str, Any]:
        adapters = self.lora.identity() if self.lora else {}
        if not self._is_from_transformers:
            return adapters
        config = self.meta_model.config if self._is_overridden else self.model_config
        first = layer_configs(config)[0]
        fields = {f"model.config.{name}": getattr(first, name, None) for name in _ARCHITECTURE}
        return {"model.family": self.config.model.family} | fields | adapters

    def sample_cost(self, seq_len: int | None = None) -> SampleCost:
        tokens = seq_len or self.config.data.seq_len
        return sample_cost(self.adapted_meta_model, tokens) if self._is_from_transformers else SampleCost(tokens)

    def _output_layers(self, model: nn.Module) -> list[nn.Module]:
        head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
        return [] if head is None else [head]

    def wanted_kernels(self, model: nn.Module) -> set[str]:
        return wanted_kernels(model) if isinstance(model, PreTrainedModel) else set()

    def apply_kernels(self, model: nn.Module, kernels: Kernels, undo: ExitStack) -> list[str]:
        if self.lora:
            lora_layers.apply_kernels(model)
        if not isinstance(model, PreTrainedModel):
            return []
        return apply_kernels(model, kernels, undo, self.config.data.isolates_documents)

    def checkpoint_activations(self, model: nn.Module) -> None:
        if self.config.engine.activation_checkpointing == "selective":
            recompute.recompute_feed_forward(model)
        elif self.config.engine.activation_checkpointing is True:
            recompute.recompute_layers(model)
        else:
            recompute.recompute_share(model, self.config.engine)

    def compile(self, model: PreTrainedModel, backend: str) -> None:
        if not self._is_overridden:
            skip_hub_kernel_routing(model)
        if self.config.engine.name == "fsdp" or not isinstance(model, PreTrainedModel):
            super().compile(model, backend)
        else:
            model.base_model.compile(backend=backend)
        if (head := loss_head_of(model)) and head.row_loss is chunked_loss.plain_row_loss:
            head.row_loss = torch.compile(chunked_loss.fusable_row_loss, backend=backend, dynamic=False)

    @property
    def mlflow_loader(self) -> str | None:
        return None if self._changed_modules else "raynpu.tasks.lm.generation"

    def export(
        self,
        weights: Mapping[str, Tensor],
        folder: Path,
        dtype: torch.dtype = torch.float32,
        untrained: Untrained | None = None,
    ) -> None:
        """Writes the model as transformers loads it. With `untrained`, it has the architecture of its source."""
        if untrained and self._changed_modules:
            logging.getLogger("raynpu").warning(
                "The export of a changed model lacks the %d tensors of its source that did not train, such as %s.",
                len(untrained.tensors),
                next(iter(untrained.tensors), "none"),
            )
            untrained = None
        if self._is_from_transformers:
            export.save(self.meta_model, weights, folder, dtype, bool(self._changed_modules), untrained)
            if self.config.data.format == "chat":
                export.add_stop_tokens(folder, ChatTemplate(self._tokenizer))
        else:
            super().export(weights, folder, dtype)
        export.add_tokenizer(folder, self._tokenizer, is_chat=self.config.data.format == "chat")
        if self._changed_modules and self._is_from_transformers:
            logging.getLogger("raynpu").warning(
                "task=%s has changed %s, which transformers cannot rebuild, so AutoModel refuses the export. "
                "Open it with raynpu and that task, or load its weights into the model that `build_model` gives.",
                self.config.task,
                self._changed_modules[0] or "the model's class",
            )

    def untrained_parts(self, source: str) -> Untrained | None:
        """Returns what a Hugging Face folder or name has beside this model's weights, or None if that is nothing."""
        stock = self.stock_model()
        model = self.meta_model if stock is None else stock
        if not isinstance(model, PreTrainedModel) or export.is_of_changed_model(source):
            return None
        return untrained_parts(source, model)

    def pretrained_weights(self, source: str, of_stock: bool = False) -> Mapping[str, Tensor]:
        if not of_stock and not self._is_from_transformers:
            return super().pretrained_weights(source)
        model = self._stock_meta_model() if of_stock else self.meta_model
        if export.is_of_changed_model(source):
            return pretrained.weights_as_named(source, model)
        is_stock = of_stock or not self._is_overridden
        if is_stock and (smaller := added_rows.config_before_adding(source, self.model_config, self._tokenizer.size)):
            return added_rows.with_added_rows(pretrained.weights(source, self._without_weights(smaller)), model)
        return pretrained.weights(source, model)


def _copy_buffers(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        buffer.copy_(weights.get(name, buffer))
