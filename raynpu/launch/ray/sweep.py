"""Ray Tune's side of a sweep: it starts the trials, reads their evaluations, and stops those that fall behind.

A trial is a `raynpu train` process, and so a Ray job of its own with its own workers, restarts and checkpoints.
"""

import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ray
from ray import tune
from ray.tune.experiment import Trial as TuneTrial

from raynpu.config.environment import scoped_environment
from raynpu.config.schema import Config
from raynpu.launch.ray.connection import connection
from raynpu.run.journal import Journal

_QUIET_TUNE = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_ENABLE_V2_MIGRATION_WARNINGS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    # A result may say only that its trial is alive.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
}


@dataclass(frozen=True)
class Trial:
    """One run of a sweep: its command, its metrics journal and the file for its output."""

    # None for a trial that ended in an earlier job. Its evaluations are replayed, to rank the others against.
    command: list[str] | None
    metrics: Path
    log: Path


@dataclass(frozen=True)
class Ranking:
    """How trials are compared. `steps` has each trial's number of steps."""

    metric: str
    higher_is_better: bool
    # Trials are compared at this share of their steps, and at each doubling of it. With None, no trial is stopped.
    first_check: float | None
    steps: list[int]


class _Runner(tune.Trainable):
    """Starts one trial's process, and reports the evaluations in its metrics journal to Tune."""

    def setup(
        self, config: dict[str, int], trials: list[Trial], ranking: Ranking, environment: dict[str, str], folder: str
    ) -> None:
        self._trial = trials[config["index"]]
        self._metric = ranking.metric
        self._steps = ranking.steps[config["index"]]
        self._offset = 0
        self._process = None
        if self._trial.command:
            with self._trial.log.open("a") as log:
                self._process = subprocess.Popen(
                    self._trial.command, stdout=log, stderr=log, env=environment, cwd=folder, start_new_session=True
                )

    def step(self) -> dict[str, float | None]:
        """Returns the next evaluation, or after at most a second a sign of life, so that Tune can stop the trial."""
        status = self._process.poll() if self._process else 0
        for record, self._offset in Journal(self._trial.metrics).read(self._offset):  # noqa: B020
            if self._metric in record and record["step"] < self._steps:
                return {"score": record[self._metric], "share": record["step"] / self._steps}
        if status is None:
            time.sleep(1)
        return {"done": status is not None, "exit_status": status}

    def cleanup(self) -> None:
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGTERM)
            self._process.wait()


class _OnTrialEnd(tune.Callback):
    def __init__(self, on_end: Callable[[int, int | None], None]) -> None:
        self._on_end = on_end

    def __getstate__(self) -> None:
        """Pickles no state. Tune pickles its callbacks for a way of restoring that is not used here."""

    def on_trial_complete(self, iteration: int, trials: object, trial: TuneTrial, **info: object) -> None:
        self._on_end(trial.config["index"], trial.last_result.get("exit_status"))


def run_trials(
    config: Config,
    trials: list[Trial],
    ranking: Ranking,
    parallel: int,
    environment: dict[str, str],
    on_end: Callable[[int, int | None], None],
) -> None:
    """Runs the trials, `parallel` at a time, until all have ended or the user presses Ctrl-C.

    `on_end` gets each trial's index and its exit status, which is None if the trial was stopped early.
    """

    scheduler = None
    if ranking.first_check:
        mode = "max" if ranking.higher_is_better else "min"
        scheduler = tune.schedulers.ASHAScheduler("share", "score", mode, 1, ranking.first_check, reduction_factor=2)
    workers = parallel * (config.cluster.worker_range or (1, 1))[1]
    with (
        connection(config.cluster, workers),
        tempfile.TemporaryDirectory(prefix="raynpu-") as scratch,
        scoped_environment(_QUIET_TUNE),
    ):
        logging.getLogger("ray.tune").setLevel(logging.ERROR)
        environment = os.environ | environment | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
        runner = tune.with_parameters(
            _Runner, trials=trials, ranking=ranking, environment=environment, folder=os.getcwd()
        )
        # The drivers stay on this node, and take none of the devices or cores that their workers need.
        here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
        tune.Tuner(
            tune.with_resources(runner, tune.PlacementGroupFactory([here])),
            param_space={"index": tune.grid_search(sorted(range(len(trials)), key=lambda i: bool(trials[i].command)))},
            tune_config=tune.TuneConfig(scheduler=scheduler, max_concurrent_trials=parallel, reuse_actors=False),
            run_config=tune.RunConfig(
                "sweep",
                scratch,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
                callbacks=[_OnTrialEnd(on_end)],
            ),
        ).fit()
