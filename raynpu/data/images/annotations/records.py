"""Reads the JSON and text files of labelling tools, with errors that name the faulty record and field."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from raynpu.errors import InputError

_Content = TypeVar("_Content")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def validated(content: object, form: TypeAdapter[_Content], path: Path, tool: str) -> _Content:
    """Validates JSON content against `form`, and returns it. A number may be in quotes, or have a decimal point."""
    try:
        return form.validate_python(content)
    except ValidationError as error:
        problem = error.errors()[0]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"][:3])
    fault = (
        "is missing" if problem["type"] == "missing" else f"is {json.dumps(problem['input'])[:60]}. {problem['msg']}"
    )
    raise InputError(f"{path} is not a {tool} file that can be read: {place.lstrip('.') or 'its content'} {fault}.")


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Returns the number and the stripped text of each line that is not blank."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]


def lines_of(path: Path) -> list[str]:
    return [line for _, line in numbered_lines(path)]
