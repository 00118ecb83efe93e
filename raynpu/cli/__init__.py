"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import typer

from raynpu.cli import configs, data, evaluate, machines, models, runs, selftest, train, verify
from raynpu.errors import RaynpuError
from raynpu.redaction import redact

# In the order of `raynpu --help`. Each command's docstring is its help text.
COMMANDS: list[Callable[..., None]] = [
    train.train,
    configs.plan,
    data.preview,
    train.sweep,
    runs.runs,
    runs.status,
    configs.recipes,
    evaluate.evaluate,
    verify.verify,
    models.export,
    models.generate,
    models.predict,
    data.prepare,
    configs.convert,
    runs.sync,
    machines.doctor,
    selftest.selftest,
    machines.inspect,
    machines.rank_table,
]


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    app = _application("Train on Ascend NPUs, GPUs or CPUs, with Ray Train, DDP or DeepSpeed, and MLflow.")
    for command in COMMANDS:
        app.command()(command)
    _run(app, arguments, "raynpu")


def run_script(command: Callable[..., None]) -> NoReturn:
    """Runs one command as a script of its own, as the scripts in `jobs/` do."""
    app = _application(None)
    app.command()(command)
    _run(app, None, None)


def _application(description: str | None) -> typer.Typer:
    return typer.Typer(
        help=description,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def _run(app: typer.Typer, arguments: Sequence[str] | None, name: str | None) -> NoReturn:
    """Runs the application and exits. A raynpu error or an OSError is printed without a traceback."""
    code: Any = 0
    # Importing torch and transformers creates a million long-lived objects, which each collection would scan.
    gc.set_threshold(100_000)
    try:
        app(arguments, prog_name=name)
    except RaynpuError as error:
        print(redact(str(error) if error.exit_status == 130 else f"Error: {error}"), file=sys.stderr)
        code = error.exit_status
    except OSError as error:
        print(redact(f"Error: {error}"), file=sys.stderr)
        code = 1
    except SystemExit as system_exit:
        code = system_exit.code
    if any(thread.name == "raynpu-rank" for thread in threading.enumerate()):
        # A rank that is stuck in a collective would hold up the interpreter's exit.
        sys.stdout.flush()
        os._exit(code or 0)
    # Without this, the interpreter's exit would scan all long-lived objects several more times.
    gc.freeze()
    sys.exit(code)
