"""Runs one verification: reaches the step, and has a rank compare it."""

from __future__ import annotations

from collections.abc import Callable

from raynpu.config.arguments import variables_of
from raynpu.config.schema import Config, EngineConfig
from raynpu.config.settings import with_settings
from raynpu.distributed.rank_info import RankInfo
from raynpu.driver.recovery.attempt import Attempt
from raynpu.driver.signals import stop_requests
from raynpu.errors import InputError, Interrupted
from raynpu.launch.launcher import Launcher
from raynpu.tracking.console import Console
from raynpu.training.job import Job
from raynpu.training.messages import Message, Warned
from raynpu.verification.replay import reached, scratch_name
from raynpu.verification.result import Verification
from raynpu.verification.step import Against
from raynpu.verification.target import Target


def run_verification(
    target: Target, against: Against, samples: int | None, open_launcher: Callable[[Config], Launcher]
) -> Verification:
    """Verifies the target's step on one device, or with `against="device"` on two."""
    console = Console()
    config = target.plan.config
    if against == "device" and config.cluster.device == "cpu":
        raise InputError("--against device needs two GPUs or NPUs, and cluster.device is cpu.")
    if target.start_step < target.step - 1:
        console.say(f"Training from step {target.start_step} to step {target.step - 1}, in a scratch run.")
    # The launcher places workers by the layout and the batch, and one device does the work of all here.
    cluster = {"cluster.workers": 2 if against == "device" else 1, "cluster.rank_table": None}
    alone = with_settings(config, cluster | {"run.name": scratch_name()}).model_copy(update={"engine": EngineConfig()})
    with reached(target, open_launcher) as ready:
        request = ready.request().model_copy(update={"against": against, "samples": samples})
        entry = "raynpu.verification.rank:run"
        job = Job(entry, config.plain(), request.model_dump(), target.plan.packed_classes, variables_of(config))
        with open_launcher(alone) as launcher:
            result = _run_ranks(launcher, job, target.step, console)
    result["notes"] = [*target.notes, *result["notes"]]
    return result


def _run_ranks(launcher: Launcher, job: Job, step: int, console: Console) -> Verification:
    def on_message(info: RankInfo, message: Message) -> None:
        if isinstance(message, Warned):
            console.warn(message.text)

    launcher.request()
    with stop_requests() as interrupted:
        ranks = launcher.await_ranks(console.say, interrupted)
        if len(ranks) > 1 and (ranks[0].device == "cpu" or ranks[0].node != ranks[1].node):
            raise InputError(
                f"--against device needs two GPUs or NPUs of one node, and the workers are {ranks[0]} and {ranks[1]}. "
                "Choose a node with cluster.labels, or run it there with cluster.launcher=local."
            )
        console.say(f"Verifying step {step} on {ranks[0]}.")
        attempt = Attempt(launcher, ranks, job)
        attempt.run(on_message, interrupted)
        was_interrupted = interrupted()
    launcher.dismiss()
    if attempt.outcomes.get(0):
        return Verification(attempt.outcomes[0])
    if attempt.failure and not was_interrupted:
        raise attempt.failure.as_error()
    raise Interrupted("The verification was interrupted.")
