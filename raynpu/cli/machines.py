"""The commands that examine nodes and devices: `doctor`, `selftest`, `inspect` and `rank-table`."""

from dataclasses import asdict
from typing import Annotated, Any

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


def selftest(
    layers: Layers = None,
    acceptance: Annotated[bool, typer.Option("--acceptance", help="Also check training and fused operators.")] = False,
    report: Annotated[
        str | None, typer.Option(help="Write a report without host names here. --acceptance writes one anyway.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Prove that the cluster's collectives work, and measure them."""
    from raynpu.config.loading import load_config
    from raynpu.diagnostics.selftest import anonymize_report, selftest
    from raynpu.storage import Location

    with libraries_to_stderr():
        result = selftest(list(layers or []), acceptance)
    target = Location.parse(report) if report else None
    if acceptance and not target:
        target = Location.parse(load_config(layers or []).run.storage) / "acceptance-report.json"
    if as_json:
        print_json(result | {"report": str(target) if target else None})
    else:
        _print_selftest(result, f" The report is {target}." if target else "")
    if target:
        target.write_json(anonymize_report(result))
    raise typer.Exit(0 if result["passed"] else 1)


def _print_selftest(result: dict[str, Any], suffix: str) -> None:
    print_table([{name: value for name, value in d.items() if name != "node_rank"} for d in result["devices"]])
    print_table(result["timings"])
    print_table(
        [
            {name: stage[name] for name in ("engine", "loss_difference", "tolerance")}
            for stage in result.get("training", [])
        ]
    )
    if speed := result["speed"]:
        _print_speed(speed)
    for problem in result["problems"]:
        print(problem["text"])
    passed = sum(check["passed"] for check in result["checks"])
    outcome = "Passed" if result["passed"] else "FAILED"
    print(f"{outcome}: {passed} of {len(result['checks'])} checks are right on {result['workers']} ranks.{suffix}")


def _print_speed(speed: dict[str, Any]) -> None:
    print(
        f"Forward and backward on rank 0, for {speed['model']} on {speed['tokens']:,} tokens in {speed['precision']}:"
    )
    print_table(speed["operators"])
    print_table(speed["steps"])
    if speed["turn_off"]:
        print(f"These are slower than their plain forms. Set 'engine.disabled_kernels=[{','.join(speed['turn_off'])}]'")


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
