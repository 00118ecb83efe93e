"""The arguments and the output functions that the commands share."""

import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Annotated, TextIO

import typer

from raynpu.redaction import redact_all

Layers = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG...] [key=value...]", help="YAML files, merged from left to right, then overrides."),
]
SourceName = Annotated[
    str,
    typer.Argument(metavar="SOURCE", help="A run, RUN@best, RUN@500, a checkpoint, an MLflow address or a model."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def libraries_to_stderr() -> AbstractContextManager[TextIO]:
    """Redirects standard output to standard error, so that only a command's result goes to the former."""
    return redirect_stdout(sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(redact_all(value)))


def print_rows(rows: dict[str, str | None]) -> None:
    """Prints labels and texts in two columns, and leaves out the rows that have no text."""
    width = max(map(len, rows)) + 2
    for label, text in rows.items():
        if text:
            print(f"{label:<{width}}" + text.replace("\n", "\n" + " " * width))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Prints the rows as a table, without the columns that are None in every row."""
    if not rows:
        return
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [name for name in names if any(row.get(name) is not None for row in rows)]
    cells = [columns, *([_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print()


def _cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float) and abs(value) < 1e4:
        return f"{value:.4g}"
    return str(value)
