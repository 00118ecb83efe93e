"""The config's `optimizer` and `schedule` sections."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from raynpu.config.section import Decay, Fraction, Section, key
from raynpu.plugins import is_import_path


class _Optimizer(Section):
    lr: NonNegativeFloat = key(1e-3, "The peak learning rate.")
    weight_decay: NonNegativeFloat = key(0.0, "Norms and biases never decay.")


class AdamConfig(_Optimizer):
    name: Literal["adam"]
    betas: tuple[Decay, Decay] = key((0.9, 0.999), "Decay of the two moments.")
    eps: PositiveFloat = key(1e-8, "Added to the denominator.")
    bias_correction: bool = key(True, "Correct the moments for their start at zero.")


class AdamWConfig(AdamConfig):
    name: Literal["adamw"] = "adamw"  # type: ignore[assignment]
    weight_decay: NonNegativeFloat = key(0.1, "Decoupled. Norms and biases never decay.")
    betas: tuple[Decay, Decay] = key((0.9, 0.95), "Decay of the two moments.")


class MuonConfig(AdamWConfig):
    name: Literal["muon"]  # type: ignore[assignment]
    momentum: Decay = key(0.95, "For the hidden matrices. Everything else takes AdamW, with `betas` and `eps`.")
    rounds: int = key(5, "Newton-Schulz rounds that make each update orthogonal.", ge=1, le=20)
    adamw_lr_factor: PositiveFloat = key(1.0, "AdamW's rate, as a multiple of `lr`.")


class SgdConfig(_Optimizer):
    name: Literal["sgd"]
    momentum: Decay = key(0.0, "0 keeps no state.")
    nesterov: bool = key(False, "Needs momentum.")

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and not self.momentum:
            raise ValueError("optimizer.nesterov needs optimizer.momentum above 0")
        return self


class RmspropConfig(_Optimizer):
    name: Literal["rmsprop"]
    alpha: Decay = key(0.99, "Decay of the mean square.")
    eps: PositiveFloat = key(1e-8, "Added to the denominator.")
    momentum: Decay = key(0.0, "0 keeps no state for it.")


class AdadeltaConfig(_Optimizer):
    name: Literal["adadelta"]
    rho: Decay = key(0.9, "Decay of the two mean squares.")
    eps: PositiveFloat = key(1e-6, "Added to both.")


class CustomOptimizerConfig(Section):
    name: str
    lr: NonNegativeFloat = key(1e-3, "The peak learning rate.")
    weight_decay: NonNegativeFloat | None = key(
        None, "For a class that takes it. Norms and biases then do not decay. The default leaves it to the class."
    )
    arguments: dict[str, JsonValue] = key({}, "The other keyword arguments of its constructor.")

    @model_validator(mode="after")
    def _has_no_setting_twice(self) -> Self:
        if "lr" in self.arguments:
            raise ValueError("set optimizer.lr, which the schedule follows, instead of optimizer.arguments.lr")
        if "weight_decay" in self.arguments and self.weight_decay is not None:
            raise ValueError("set optimizer.weight_decay or optimizer.arguments.weight_decay, not both")
        return self


class _Schedule(Section):
    warmup_steps: NonNegativeInt = key(0, "Steps over which the rate rises to its peak.")
    warmup_epochs: PositiveFloat | None = key(None, "The same in epochs, instead.")
    warmup_shape: Literal["linear", "log", "constant"] = key("linear", "`constant` stays at `warmup_start`.")
    warmup_start: Fraction = key(0.0, "Where the rise starts, as a share of the peak.")


class ConstantSchedule(_Schedule):
    name: Literal["constant"]


class DecaySchedule(_Schedule):
    name: Literal["cosine", "linear"] = "cosine"
    decay_steps: PositiveInt | None = key(None, "The step at which decay ends. The default is the run's last.")
    min_lr_ratio: Fraction = key(0.0, "The final rate as a share of the peak.")


class WsdSchedule(_Schedule):
    name: Literal["wsd"]
    decay_steps: PositiveInt | None = key(None, "The length of the closing linear decay. The default is a fifth.")
    min_lr_ratio: Fraction = key(0.0, "The final rate as a share of the peak.")


class PolySchedule(DecaySchedule):
    name: Literal["poly"]  # type: ignore[assignment]
    power: PositiveFloat = key(0.9, "The rate follows the share of the decay that is left, to this power.")


class StepSchedule(_Schedule):
    name: Literal["step"]
    milestones: tuple[PositiveInt, ...] = key((), "Steps after which the rate drops.")
    milestone_epochs: tuple[PositiveFloat, ...] = key((), "The same in epochs.")
    gamma: Fraction = key(0.1, "What each drop multiplies the rate by.")


IMPORT_PATH = "package.module:Class"


def optimizer_tag(name: Any) -> str:
    return IMPORT_PATH if is_import_path(str(name)) else str(name)


def _tag_of(section: Any) -> str:
    return optimizer_tag(section["name"] if isinstance(section, dict) else getattr(section, "name", "adamw"))


BuiltInOptimizerConfig = AdamWConfig | MuonConfig | AdamConfig | SgdConfig | RmspropConfig | AdadeltaConfig
OptimizerConfig = BuiltInOptimizerConfig | CustomOptimizerConfig
TaggedOptimizerConfig = Annotated[
    Annotated[AdamWConfig, Tag("adamw")]
    | Annotated[MuonConfig, Tag("muon")]
    | Annotated[AdamConfig, Tag("adam")]
    | Annotated[SgdConfig, Tag("sgd")]
    | Annotated[RmspropConfig, Tag("rmsprop")]
    | Annotated[AdadeltaConfig, Tag("adadelta")]
    | Annotated[CustomOptimizerConfig, Tag(IMPORT_PATH)],
    Discriminator(_tag_of),
]
ScheduleConfig = DecaySchedule | WsdSchedule | PolySchedule | StepSchedule | ConstantSchedule
