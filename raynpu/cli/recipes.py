"""`raynpu recipes`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from raynpu.errors import InputError

_RECIPES = (Path(__file__).parents[1] / "recipes").resolve()


def recipes(folder: Annotated[Path | None, typer.Argument(help="A new folder to copy them to.")] = None) -> None:
    """List the recipes and cluster files that come with raynpu, or copy them."""
    if folder:
        if folder.exists():
            raise InputError(f"{folder} exists. Nothing was written.")
        shutil.copytree(_RECIPES, folder)
    print(*sorted(path for path in (folder or _RECIPES).rglob("*") if path.is_file()), sep="\n")
