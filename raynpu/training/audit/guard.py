"""The periodic check that the devices compute rightly. docs/wrong-results.md says what it can and cannot catch."""

import math
from contextlib import nullcontext

from raynpu.checkpoint.manifest import Progress
from raynpu.data.loader import MicroBatch, PhasedBatches
from raynpu.engines.base import Engine, stored_buffers
from raynpu.parallel.apply import ParallelModel
from raynpu.training.audit.copies import check_collectives, check_copies
from raynpu.training.audit.products import ProductCheck
from raynpu.training.audit.replicas import Readings, Replicas
from raynpu.training.buffers import SavedBuffers
from raynpu.training.channel import DriverChannel
from raynpu.training.ema import Ema
from raynpu.training.failures import WrongResult
from raynpu.training.messages import Verified
from raynpu.training.probes import Probes
from raynpu.training.step import Stepper

# What a check costs, counted in the passes of one micro-batch. `python -m benchmarks.wrong_results` measures it.
CHECK_COST = 5
_SHARE_OF_WORK = 0.01
# With `auto`, a run that saves no checkpoint for so many steps is checked and saved all the same.
_MOST_UNCHECKED_STEPS = 1000


class DeviceGuard:
    """Decides when the devices are checked, and checks them. All ranks call each method together."""

    def __init__(
        self, engine: Engine, ema: Ema, parallel: ParallelModel, channel: DriverChannel, progress: Progress
    ) -> None:
        config = engine.options.config
        self._engine = engine
        self._ema = ema
        self.world = engine.world
        self._channel = channel
        self._progress = progress
        self._every = config.recovery.verify_every
        self._pinned_steps = config.checkpoint.at
        self._divided_experts = parallel.divided_experts
        self.is_on = config.recovery.checks_devices(engine.world.accelerator.kind)
        # A verdict checks the devices even with the guard off, which may be because the ranks differ on purpose.
        self._replicas = Replicas(engine.world, config.engine.replica_workers, only_gross_errors=not self.is_on)
        if not self.is_on:
            progress.trusted_step = None
        elif progress.trusted_step is None:
            # Steps that were taken without the guard cannot be checked any more.
            progress.trusted_step = progress.step

    @property
    def has_unchecked_steps(self) -> bool:
        return self.is_on and self._progress.trusted_step != self._progress.step

    def describe(self) -> str | None:
        """Returns the sentence for the log that says which checks this layout allows."""
        if not self.is_on:
            return None
        if self._replicas.count > 1:
            return "The devices' results are checked against each other's, and their products against the CPU's."
        return "No device has a second one that does the same work, so only their products are checked, on the CPU."

    def is_due(self, is_saving: bool, is_last: bool, batches: PhasedBatches) -> bool:
        """Returns whether a check must follow the step that has just been taken."""
        step = self._progress.step
        trusted = self._progress.trusted_step or 0
        if not self.has_unchecked_steps:
            return False
        # A pinned checkpoint is kept for good, so it must not turn out to be wrong later.
        if is_last or step in self._pinned_steps:
            return True
        if isinstance(self._every, int):
            return step // self._every > trusted // self._every
        # A check needs a checkpoint to go back to, so it waits for one that is due anyway.
        replays_in_a_step = 1 if self.world.stages > 1 else batches.locate(step)[0].layout.micro_batches
        affordable = math.ceil(CHECK_COST / _SHARE_OF_WORK / replays_in_a_step)
        return step - trusted >= (affordable if is_saving else _MOST_UNCHECKED_STEPS)

    def verify(self, stepper: Stepper) -> None:
        """Checks the devices, and records that the steps so far can be trusted. The caller saves a checkpoint next."""
        self.check(stepper)
        self._progress.trusted_step = self._progress.step
        if self.world.rank == 0:
            self._channel.send(Verified(step=self._progress.step))

    def check(self, stepper: Stepper, rank: int | None = None, index: int = 0) -> None:
        """Raises WrongResult on every rank if a device is found wrong.

        Every replica replays the micro-batch `index` that `rank` had in the last step. The default is the last rank,
        which has samples even where there are more ranks than samples.
        """
        world = self.world
        self._channel.mark("checking the devices", slow=True, step=stepper.step)
        if world.size > 1:
            check_collectives(world)
        micro_batch = world.share(stepper.micro_batches[index], world.size - 1 if rank is None else rank)
        products = ProductCheck(world.accelerator.device)
        readings = self._replay(stepper, micro_batch, products)
        fault = products.fault()
        if world.any_rank(fault is not None):
            faults = {faulty: text for faulty, text in enumerate(world.gather(fault)) if text}
            # A fault on most of the devices that do the same work may be the software's, and proves none wrong.
            alike = self._replicas.counterparts(min(faults)) if self._replicas.count > 1 else range(world.size)
            is_common = 2 * len(faults.keys() & alike) > len(alike)
            suspects = list(faults) if is_common else [min(faults)]
            raise WrongResult(f"{faults[suspects[0]]}.", suspects)
        if world.size > 1:
            # A weight that differs would make its replica's results differ too, and would hide the cause.
            check_copies(self._engine, self._ema)
        if self._replicas.count > 1:
            self._replicas.compare(readings, lambda: self._replay(stepper, micro_batch), products.bias)

    def _replay(self, stepper: Stepper, micro_batch: MicroBatch, products: ProductCheck | None = None) -> Readings:
        # A pipeline's schedule may need its usual number of micro-batches.
        count = len(stepper.micro_batches) if self.world.stages > 1 else 1
        probes = Probes(self._engine.model, self._divided_experts)
        # Each rank may have running statistics of its own.
        own_buffers = SavedBuffers(self._engine.model, stored_buffers(self._engine.model))
        self._engine.broadcast_buffers()
        with products or nullcontext():
            stepper.replay([micro_batch._replace(has_fillers=False) for _ in range(count)], probes)
        own_buffers.restore()
        return probes.readings()
