"""`raynpu rank-table`."""

from typing import Annotated

import typer

from raynpu.accelerators.npu.hccn import DEFAULT_PATH
from raynpu.cli.common import AsJson, Layers, libraries_to_stderr


def rank_table(
    layers: Layers = None,
    output: Annotated[str | None, typer.Option(help="Write the table here, instead of printing it.")] = None,
    hccn: Annotated[str, typer.Option(help="Where each node keeps its devices' addresses.")] = DEFAULT_PATH,
    as_json: AsJson = False,
) -> None:
    """Write an HCCL rank table for the cluster."""
    from raynpu.config.loading import load_config
    from raynpu.diagnostics.tables import cluster_rank_table
    from raynpu.storage import Location

    with libraries_to_stderr():
        table = cluster_rank_table(load_config(layers or []).cluster, hccn)
    if output:
        Location.parse(output).write([table.encode()])
    if as_json or not output:
        print(table.strip())
