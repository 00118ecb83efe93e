"""The `model` section of `task: lm`."""

from typing import Any, Literal

from pydantic import NonNegativeFloat

from raynpu.config.section import Section, changeable, fixed
from raynpu.models.lora.schema import LoraConfig

InitScheme = Literal[
    "normal",
    "scaled_normal",
    "small_init",
    "wang_init",
    "xavier_uniform",
    "xavier_normal",
    "orthogonal",
    "scaled_orthogonal",
]


class ModelConfig(Section):
    family: str = fixed("gpt_neox", "A transformers model type, such as `gpt_neox`, `llama`, `gpt2` or `qwen2`.")
    config: dict[str, Any] = changeable(
        {}, "That family's fields. Sizes left out are small: 4 layers of width 128. A run's sizes and heads are fixed."
    )
    extra_config: dict[str, Any] = changeable(
        {}, "Fields of config.json that the family does not declare. A SOURCE's are kept here, and exported."
    )
    generation: dict[str, Any] = changeable({}, "What generation_config.json is to hold, such as the stop tokens.")
    text_only: bool = changeable(
        False, "Export the trained text model alone, without its SOURCE's vision tower or `mtp.*` tensors."
    )
    untrained: str | None = fixed(
        None, "Set by raynpu: the checksum of the run's copy of [those parts](exports.md#what-did-not-train)."
    )
    init: InitScheme | None = fixed(
        None, "One of GPT-NeoX's schemes for the matrices. The default is the family's own."
    )
    output_init: InitScheme | None = fixed(
        None, "The same for the projections that end attention and feed-forward blocks."
    )
    z_loss: NonNegativeFloat = changeable(
        0, "The weight of the squared log of the softmax's denominator, such as 1e-4."
    )
    balance_experts: bool = changeable(
        True, "[Balance](experts.md#balancing) a mixture's experts. Without this, their loads are only counted."
    )
    router_bias_rate: NonNegativeFloat = changeable(
        0.001, "How far each expert's selection bias moves in a step, in a family that has one. 0 holds it still."
    )
    lora: LoraConfig | None = fixed(
        None, "Train [low-rank adapters](lora.md) on the frozen model of `train.init_from`."
    )
