"""Runs commands as Ray jobs, which outlive the process that submits them."""

import asyncio
import os
import queue
import shlex
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from raynpu.config.environment import scoped_environment
from raynpu.errors import InputError, RunFailed
from raynpu.redaction import redact

_TAG = "raynpu.run"


class JobEnding(NamedTuple):
    """What Ray knows of a job that has ended."""

    # Ray's name for it, such as "SUCCEEDED", "FAILED" or "STOPPED".
    state: str
    exit_status: int | None
    # For a failed job, Ray's explanation, with the last lines of the log.
    message: str
    log: str


class Jobs:
    """A client of Ray's job server that finds a job by the name of its run."""

    def __init__(self, address: str) -> None:
        self._address = address
        # Ray would let these variables override the address that it is given.
        with self._as_input_errors(), scoped_environment({"RAY_ADDRESS": address, "RAY_API_SERVER_ADDRESS": address}):
            self._client = JobSubmissionClient(address)

    def submit(self, name: str, command: list[str], environment: dict[str, str], working_dir: str | None) -> None:
        """Starts `command` as the job of the run `name`. Raises InputError if that run's last job has not ended."""
        if (earlier := self._latest(name)) and not earlier.status.is_terminal():
            raise InputError(f"The run {name} is already running, as the Ray job {earlier.submission_id}.")
        upload = {"working_dir": os.path.abspath(working_dir)} if working_dir else {}
        with self._as_input_errors():
            self._client.submit_job(
                entrypoint=shlex.join(command), runtime_env={"env_vars": environment, **upload}, metadata={_TAG: name}
            )

    def lines(self, name: str) -> Iterator[str]:
        """Yields the lines of the job's output from its start, until the job ends."""
        if (job := self._latest(name)) is None:
            raise InputError(f"No job at {redact(self._address)} was submitted for a run named {name}.")
        chunks: queue.SimpleQueue[str | Exception | None] = queue.SimpleQueue()

        async def follow() -> None:
            try:
                async for chunk in self._client.tail_job_logs(job.submission_id):
                    chunks.put(chunk)
                chunks.put(None)
            except Exception as error:
                chunks.put(error)

        # A notebook's own thread already runs an event loop.
        threading.Thread(target=asyncio.run, args=[follow()], daemon=True).start()
        # A chunk may end in the middle of a line.
        rest = ""
        while isinstance(chunk := chunks.get(), str):
            *whole, rest = (rest + chunk).split("\n")
            yield from whole
        if rest:
            yield rest
        if chunk is not None:
            raise RunFailed(f"The log of {name} broke off, and the job may still be running: {chunk}")

    def ending(self, name: str) -> JobEnding:
        job = self._latest(name)
        assert job is not None
        with self._as_input_errors():
            log = self._client.get_job_logs(job.submission_id)
        return JobEnding(job.status.value, job.driver_exit_code, (job.message or "").strip(), log)

    def _latest(self, name: str) -> "JobDetails | None":
        with self._as_input_errors():
            jobs = [job for job in self._client.list_jobs() if (job.metadata or {}).get(_TAG) == name]
        return max(jobs, key=lambda job: job.start_time or 0, default=None)

    @contextmanager
    def _as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, AuthenticationError) as error:
            raise InputError(
                redact(f"Ray's job server at {self._address} does not take the request: {error}")
            ) from None
