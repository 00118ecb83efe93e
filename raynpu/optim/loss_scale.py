"""One fp16 loss scale for every engine, so that it carries over when the engine changes."""

from dataclasses import dataclass

from raynpu.config.schema import EngineConfig

_LARGEST = 2.0**32


@dataclass(frozen=True)
class LossScale:
    value: float
    clean_steps: int = 0
    overflows: int = 0

    def after(self, overflowed: bool, config: EngineConfig) -> "LossScale":
        if not overflowed:
            if self.clean_steps + 1 < config.loss_scale_window:
                return LossScale(self.value, self.clean_steps + 1, self.overflows)
            return LossScale(min(self.value * 2, _LARGEST))
        if self.overflows + 1 < config.loss_scale_hysteresis:
            return LossScale(self.value, 0, self.overflows + 1)
        return LossScale(max(self.value / 2, config.min_loss_scale), 0, self.overflows)
