"""`raynpu evaluate`. Users' copies of jobs/evaluate.py import this module by its path."""

from dataclasses import asdict

from raynpu.cli.common import AsJson, Layers, SourceName, libraries_to_stderr, print_json, print_rows


def evaluate(source: SourceName, layers: Layers = None, as_json: AsJson = False) -> None:
    """Score a model on data.val, or on the part that eval.split names."""
    import raynpu.api as api

    with libraries_to_stderr():
        result = api.evaluate(source, *layers or [])
    if as_json:
        print_json(asdict(result))
    else:
        print_rows(
            {name: f"{value:,}" if isinstance(value, int) else f"{value:.4f}" for name, value in result.metrics.items()}
        )
