"""`raynpu preview`."""

import re
from typing import Annotated, Any

import typer

from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json

# A corpus must not be able to command the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OPEN, _CLOSE = "\u27e6", "\u27e7"


def preview(
    layers: Layers = None,
    step: Annotated[int, typer.Option(min=1, help="The step whose samples to show.")] = 1,
    samples: Annotated[int, typer.Option(min=1, help="How many of them.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show samples as they will be trained on, with their targets marked. Starts no Ray."""
    from raynpu.accelerators.kinds import without_torch_npu
    from raynpu.api import training_config

    with libraries_to_stderr(), without_torch_npu():
        config = training_config(list(layers or []))
        from raynpu.commands.preview import preview_samples

        shown = preview_samples(config, step, samples)
    if as_json:
        print_json({"step": step, "samples": shown})
        return
    for number, sample in enumerate(shown, 1):
        padding = f", {sample['padding']:,} of padding" if sample["padding"] else ""
        counts = f"{sample['tokens']:,} tokens{padding}. Its {sample['targets']:,} targets are in {_OPEN} {_CLOSE}"
        typer.secho(f"Step {step}, sample {number}: {counts}.", bold=True)
        for index, spans in enumerate(sample["documents"], 1):
            if len(sample["documents"]) > 1:
                typer.secho(f"--- document {index} of {len(sample['documents'])} ---", dim=True)
            typer.echo("".join(map(_marked, spans)))
        typer.echo()


def _marked(span: dict[str, Any]) -> str:
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], span["text"])
    return typer.style(f"{_OPEN}{text}{_CLOSE}", fg="green") if span["target"] else text
