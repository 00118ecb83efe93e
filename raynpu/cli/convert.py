"""`raynpu convert`."""

import importlib
import sys
from enum import StrEnum
from typing import Annotated

import typer

from raynpu.cli.common import AsJson, libraries_to_stderr, print_json
from raynpu.errors import InputError


class Origin(StrEnum):
    neox = "neox"
    segmentron = "segmentron"


def convert(
    origin: Origin,
    arguments: Annotated[list[str], typer.Argument(metavar="FILE... [key=value...]")],
    devices: Annotated[int, typer.Option(min=1, help="The devices that the config was written for.")],
    as_json: AsJson = False,
) -> None:
    """Print raynpu's YAML for another trainer's config. Opens no data path."""
    from raynpu.config.layers import collect, flatten, is_override, merge
    from raynpu.config.loading import load_config
    from raynpu.config.text import dump_yaml
    from raynpu.tasks import section_types

    files = [argument for argument in arguments if not is_override(argument)]
    overrides = [argument for argument in arguments if is_override(argument)]
    if not files:
        raise InputError(f"Name the {origin} config file to convert.")
    given = collect(overrides).tree
    with libraries_to_stderr():
        importer = importlib.import_module(f"raynpu.importers.{origin}")
        conversion = importer.convert(files, devices, dict(flatten(given)))
        load_config([conversion.config, *overrides], section_types)
    config = merge(conversion.config, given)
    if as_json:
        print_json({"config": config, "notes": conversion.notes})
        return
    for note in conversion.notes:
        print(f"Note: {note}", file=sys.stderr)
    print(dump_yaml(config), end="")
