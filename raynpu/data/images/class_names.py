"""Compares class names, and finds those that differ only in spelling."""

import re
import unicodedata
from pathlib import Path

from raynpu.errors import InputError


def is_background(name: str) -> bool:
    return _loosely(name) == "background"


def check_spelling(names: dict[str, Path | str]) -> None:
    """Refuses names from different files that differ only in case or spacing, and so may be one class or two.

    `names` maps each name to the file or setting that has it.
    """
    seen: dict[str, str] = {}
    for name, place in names.items():
        if (other := seen.setdefault(_loosely(name), name)) != name and names[other] != place:
            raise InputError(
                f"{names[other]} has the category {other!r}, and {place} has {name!r}. If they are one class, spell "
                "them alike. If they are two, name both in data.classes."
            )


def check_against(classes: list[str], names: dict[str, Path]) -> None:
    """Refuses labels that would be left out by mistake: a name is a misspelt class, or no name is a class."""
    for name, place in names.items():
        if name not in classes and not is_background(name):
            check_spelling({**dict.fromkeys(classes, "data.classes"), name: place})
    if names and not names.keys() & set(classes):
        name, place = next(iter(names.items()))
        raise InputError(f"No category of {place}, such as {name!r}, is among data.classes, such as {classes[-1]!r}.")


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())
