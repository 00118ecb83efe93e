"""`raynpu runs`."""

from typing import Annotated

import typer

from raynpu.cli.common import AsJson, print_json, print_table


def runs(
    storage: Annotated[str | None, typer.Argument(help="A path or URI. The default is that of run.storage.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the runs in a storage, with their state, step and best metric."""
    from raynpu.config.schema import RunConfig
    from raynpu.run.status import list_runs
    from raynpu.storage import Location

    location = Location.parse((storage or RunConfig().storage).removeprefix("run.storage="))
    rows = list_runs(location)
    if as_json:
        print_json({"runs": rows})
    elif rows:
        print_table(rows)
    else:
        print(f"{location} holds no runs.")
