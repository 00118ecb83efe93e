"""The fp16 loss scale, and the guards against non-finite gradients and loss spikes."""

import math
import statistics
from dataclasses import astuple, dataclass

from raynpu.checkpoint.manifest import Progress
from raynpu.config.schema import Config, EngineConfig
from raynpu.errors import RunFailed

_LARGEST = 2.0**32


@dataclass(frozen=True)
class LossScale:
    """The state of the dynamic fp16 loss scale."""

    value: float
    clean_steps: int = 0
    overflows: int = 0

    def after(self, overflowed: bool, config: EngineConfig) -> "LossScale":
        """Returns the state after one more step."""
        if not overflowed:
            if self.clean_steps + 1 < config.loss_scale_window:
                return LossScale(self.value, self.clean_steps + 1, self.overflows)
            return LossScale(min(self.value * 2, _LARGEST))
        if self.overflows + 1 < config.loss_scale_hysteresis:
            return LossScale(self.value, 0, self.overflows + 1)
        return LossScale(max(self.value / 2, config.min_loss_scale), 0, self.overflows)


class Guards:
    """Checks each step's loss and gradient norm. Every rank sees the same values, and so decides the same."""

    def __init__(self, config: Config, precision: str, progress: Progress, last_step: int) -> None:
        self._config = config
        self._progress = progress
        self._last_step = last_step
        # Why the last bad step was bad.
        self.last_verdict = ""
        scale = config.engine.loss_scale if precision == "fp16" else 1.0
        self._static_scale = None if scale == "dynamic" else scale
        if self._static_scale is None and progress.loss_scale is None:
            progress.loss_scale = (config.engine.initial_loss_scale, 0, 0)

    @property
    def loss_scale(self) -> float:
        return self._static_scale or self._dynamic_scale.value

    @property
    def _dynamic_scale(self) -> LossScale:
        assert self._progress.loss_scale is not None
        return LossScale(*self._progress.loss_scale)

    def count_update(self, loss: float, grad_norm: float) -> bool:
        """Updates the counters and the loss scale, and returns whether the optimizer applied the update.

        Raises RunFailed after too many non-finite gradients in a row. An overflow that a lower scale may cure does not
        count.
        """
        progress = self._progress
        engine = self._config.engine
        applied = math.isfinite(grad_norm)
        is_bad = self.is_bad_step(loss, grad_norm)
        spike_guard = self._config.recovery.spike_guard
        if spike_guard.enabled and math.isfinite(loss):
            progress.recent_losses[:] = [*progress.recent_losses, loss][-spike_guard.window :]
        if self._static_scale is None:
            progress.loss_scale = astuple(self._dynamic_scale.after(not applied, engine))
        if applied:
            progress.updates += 1
            progress.nonfinite_streak = 0
        elif is_bad:
            progress.nonfinite_streak += 1
        streak = progress.nonfinite_streak
        if streak >= self._config.recovery.max_nonfinite_steps or (streak > 1 and progress.step == self._last_step):
            raise RunFailed(
                f"The gradient was not finite for {streak} steps in a row, from step {progress.step - streak + 1} to "
                f"step {progress.step}.\nThose updates were skipped and no checkpoint was replaced. "
                f"Check the data, lower optimizer.lr, or use a wider engine.precision.\n{self.last_verdict}".strip()
            )
        return applied

    def is_spike(self, loss: float) -> bool:
        """Returns whether the loss is far above the recent median."""
        guard = self._config.recovery.spike_guard
        recent = self._progress.recent_losses
        if not guard.enabled or not math.isfinite(loss) or len(recent) < guard.window:
            return False
        median = statistics.median(recent)
        return loss - median > (guard.factor - 1) * abs(median)

    def is_bad_step(self, loss: float, grad_norm: float) -> bool:
        """Returns whether the loss has spiked, or the gradient is not finite and no lower loss scale may cure that."""
        scale_can_fall = self._static_scale is None and self.loss_scale > self._config.engine.min_loss_scale
        is_overflow = scale_can_fall and math.isfinite(loss)
        return self.is_spike(loss) or not (math.isfinite(grad_norm) or is_overflow)
