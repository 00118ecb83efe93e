"""`raynpu export`."""

from typing import Annotated

import typer

from raynpu.cli.common import AsJson, Layers, SourceName, libraries_to_stderr, print_json, print_rows


def export(
    source: SourceName,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    layers: Layers = None,
    register: Annotated[str | None, typer.Option(help="Also add it to MLflow's registry, under this name.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a folder that transformers or segmentation_models_pytorch loads."""
    from raynpu.accelerators.kinds import without_torch_npu
    from raynpu.commands import export

    with libraries_to_stderr(), without_torch_npu():
        written = export.export(source, directory, list(layers or []), register)
    (print_json if as_json else print_rows)(written)
