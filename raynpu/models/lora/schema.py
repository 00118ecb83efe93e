"""The `model.lora` section."""

from pydantic import PositiveFloat, PositiveInt, field_validator

from raynpu.config.section import Decay, Section, changeable, fixed, fixed_content

# peft's name for what is the default here.
_ALL_LINEAR = "all-linear"


class LoraConfig(Section):
    rank: PositiveInt = fixed(8, "The inner size of each adapter's two matrices.")
    alpha: PositiveFloat = fixed(16.0, "An adapter's output is multiplied by alpha / rank.")
    dropout: Decay = changeable(0.0, "On each adapter's input.")
    target_modules: list[str] | None = fixed_content(
        None,
        "The linear layers that get an adapter, by the end of their names. The default, or `all-linear`, is all those "
        "of the blocks.",
        min_length=1,
    )
    experts: bool = fixed(True, "Whether a mixture's stacked experts count among those layers, and its routers do not.")
    train_modules: list[str] = fixed_content([], "Modules that train whole, named likewise: peft's `modules_to_save`.")

    @field_validator("target_modules", mode="before")
    @classmethod
    def _read_all_linear(cls, value: object) -> object:
        return None if value in (_ALL_LINEAR, [_ALL_LINEAR]) else value

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def identity(self) -> dict[str, object]:
        """Returns the settings that a resumed run must keep."""
        return {
            "model.lora.rank": self.rank,
            "model.lora.alpha": self.alpha,
            "model.lora.target_modules": self.target_modules and sorted(set(self.target_modules)),
            "model.lora.train_modules": sorted(set(self.train_modules)),
        }
