"""`raynpu doctor`."""

from dataclasses import asdict

import typer

from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json


def doctor(layers: Layers = None, as_json: AsJson = False) -> None:
    """Check each node's software and devices, the storage and MLflow."""
    from raynpu.config.loading import load_config
    from raynpu.diagnostics.doctor import examine

    with libraries_to_stderr():
        checks = examine(load_config(layers or []))
    passed = all(check.status != "fail" for _, check in checks)
    if as_json:
        print_json({"passed": passed, "checks": [{"node": node, **asdict(check)} for node, check in checks]})
    else:
        width = max(len(f"{node} {check.name}") for node, check in checks)
        for node, check in checks:
            fix = f"  Fix: {check.fix}" if check.fix else ""
            print(f"{check.status.upper():<5}{f'{node} {check.name}':<{width}}  {check.detail}{fix}")
    raise typer.Exit(0 if passed else 1)
