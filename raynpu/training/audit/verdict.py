"""Replays a step whose gradient is not finite or whose loss has spiked, and finds out what is to blame."""

import math
from collections.abc import Callable
from typing import NamedTuple

from raynpu.data.loader import PhasedBatches
from raynpu.kernels.switch import plain_forms
from raynpu.parallel.apply import ParallelModel
from raynpu.tasks.base import Task
from raynpu.training.audit.guard import DeviceGuard
from raynpu.training.audit.replicas import Readings
from raynpu.training.channel import DriverChannel
from raynpu.training.failures import WrongResult
from raynpu.training.guards import Guards
from raynpu.training.messages import Verdict
from raynpu.training.meter import Meter
from raynpu.training.probes import LOSS, Probe, Probes
from raynpu.training.step import Replay, Stepper, StepResult

# A spike is cured if the loss has also fallen by this share, which rounding alone does not bring about.
_LEAST_FALL = 0.02
_MOST_SAMPLES = 64
_SAMPLES_IN_TEXT = 5


class _Culprit(NamedTuple):
    """The micro-batch in which a bad step went wrong."""

    rank: int
    micro_batch: int
    # The first place at which the values were not finite, if they became so.
    probe: Probe | None
    # The slots in the global batch of the samples that were affected.
    slots: list[int]


class Judge:
    """Gives the verdict on a bad step, whose update has not been applied. All ranks call it, and get the same one."""

    def __init__(
        self,
        task: Task,
        parallel: ParallelModel,
        channel: DriverChannel,
        device_guard: DeviceGuard,
        guards: Guards,
        meter: Meter,
    ) -> None:
        self._data_spec = task.data_spec
        self._model = parallel.model
        self._kernels = parallel.fused_ops
        self._is_compiled = task.config.engine.compile
        self._channel = channel
        self._device_guard = device_guard
        self._guards = guards
        self._meter = meter
        self._world = device_guard.world
        self._blames_devices = device_guard.is_on or self._world.accelerator.kind != "cpu"

    def cause_of(self, result: StepResult, stepper: Stepper, batches: PhasedBatches) -> str | None:
        """Returns what is to blame if the gradient is not finite or the loss has spiked, and otherwise None.

        Raises WrongResult if it is a known device. The driver gets the whole verdict.
        """
        loss = result.loss
        if loss is None or result.grad_norm is None or not self._guards.is_bad_step(loss, result.grad_norm):
            return None
        stepper.restore_buffers()
        with self._meter.timing("verifying"):
            verdict = self._judge(loss, float(result.own_loss), stepper, batches)
        self._guards.last_verdict = verdict.text
        self._send(verdict)
        return verdict.cause

    def _judge(self, loss: float, own_loss: float, stepper: Stepper, batches: PhasedBatches) -> Verdict:
        is_spike = self._guards.is_spike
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
        is_cured_eagerly = is_cured(replay)
        if is_cured_eagerly and self._is_compiled:
            replay = stepper.replay(stepper.micro_batches, eager=False)
        try:
            if self._blames_devices:
                self._device_guard.check(stepper, culprit.rank, culprit.micro_batch)
                if is_cured(replay):
                    self._blame_for_a_single_error(own_loss, replay.own_loss)
        except WrongResult:
            self._send(Verdict(step=step, cause="device", text=f"{symptom}, and a device computes wrongly."))
            # The driver ends all ranks at the first error, so rank 0 must have sent the verdict by then.
            self._world.any_rank(False)
            raise
        if is_cured(replay):
            text = f"{symptom}, but not when it is computed again. A device has erred once, so the step is taken again."
            return Verdict(step=step, cause="device", text=text)
        if is_cured_eagerly:
            return Verdict(step=step, cause="kernel", text=f"{symptom}, but not without engine.compile.")
        if kernels := self._guilty_kernels(lambda: is_cured(stepper.replay(stepper.micro_batches))):
            text = f"{symptom}, but not with the plain form of the fused {' and '.join(kernels)}."
            return Verdict(step=step, cause="kernel", text=text, kernels=kernels)
        return self._blame_data(step, symptom, culprit, batches)

    def _send(self, verdict: Verdict) -> None:
        if self._world.rank == 0:
            self._channel.send(verdict)

    def _find_culprit(self, stepper: Stepper, readings: Readings) -> _Culprit:
        """Returns the micro-batch with the first values that are not finite, or else the one with the highest loss."""
        micro_batches = stepper.micro_batches
        readings = {probe: each for probe, each in readings.items() if micro_batches[each.micro_batch].samples}
        first = next((probe for probe, reading in readings.items() if not math.isfinite(reading.norm)), None)
        losses = [reading for probe, reading in readings.items() if probe.name == LOSS]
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
            order = 0, float(stage), list(readings).index(first)
        else:
            order = 1, -reading.norm / micro_batch.samples if reading else math.inf, 0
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
            finding = f"The first values that are not finite are {probe}, for these samples: {named}."
        else:
            finding = f"Every module's values are finite. The loss is highest for these samples: {named}."
        text = f"{symptom}, and it comes out so again, so the data or the model is the cause.\n{finding}"
        return Verdict(step=step, cause="data", text=text, module=probe.name if probe else None, samples=samples)
