"""The ways in which a command ends badly, each with its exit status."""


class RaynpuError(Exception):
    """An error whose message is complete: it is shown without a traceback."""

    exit_status = 1


class InputError(RaynpuError):
    """A key, file or value that the user must change."""

    exit_status = 2


class RunFailed(RaynpuError):
    """A run or a check that started and could not finish."""


class Refusal(RunFailed):
    """A service answers, and will not do this until someone acts. The message has the remedy."""


class Interrupted(RaynpuError):
    """A run that was asked to stop. Running it again resumes it."""

    exit_status = 130
