"""The `model.lora` section."""

from pydantic import PositiveFloat, PositiveInt

from raynpu.config.section import Decay, Section, changeable, fixed, fixed_content


class LoraConfig(Section):
    rank: PositiveInt = fixed(8, "The inner size of each adapter's two matrices.")
    alpha: PositiveFloat = fixed(16.0, "An adapter's output is multiplied by alpha / rank.")
    dropout: Decay = changeable(0.0, "On each adapter's input.")
    target_modules: list[str] | None = fixed_content(
        None,
        "The linear layers that get an adapter, by the end of their names. The default is all those of the blocks.",
        min_length=1,
    )
    train_modules: list[str] = fixed_content([], "Modules that train whole, named likewise: peft's `modules_to_save`.")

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
