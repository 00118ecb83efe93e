"""Reaches the state before a step by training up to it in a scratch run, which leaves the run's own folder alone."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from raynpu.callbacks.base import Callback, Run
from raynpu.checkpoint import reference
from raynpu.checkpoint.store import CheckpointStore
from raynpu.config.extensions import CallbackConfig
from raynpu.config.schema import Config
from raynpu.config.settings import with_settings
from raynpu.driver.job import open_run, run_job
from raynpu.driver.recovery.rollback import SKIPPED_STEPS
from raynpu.errors import InputError
from raynpu.launch.launcher import Launcher
from raynpu.run.folder import RunFolder
from raynpu.sources.stored_config import BUILT_IN_CALLBACKS
from raynpu.storage import Location
from raynpu.verification.target import Target


class StopAt(Callback):
    """Ends a run at a step. A shorter `train.steps` would change the schedule."""

    def __init__(self, step: int) -> None:
        self._step = step

    def after_step(self, run: Run) -> None:
        if run.step >= self._step:
            run.stop()


def scratch_name() -> str:
    """Returns a new run name, so that nothing is mistaken for the run itself, which may be training."""
    return f"verify-{secrets.token_hex(4)}"


@contextmanager
def reached(target: Target, open_launcher: Callable[[Config], Launcher]) -> Iterator[Target]:
    """Yields the target with the checkpoint of the step before its own, which exists within the block."""
    last = target.step - 1
    if target.start_step == last:
        yield target
        return
    config = _scratch_config(target, last)
    scratch = open_run(config)
    try:
        _copy_state(target, scratch, config)
        with open_launcher(config) as launcher:
            result = run_job(config, launcher, time.monotonic())
        if result.step != last:
            raise InputError(f"A callback ends the run at step {result.step}, so step {target.step} is never reached.")
        yield replace(target, checkpoint=Location.parse(str(result.checkpoint)), start_step=last)
    finally:
        scratch.location.delete()
        Location.parse(scratch.live).delete()


def _scratch_config(target: Target, last: int) -> Config:
    config = target.plan.config
    # raynpu's own callbacks change no weight. The user's may, also after an evaluation.
    own = [entry for entry in config.callbacks if entry.name not in BUILT_IN_CALLBACKS]
    stop = CallbackConfig(name=f"{__name__}:{StopAt.__name__}", arguments={"step": last})
    changes = {
        "run.name": scratch_name(),
        "cluster.workers": target.workers() if target.trained_on else config.cluster.workers,
        "eval.enabled": config.eval.enabled and bool(own),
        "checkpoint.at": (),
        "checkpoint.keep": 1,
    }
    return with_settings(config, changes).model_copy(update={"callbacks": [*own, stop]})


def _copy_state(target: Target, scratch: RunFolder, config: Config) -> None:
    """Gives the scratch run the target's checkpoint, as if it had saved that itself."""
    if target.checkpoint is None or (manifest := target.manifest) is None:
        return
    store = CheckpointStore(scratch.location)
    for file in manifest.files:
        (target.checkpoint / file.name).link_or_copy(store.folder(manifest.step) / file.name)
    run = target.checkpoint.parent.parent
    if (run / SKIPPED_STEPS).exists():
        (scratch.location / SKIPPED_STEPS).write([(run / SKIPPED_STEPS).read()])
    for name, size in (run / reference.FOLDER).sizes().items():
        if size is not None:
            (scratch.location / reference.FOLDER / name).write([(run / reference.FOLDER / name).read()])
    # With the same callbacks in the checkpoint, what they have decided so far still holds.
    stored = manifest.config | {"callbacks": config.plain()["callbacks"]}
    stored["train"] = stored["train"] | {"branch_from": config.train.branch_from}
    changed = {
        "config": stored,
        "progress": manifest.progress.model_copy(update={"stopped_by_callback": False}),
        "base": target.request().base,
    }
    store.commit(manifest.model_copy(update=changed))
