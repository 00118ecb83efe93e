"""`raynpu sync`."""

from typing import Annotated

import typer

from raynpu.cli.common import AsJson, libraries_to_stderr, print_json


def sync(
    run: Annotated[str, typer.Argument(help="The run's folder or URI.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value...]", help="Such as mlflow.uri=URI.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Deliver to MLflow what it lacks of a run."""
    from raynpu.commands.sync import sync_run

    with libraries_to_stderr():
        run_id = sync_run(run, overrides or [])
    if as_json:
        print_json({"mlflow_run_id": run_id})
    else:
        print(f"MLflow run {run_id} is up to date.")
