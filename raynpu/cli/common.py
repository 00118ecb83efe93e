"""What the commands share: their arguments, and keeping standard output for the result."""

import json
import sys
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, Any

import typer

from raynpu.redaction import redact_all

Layers = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG...] [key=value...]", help="YAML files, merged from left to right, then overrides."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def libraries_to_stderr() -> AbstractContextManager[Any]:
    return redirect_stdout(sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(redact_all(value)))


def print_rows(rows: dict[str, str | None]) -> None:
    width = max(map(len, rows)) + 2
    for label, text in rows.items():
        if text:
            print(f"{label:<{width}}" + text.replace("\n", "\n" + " " * width))
