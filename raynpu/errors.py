"""The errors that end a command, each with its exit status.

`InputError`, `RunFailed` and `Interrupted` are public. The Python functions raise them. The command line prints the
message to standard error, without a traceback, and exits with the error's `exit_status`.
"""


class RaynpuError(Exception):
    """The base of the errors whose message is complete, and is shown without a traceback."""

    exit_status = 1


class InputError(RaynpuError):
    """Raised when a setting, a file or an argument is wrong, and the user must change it. The exit status is 2.

    Examples are an unknown config key, a missing or damaged data file, and a change of settings with which a run cannot
    resume. Most are found before training starts, but data that changes during a job raises it later. Running the same
    command again fails again until the input is changed.
    """

    exit_status = 2


class RunFailed(RaynpuError):
    """Raised when a run or another command has started and cannot finish. The exit status is 1.

    Examples are a worker's failure that recovery gives up on, no workers within the time limit, a long outage of the
    data's store, and a checkpoint or an export that cannot be written. Committed checkpoints are kept, so running the
    job again resumes from the newest one.
    """


class Refusal(RunFailed):
    """A service rejects a request, and retrying will not help until someone acts. The message has the remedy."""


class Interrupted(RaynpuError):
    """Raised when a run, an evaluation, a sweep or a self-test is asked to stop. The exit status is 130.

    The request is Ctrl-C, SIGTERM, SIGHUP or `ray job stop`. Training saves a checkpoint first if it can, and running
    the job again resumes it. Ctrl-C while following a submitted job raises this too, but that job keeps running.
    """

    exit_status = 130
