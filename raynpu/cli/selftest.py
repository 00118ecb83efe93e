"""`raynpu selftest`. Users' copies of jobs/selftest.py import this module by its path."""

from typing import Annotated, Any

import typer

from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json, print_table


def selftest(
    layers: Layers = None,
    acceptance: Annotated[bool, typer.Option("--acceptance", help="Also check operators, models, training.")] = False,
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
    print_table([{name: row[name] for name in ("family", "precision", "agrees")} for row in result["verify"]])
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
