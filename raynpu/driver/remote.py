"""A run as a job on a cluster that this process is no part of."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raynpu import plugins
from raynpu.config.arguments import refuse_written_secrets
from raynpu.config.layers import Layer, as_overrides, collect, flatten, section_of
from raynpu.config.loading import load_config
from raynpu.driver.result import Result
from raynpu.errors import InputError, Interrupted, RaynpuError, RunFailed
from raynpu.redaction import redact, redact_all
from raynpu.tracking.console import Console
from raynpu.training.messages import JobFailed, Message, ProgressLine, decode, encode

# Set for a submitted job, which then writes messages for `attach` into its log, each on a line with this prefix.
# Its value is the submitting script's recipe.
_FOLLOWED = "RAYNPU_SUBMITTED"
_PREFIX = "raynpu: "
_OF_THE_STORED_RUN = ("optimizer.", "schedule.")
_LOCAL_SERVER = "http://127.0.0.1:8265"


def is_job_server(address: str | None) -> bool:
    return (address or "").startswith(("http://", "https://"))


def submit(layers: list[Layer], defaults: list[Layer], working_dir: str | None) -> None:
    """Starts the job. Paths are sent as they were written, and mean what they mean on the cluster."""
    settings = as_overrides([*layers, "cluster.address=null"])
    # The other settings may go together only with the run's stored ones, which this machine need not reach.
    given = [each for each in as_overrides([*defaults, *layers]) if not each.startswith(_OF_THE_STORED_RUN)]
    config = load_config([*given, *_own_optimizer(layers)], partial=True)
    refuse_written_secrets(config, "Ray keeps a job's command for all users of the cluster to see")
    _refuse_credentials([*defaults, *layers, "cluster.address=null"])
    command = ["python", "-m", "raynpu", "train", *settings, "--json"]
    # Ray would kill a stopped job's driver after 3 s, before MLflow has the last steps.
    environment = {"RAY_JOB_STOP_WAIT_TIME_S": str(math.ceil(config.recovery.stop_timeout_s))}
    environment[_FOLLOWED] = json.dumps(collect(defaults).tree)
    environment |= plugins.as_environment(config.packed_classes(for_driver=True))
    _jobs(config.cluster.address).submit(str(config.run.name), command, environment, working_dir)


def submitted_defaults() -> list[Layer]:
    """Returns the recipe of the script that submitted this job. Unlike a setting, it yields to a stored config."""
    recipe = json.loads(os.environ.get(_FOLLOWED, "{}"))
    return [recipe] if isinstance(recipe, dict) else []


def _refuse_credentials(layers: list[Layer]) -> None:
    """Raises InputError for a setting that would not be stored as it is."""
    tree = json.loads(json.dumps(collect(layers).tree, default=str))
    stored = dict(flatten(redact_all(tree)))
    for key, value in flatten(tree):
        if stored[key] != value:
            raise InputError(
                f"{key} has credentials in it, and Ray keeps a job's command for all users of the cluster to "
                "see. Set them in the environment of the cluster's nodes instead: AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY for S3, or MLFLOW_TRACKING_URI for MLflow."
            )


def _own_optimizer(layers: list[Layer]) -> list[Layer]:
    optimizer = section_of(collect(layers).tree, "optimizer")
    return [{"optimizer": optimizer}] if "name" in optimizer else []


def job_console() -> Console:
    return _RelayingConsole() if os.environ.get(_FOLLOWED) else Console()


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except RaynpuError as error:
        if os.environ.get(_FOLLOWED):
            print(_PREFIX + encode(JobFailed(text=redact(str(error)))).decode(), file=sys.stderr, flush=True)
        raise


class _RelayingConsole(Console):
    def show(self, step: int, last_step: int, text: str, metrics: dict[str, float], is_record: bool) -> None:
        if metrics:
            line = ProgressLine(step=step, last_step=last_step, text=text, metrics=metrics, is_record=is_record)
            self.say(_PREFIX + encode(line).decode())


def attach(name: str, address: str | None) -> Result:
    jobs = _jobs(address)
    console = Console()
    reason = None
    try:
        for line in jobs.lines(name):
            match message := _message_in(line):
                case ProgressLine():
                    console.show(message.step, message.last_step, message.text, message.metrics, message.is_record)
                case JobFailed():
                    reason = message.text
                case None if not line.startswith("{"):
                    console.say(line)
    except KeyboardInterrupt:
        raise Interrupted(f"Detached. The job goes on, and raynpu.attach({name!r}) follows it again.") from None
    finally:
        console.close()
    state, status, log = jobs.ending(name)
    if state == "SUCCEEDED":
        return Result(**json.loads(log[log.rindex('{"metrics": ') :].splitlines()[0]))
    if state == "STOPPED" or status == Interrupted.exit_status:
        raise Interrupted(f"The job of {name} was stopped. Submit it again to resume.")
    # A job that crashed, or that an earlier release runs, has only its log to show.
    reason = reason or log[-2000:].strip()
    raise InputError(reason) if status == InputError.exit_status else RunFailed(reason)


def _message_in(line: str) -> Message | None:
    try:
        return decode(line.removeprefix(_PREFIX).encode()) if line.startswith(_PREFIX) else None
    except (KeyError, ValueError):
        return None


def _jobs(address: str | None) -> Any:
    from raynpu.launch.ray.jobs import Jobs

    if address and not is_job_server(address):
        raise InputError(f"A job is submitted to the head's dashboard, such as {_LOCAL_SERVER}. Set cluster.address.")
    known = (address, os.environ.get("RAY_API_SERVER_ADDRESS"), os.environ.get("RAY_ADDRESS"), _LOCAL_SERVER)
    return Jobs(str(next(filter(is_job_server, known))))
