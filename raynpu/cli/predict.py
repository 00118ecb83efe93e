"""`raynpu predict`."""

from typing import Annotated

import typer

from raynpu.cli.common import AsJson, Layers, SourceName, libraries_to_stderr, print_json


def predict(
    source: SourceName,
    images: Annotated[str, typer.Argument(metavar="IMAGES", help="An image, a folder of them, or a glob.")],
    output: Annotated[str, typer.Option(help="Gets masks/ and overlays/.")],
    layers: Layers = None,
    as_json: AsJson = False,
) -> None:
    """Write a palette mask and an overlay for each image, on this machine."""
    with libraries_to_stderr():
        from raynpu.commands.predict import predict_images

        count = predict_images(source, images, output, list(layers or []))
    if as_json:
        print_json({"images": count, "output": output})
    else:
        print(f"Wrote {count} masks and overlays to {output}.")
