"""`raynpu inspect`."""

from typing import Annotated

import typer

from raynpu.cli.common import AsJson, print_json, print_rows, print_table


def inspect(file: Annotated[str, typer.Argument()], as_json: AsJson = False) -> None:
    """Summarise a rank table, hccn.conf, saved npu-smi output, token file or checkpoint."""
    from raynpu.diagnostics.inspection import summarize

    summary = summarize(file)
    if as_json:
        print_json(summary)
        return
    print_table(summary.pop("devices", []))
    summary["defects"] = "\n".join(summary.get("defects", []))
    for name, value in summary.items():
        if isinstance(value, dict):
            summary[name] = ", ".join(f"{key} {item}" for key, item in value.items() if item is not None)
    print_rows({name: None if value is None else str(value) for name, value in summary.items()})
