"""Replays a step whose gradient is not finite or whose loss has spiked, and finds out what is to blame."""

import math
from collections.abc import Callable
from typing import NamedTuple

from raynpu.data.loader import PhasedBatches
from raynpu.data.spec import DataSpec
from raynpu.distributed.world import World
from raynpu.engines.base import Engine
from raynpu.kernels.switch import plain_forms
from raynpu.training.audit.guard import DeviceGuard
from raynpu.training.audit.probes import Probe, Probes
from raynpu.training.audit.replicas import Readings
from raynpu.training.channel import DriverChannel
from raynpu.training.failures import WrongResult
from raynpu.training.messages import Verdict
from raynpu.training.step import Replay, Stepper, StepResult

# A spike is cured if the loss has also fallen by this share, which rounding alone does not bring about.
_LEAST_FALL = 0.02
_MOST_SAMPLES = 64
_SAMPLES_IN_TEXT = 5


class _Culprit(NamedTuple):
    """The micro-batch in which a bad step went wrong."""

    rank: int
    index: int
    # The first place at which the values were not finite, if they became so.
    probe: Probe | None
    # The slots in the global batch of the samples that were affected.
    slots: list[int]


class Judge:
    """Gives the verdict on a bad step, whose update has not been applied. All ranks call it, and get the same one."""

    def __init__(
        self, engine: Engine, guard: DeviceGuard, channel: DriverChannel, kernels: list[str], data_spec: DataSpec
    ) -> None:
        """`kernels` are the names of the fused operators in use."""
        self._model = engine.model
        self._world: World = engine.world
        self._guard = guard
        self._channel = channel
        self._kernels = kernels
        self._data_spec = data_spec
        self._blames_devices = guard.is_on or engine.world.accelerator.kind != "cpu"

    def judge(
        self, stepper: Stepper, batches: PhasedBatches, result: StepResult, is_spike: Callable[[float], bool]
    ) -> Verdict:
        """Sends the verdict to the driver and returns it. Raises WrongResult if a known device is to blame."""
        assert result.loss is not None
        loss = result.loss
        step = stepper.step
        has_spiked = is_spike(loss)
        symptom = f"The loss spiked at step {step}" if has_spiked else f"The gradient of step {step} is not finite"

        def is_cured(replay: Replay) -> bool:
            has_fallen = not has_spiked or loss - replay.loss > _LEAST_FALL * abs(loss)
            return replay.is_finite and has_fallen and not is_spike(replay.loss)

        self._channel.mark("replaying a bad step", slow=True)
        probes = Probes(self._model)
        replay = stepper.replay(stepper.micro_batches, probes)
        culprit = self._find_culprit(stepper, probes.readings())
        try:
            if self._blames_devices:
                self._guard.check(stepper, culprit.rank, culprit.index)
                if is_cured(replay):
                    self._blame_for_a_single_error(float(result.own_loss), replay.own_loss)
        except WrongResult:
            self._send(Verdict(step=step, cause="device", text=f"{symptom}, and a device computes wrongly."))
            # The driver ends all ranks at the first error.
            self._world.any_rank(False)
            raise
        if is_cured(replay):
            text = f"{symptom}, but not when it is computed again. A device has erred once, so the step is taken again."
            return self._send(Verdict(step=step, cause="device", text=text))
        if kernels := self._guilty_kernels(lambda: is_cured(stepper.replay(stepper.micro_batches))):
            text = f"{symptom}, but not with the plain form of the fused {' and '.join(kernels)}."
            return self._send(Verdict(step=step, cause="kernel", text=text, kernels=kernels))
        return self._send(self._blame_data(step, symptom, culprit, batches))

    def _send(self, verdict: Verdict) -> Verdict:
        if self._world.rank == 0:
            self._channel.send(verdict)
        return verdict

    def _find_culprit(self, stepper: Stepper, readings: Readings) -> _Culprit:
        """Returns the micro-batch with the first values that are not finite, or else the one with the highest loss."""
        micro_batches = stepper.micro_batches
        readings = {probe: each for probe, each in readings.items() if micro_batches[each.micro_batch].samples}
        first = next((probe for probe, reading in readings.items() if not math.isfinite(reading.norm)), None)
        losses = [reading for probe, reading in readings.items() if probe.name == "the loss"]
        highest = max(losses, key=lambda each: each.norm / micro_batches[each.micro_batch].samples, default=None)
        reading = readings[first] if first else highest
        index = reading.micro_batch if reading else 0
        micro_batch = micro_batches[index]
        slots = [micro_batch.first_slot + row for row in range(micro_batch.samples)]
        if first and reading and len(reading.norms) == len(slots):
            slots = [slot for slot, norm in zip(slots, reading.norms, strict=True) if not math.isfinite(norm)]
        if first:
            # A NaN passes to later stages, and from the forward pass to the backward pass of all of them.
            stage = self._world.stage if first.kind == "output" else 2 * self._world.stages - self._world.stage
            order = 0.0, stage, list(readings).index(first)
        else:
            order = 1.0, -reading.norm / micro_batch.samples if reading else math.inf, 0
        return min(self._world.gather((order, _Culprit(self._world.rank, index, first, slots))))[1]

    def _blame_for_a_single_error(self, then: float, now: float) -> None:
        """Raises WrongResult if one rank alone has another loss in the replay than it had in the step."""
        differs = not abs(then - now) <= _LEAST_FALL * abs(now)
        ranks = [rank for rank, each in enumerate(self._world.gather(differs)) if each]
        if len(ranks) == 1 and self._world.size == self._world.dp_size > 1:
            raise WrongResult(f"its part of the loss was {then:.4g}, and is {now:.4g} when computed again.", ranks)

    def _guilty_kernels(self, is_cured: Callable[[], bool]) -> list[str]:
        """Returns the fused operators whose plain forms cure the step, without any that is not needed for that."""

        def cures(names: list[str]) -> bool:
            with plain_forms(names):
                return bool(names) and is_cured()

        guilty = self._kernels if cures(self._kernels) else []
        for name in guilty:
            if cures(others := [other for other in guilty if other != name]):
                guilty = others
        return guilty

    def _blame_data(self, step: int, symptom: str, culprit: _Culprit, batches: PhasedBatches) -> Verdict:
        phase_batches, offset = batches.locate(step)
        indices = [phase_batches.index_at(offset, slot) for slot in culprit.slots[:_MOST_SAMPLES]]
        origin_of = self._data_spec.origin_of
        own = [origin_of(phase_batches.samples, at) or f"sample {at}" for at in indices if self._world.rank == 0]
        samples = self._world.share(own, source=0)
        probe = culprit.probe
        more = f"; and {len(culprit.slots) - _SAMPLES_IN_TEXT} more" if len(samples) > _SAMPLES_IN_TEXT else ""
        named = "; ".join(samples[:_SAMPLES_IN_TEXT]) + more
        if probe:
            place = "the loss" if probe.name == "the loss" else probe
            finding = f"The first values that are not finite are {place}, for these samples: {named}."
        else:
            finding = f"Every module's values are finite. The loss is highest for these samples: {named}."
        text = f"{symptom}, and it comes out so again, so the data or the model is the cause.\n{finding}"
        return Verdict(step=step, cause="data", text=text, module=probe.name if probe else None, samples=samples)
