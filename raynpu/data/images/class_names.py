"""The names that labelling tools give to classes."""

import re
import unicodedata
from pathlib import Path

from raynpu.errors import InputError


def is_background(name: str) -> bool:
    return _loosely(name) == "background"


def check_spelling(names: dict[str, Path | str]) -> None:
    """`names` has a file for each. Two that differ in case or spacing alone may be one class or two."""
    seen: dict[str, str] = {}
    for name, place in names.items():
        if (other := seen.setdefault(_loosely(name), name)) != name and names[other] != place:
            raise InputError(
                f"{names[other]} has the category {other!r}, and {place} has {name!r}. If they are one class, spell "
                "them alike. If they are two, name both in data.classes."
            )


def check_against(classes: list[str], names: dict[str, Path]) -> None:
    """A name that is no class is left out, which must not happen to one that is only spelt differently."""
    for name, place in names.items():
        if name not in classes and not is_background(name):
            check_spelling({**dict.fromkeys(classes, "data.classes"), name: place})
    if names and not names.keys() & set(classes):
        name, place = next(iter(names.items()))
        raise InputError(f"No category of {place}, such as {name!r}, is among data.classes, such as {classes[-1]!r}.")


def _loosely(name: str) -> str:
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())
