"""The `model` and `data` sections of `task: dpo`, which extend those of `task: lm`."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from raynpu.config.section import Section, changeable, fixed
from raynpu.data.text import schema as text_schema
from raynpu.models.causal_lm import schema as model_schema


class DpoConfig(Section):
    beta: PositiveFloat = changeable(0.1, "A higher value keeps the model closer to the reference.")
    loss: Literal["sigmoid", "hinge", "ipo"] = changeable("sigmoid", "As TRL's `loss_type`.")
    sft_weight: NonNegativeFloat = changeable(0, "The weight of the chosen answers' next-token loss.")


class ModelConfig(model_schema.ModelConfig):
    dpo: DpoConfig = DpoConfig()


class DataConfig(text_schema.DataConfig):
    format: Literal["text", "chat"] = fixed(
        "chat", "`text` applies no chat template. That is the default if the first pair is TRL's plain strings."
    )
    pack: bool | None = fixed(False, "Each answer has a row of its own, so this cannot be true.")

    @property
    def isolates_documents(self) -> bool:
        """False, since each answer has a row of its own."""
        return False
