"""A run as a job on a cluster that this process is no part of."""

import json
import os
import re
from typing import Any

from raynpu.config.layers import Layer, as_overrides
from raynpu.config.schema import Config
from raynpu.driver.result import Result
from raynpu.errors import InputError, Interrupted, RunFailed
from raynpu.tasks import cell
from raynpu.tracking.console import Console

_PROGRESS = re.compile(r"step (\d+)/(\d+)  loss (\d+\.\d+)")
_LOCAL_SERVER = "http://127.0.0.1:8265"


def is_job_server(address: str | None) -> bool:
    return (address or "").startswith(("http://", "https://"))


def submit(layers: list[Layer], common: Config[Any, Any], working_dir: str | None) -> None:
    """Paths are sent as they were written, and mean what they mean on the cluster."""
    settings = as_overrides([*layers, "cluster.address=null"])
    command = ["python", "-m", "raynpu", "train", *settings, "--json"]
    _jobs(common.cluster.address).submit(str(common.run.name), command, cell.environment_for(common.task), working_dir)


def attach(name: str, address: str | None) -> Result:
    jobs, console = _jobs(address), Console()
    try:
        for line in jobs.lines(name):
            if match := _PROGRESS.match(line):
                console.show(int(match[1]), int(match[2]), line, {"train/loss": float(match[3])}, is_record=True)
            elif not line.startswith("{"):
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
    reason = log.rpartition("\nError: ")[2][-2000:].strip()
    raise InputError(reason) if status == InputError.exit_status else RunFailed(reason)


def _jobs(address: str | None) -> Any:
    from raynpu.cluster.ray_jobs import Jobs

    if address and not is_job_server(address):
        raise InputError(f"A job is submitted to the head's dashboard, such as {_LOCAL_SERVER}. Set cluster.address.")
    known = (address, os.environ.get("RAY_API_SERVER_ADDRESS"), os.environ.get("RAY_ADDRESS"), _LOCAL_SERVER)
    return Jobs(str(next(filter(is_job_server, known))))
