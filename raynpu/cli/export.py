"""`raynpu export`."""

from typing import Annotated, Literal

import typer

from raynpu.cli.common import AsJson, Layers, SourceName, libraries_to_stderr, print_json, print_rows


def export(
    source: SourceName,
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    layers: Layers = None,
    register: Annotated[str | None, typer.Option(help="Also add it to MLflow's registry, under this name.")] = None,
    dtype: Annotated[Literal["fp32", "bf16", "fp16"], typer.Option(help="The type of the weights.")] = "fp32",
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run as the adapter that peft loads, instead of merged.")
    ] = False,
    as_json: AsJson = False,
    form: Annotated[
        Literal["safetensors", "onnx"],
        typer.Option("--format", help="`onnx` adds model.onnx, a segmentation model with its preprocessing."),
    ] = "safetensors",
    size: Annotated[
        str | None, typer.Option(metavar="HEIGHTxWIDTH", help="Make the ONNX graph take one image of this size only.")
    ] = None,
) -> None:
    """Write a folder that transformers or segmentation_models_pytorch loads, or ONNX."""
    from raynpu.accelerators.kinds import without_torch_npu
    from raynpu.commands import export

    with libraries_to_stderr(), without_torch_npu():
        written = export.export(source, directory, list(layers or []), register, dtype, adapter, form == "onnx", size)
    (print_json if as_json else print_rows)(written)
