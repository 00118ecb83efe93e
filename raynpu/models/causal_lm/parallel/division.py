"""Checks and applies tensor, context, expert and pipeline parallelism for a transformers model."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from raynpu.config.schema import Config
from raynpu.distributed.stage_links import StageLinks
from raynpu.errors import InputError
from raynpu.kernels.interface import Kernels
from raynpu.models.anatomy import Anatomy
from raynpu.models.causal_lm import families, transformers_private
from raynpu.models.causal_lm.checks import patches
from raynpu.models.causal_lm.expert_exchange import ExpertExchange
from raynpu.models.causal_lm.fused import attention, experts, linear_attention
from raynpu.models.causal_lm.fused.apply_kernels import is_known_family
from raynpu.models.causal_lm.fused.loss_head import loss_head_of
from raynpu.models.causal_lm.parallel import plans
from raynpu.models.causal_lm.parallel.anatomy import anatomy_of
from raynpu.models.causal_lm.parallel.layer_loop import LayerLoop
from raynpu.models.causal_lm.parallel.stage import ModelStage
from raynpu.models.division import HookAgreement, ParallelPlan, Stage
from raynpu.plugins import is_import_path

_WITH_KNOWN_LAYERS = "gpt_neox, llama, mistral, qwen2, qwen3, gemma3_text, qwen3_moe, mixtral and deepseek_v3"


class CausalLmParallelPlan(ParallelPlan):
    def __init__(
        self, config: Config, meta_model: Callable[[], nn.Module], changed_modules: Callable[[], list[str]]
    ) -> None:
        super().__init__(config)
        self._meta_model = meta_model
        self._changed_modules = changed_modules

    @property
    def _model(self) -> PreTrainedModel:
        """The model on the meta device. It is built on demand, since that runs the user's `build_model` once more."""
        return self._meta_model()

    def check(self) -> None:
        checks = {
            "tensor_parallel": self._check_tensors,
            "context_parallel": self._check_context,
            "expert_parallel": self._check_experts,
            "pipeline_parallel": self._check_pipeline,
        }
        for name, degree in self._engine.degrees.items():
            checks[name](f"engine.{name}={degree}")

    @property
    def has_partial_gradients(self) -> bool:
        return isinstance(self._model, PreTrainedModel) and plans.has_sequence_parallelism(self._model.config)

    def tensor_parallel_degrees(self) -> list[int]:
        return [1] if self._changed_layer() else plans.degrees(self._model.config)

    def anatomy(self) -> Anatomy | None:
        if self._changed_layer() or not hasattr(self._model.base_model, "layers"):
            return None
        if not is_known_family(self._model) and not experts.stock_modules(self._model):
            return None
        return anatomy_of(self._model, self.has_partial_gradients, self._may_divide_vocabulary)

    def hook_agreement(self, model: PreTrainedModel) -> HookAgreement:
        loop = vars(model.base_model).get("layer_loop") if isinstance(model, PreTrainedModel) else None
        return loop.hooks if loop else HookAgreement()

    def expert_modules(self, model: nn.Module) -> list[nn.Module]:
        return [forward.experts for forward in experts.grouped_forwards(model)]

    def apply_tensor_parallel(self, model: nn.Module, mesh: DeviceMesh) -> None:
        plans.apply_tensor_parallel(model, mesh)
        if self._may_divide_vocabulary and self._model.config.vocab_size % mesh.size() == 0 and loss_head_of(model):
            from raynpu.models.causal_lm.parallel import vocabulary_parallel

            vocabulary_parallel.divide(model, mesh)

    def apply_expert_parallel(self, model: nn.Module, group: ProcessGroup) -> None:
        experts.divide(model, ExpertExchange(group, self._engine.overlap_experts))

    def apply_context_parallel(self, model: PreTrainedModel, group: ProcessGroup) -> None:
        # The all-to-all is part of raynpu's attention function, which `engine.fused_ops=false` has left out.
        if not attention.takes_documents(model.base_model):
            attention.skip_needless_masks(model, Kernels())
        LayerLoop.of(model).context = group

    def apply_pipeline_parallel(self, model: nn.Module, links: StageLinks, dtype: torch.dtype) -> Stage:
        anatomy = self.anatomy()
        assert anatomy is not None
        LayerLoop.of(model).stage = stage = ModelStage(model, anatomy.chunk_sizes(self._engine), links, dtype)
        return stage

    @property
    def _may_divide_vocabulary(self) -> bool:
        """Whether to shard the vocabulary. Not for the user's own task, which may read the whole output weight."""
        return self.has_partial_gradients and self._engine.fused_ops and not is_import_path(self._config.task)

    def _check_tensors(self, setting: str) -> None:
        self._refuse_change(setting, self._changed_layer())
        plans.check_degree(self._model.config, self._engine.tensor_parallel)

    def _check_context(self, setting: str) -> None:
        self._refuse_change(setting, self._changed_layer())
        self._check_layers_are_known(setting)
        if linear_attention.delta_layers(self._model):
            raise InputError(
                f"{setting} cannot divide linear attention, whose state runs through the whole sequence. "
                "Set engine.context_parallel=1."
            )
        config = self._model.config
        tensor_parallel = self._engine.tensor_parallel
        is_sdpa = transformers_private.attention_implementation(config) == "sdpa"
        if not is_sdpa or not attention.is_stock_attention(self._model.base_model):
            raise InputError(f"{setting} needs attention that takes no mask, and this model's needs one.")
        if config.num_attention_heads % (self._engine.context_parallel * tensor_parallel):
            beside = f" times engine.tensor_parallel={tensor_parallel}" if tensor_parallel > 1 else ""
            raise InputError(
                f"{setting}{beside} does not divide model.config.num_attention_heads={config.num_attention_heads}. "
                "Each worker attends over the whole sequence, with its own heads."
            )

    def _check_experts(self, setting: str) -> None:
        stacks = experts.expert_stacks(self._model)
        modules = experts.stock_modules(self._model).values()
        if not stacks:
            raise InputError(f"{setting}: this model has no stacks of experts to divide.")
        divisible = {weight for module in modules for weight in module.parameters()}
        if not divisible.issuperset(stacks) or not all(map(experts.has_only_stacks, modules)):
            raise InputError(f"{setting} divides only the unchanged experts of transformers' experts interface.")
        if uneven := next((len(stack) for stack in stacks if len(stack) % self._engine.expert_parallel), None):
            raise InputError(f"{setting} does not divide the {uneven} experts of a layer.")

    def _check_pipeline(self, setting: str) -> None:
        changed = self._changed_layer() or next((name or "the model" for name in self._changed_modules()), None)
        self._refuse_change(setting, changed)
        self._check_layers_are_known(setting)
        engine = self._engine
        layers = len(self._model.base_model.layers)
        if layers < (chunks := engine.pipeline_parallel * engine.pipeline_chunks):
            raise InputError(
                f"{setting} with engine.pipeline_chunks={engine.pipeline_chunks} needs at least {chunks} layers, "
                f"and the model has {layers}."
            )
        if engine.pipeline_layers and (stated := sum(engine.pipeline_layers)) != layers:
            raise InputError(f"engine.pipeline_layers adds up to {stated}, and the model has {layers} layers.")

    def _check_layers_are_known(self, setting: str) -> None:
        if not is_known_family(self._model) or not hasattr(self._model.base_model, "layers"):
            raise InputError(f"{setting} works for {_WITH_KNOWN_LAYERS}, and not for {self._model.config.model_type}.")

    def _refuse_change(self, setting: str, changed: str | None) -> None:
        if changed:
            raise InputError(
                f"{setting} has a plan for transformers' own layers only, and task={self._config.task} has changed "
                f"{changed}. Set {setting.partition('=')[0]}=1."
            )

    def _changed_layer(self) -> str | None:
        """Returns the name of a layer, or of patched code, that the user has changed, or None."""
        if not isinstance(self._model, PreTrainedModel) or families.is_registered_by_user(self._model.base_model):
            return "the model"
        if patched := patches.patched_code(self._model):
            return patched[0]
        layers = f"{self._model.base_model_prefix}.layers"
        return next((name for name in self._changed_modules() if name.startswith(layers)), None)
