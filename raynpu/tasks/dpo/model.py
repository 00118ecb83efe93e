"""How a causal language model that trains on pairs differs from one that predicts the next token."""

from dataclasses import replace

from torch import nn
from transformers import PreTrainedConfig

from raynpu.errors import InputError
from raynpu.models.causal_lm.parallel.division import CausalLmParallelPlan
from raynpu.models.causal_lm.spec import CausalLmSpec
from raynpu.models.division import ParallelPlan
from raynpu.models.spec import SampleCost

# The names under which transformers' modules keep the rate of a random change to their values.
_NOISE = ("dropout", "layerdrop", "jitter_noise")
# PhiMoE's router uses this in evaluation too. Only in training mode does it draw its experts at random.
_ROUTER_THRESHOLD = "router_jitter_noise"


class PairModelSpec(CausalLmSpec):
    """Counts two rows for a sample, trains without dropout, and refuses a pipeline."""

    def sample_cost(self, seq_len: int | None = None) -> SampleCost:
        row = super().sample_cost(seq_len)
        return replace(
            row,
            tokens=row.tokens and 2 * row.tokens,
            flops=row.flops and 2 * row.flops,
            forward_flops=2 * row.forward_flops,
            layer_input=2 * row.layer_input,
            layer_kept=2 * row.layer_kept,
            layer_divided=2 * row.layer_divided,
            logits=2 * row.logits,
        )

    def set_training_mode(self, model: nn.Module) -> None:
        """Also switches the model's dropout off, whose noise would count as a difference from the reference."""
        super().set_training_mode(model)
        for name, module in model.named_modules():
            # `model.lora.dropout` is the user's own choice.
            if "lora_" in name:
                continue
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            if hasattr(module, _ROUTER_THRESHOLD):
                module.eval()
            _zero_rates(module)
            # Some families read a rate from their config in each call. An export has a config of its own.
            if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
                _zero_rates(config)

    @property
    def division(self) -> ParallelPlan:
        return _PairParallelPlan(self.config, lambda: self.meta_model, lambda: self._changed_modules)


def _zero_rates(owner: object) -> None:
    for name, value in list(vars(owner).items()):
        if isinstance(value, float) and name != _ROUTER_THRESHOLD and any(word in name for word in _NOISE):
            setattr(owner, name, 0.0)


class _PairParallelPlan(CausalLmParallelPlan):
    def check(self) -> None:
        if (stages := self._engine.pipeline_parallel) > 1:
            raise InputError(
                f"engine.pipeline_parallel={stages} passes only the next-token loss between its stages, and "
                f"task={self._config.task} has another. Set engine.pipeline_parallel=1; FSDP shards the layers too."
            )
        super().check()

    @property
    def _may_divide_vocabulary(self) -> bool:
        """False, since an output layer that is sharded by vocabulary has no gradient for each token's loss."""
        return False
