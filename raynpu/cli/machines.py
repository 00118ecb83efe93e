"""The commands that examine nodes and devices: `doctor`, `inspect` and `rank-table`."""

from dataclasses import asdict
from typing import Annotated

import typer

from raynpu.accelerators.npu.hccn import DEFAULT_PATH
from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json, print_rows, print_table


def doctor(layers: Layers = None, as_json: AsJson = False) -> None:
    """Check each node's software and devices, the storage and MLflow."""
    from raynpu.config.loading import load_config
    from raynpu.diagnostics.doctor import run_doctor_checks

    with libraries_to_stderr():
        checks = run_doctor_checks(load_config(layers or []))
    passed = all(check.status != "fail" for _, check in checks)
    if as_json:
        print_json({"passed": passed, "checks": [{"node": node, **asdict(check)} for node, check in checks]})
    else:
        width = max(len(f"{node} {check.name}") for node, check in checks)
        for node, check in checks:
            fix = f"  Fix: {check.fix}" if check.fix else ""
            print(f"{check.status.upper():<5}{f'{node} {check.name}':<{width}}  {check.detail}{fix}")
    raise typer.Exit(0 if passed else 1)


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


def rank_table(
    layers: Layers = None,
    output: Annotated[str | None, typer.Option(help="Write the table here, instead of printing it.")] = None,
    hccn: Annotated[str, typer.Option(help="Where each node keeps its devices' addresses.")] = DEFAULT_PATH,
    as_json: AsJson = False,
) -> None:
    """Write an HCCL rank table for the cluster."""
    from raynpu.config.loading import load_config
    from raynpu.diagnostics.tables import cluster_rank_table
    from raynpu.storage import Location

    with libraries_to_stderr():
        table = cluster_rank_table(load_config(layers or []).cluster, hccn)
    if output:
        Location.parse(output).write([table.encode()])
    if as_json or not output:
        print(table.strip())
