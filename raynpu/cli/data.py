"""The commands for training data: `prepare` and `preview`."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raynpu.cli.common import AsJson, Layers, libraries_to_stderr, print_json, print_rows

if TYPE_CHECKING:
    from raynpu.commands.preview import Span, TextSample

# Control characters are escaped, so that a corpus cannot send commands to the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_OPEN = "\u27e6"
_CLOSE = "\u27e7"


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT... [key=value...]", help="Files or globs, then settings of `data` and `cluster`."
        ),
    ],
    output: Annotated[str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin, .idx and .record.json.")],
    tokenizer: Annotated[
        str | None, typer.Option(help="As data.tokenizer, or `bpe:SIZE` to train one and save it beside the output.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Encode text, JSON Lines or Parquet as a Megatron .bin/.idx pair."""
    from raynpu.commands import prepare

    with libraries_to_stderr():
        written = prepare.prepare(inputs, tokenizer, output)
    if as_json:
        print_json(written)
    else:
        print_rows({name: f"{value:,}" if isinstance(value, int | float) else value for name, value in written.items()})


def preview(
    layers: Layers = None,
    step: Annotated[int, typer.Option(min=1, help="The step whose samples to show.")] = 1,
    samples: Annotated[int | None, typer.Option(min=1, help="How many of them: 1 text, or 8 images.")] = None,
    output: Annotated[str | None, typer.Option(help="The sheet of images; preview.png by default.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show samples as they will be trained on, with their targets marked. Starts no Ray."""
    from raynpu import local_api

    with libraries_to_stderr():
        shown = local_api.preview(*layers or [], step=step, samples=samples, output=output)
    if as_json:
        print_json(shown)
    elif "sheet" in shown:
        _print_class_shares(shown)
    else:
        _print_texts(step, shown["samples"])


def _print_class_shares(shown: dict[str, Any]) -> None:
    for split, found in shown["splits"].items():
        typer.secho(
            f"{split}: {found['images']:,} images; {found['ignored_share']:.2%} of the pixels ignored", bold=True
        )
        for name, of_class in found["classes"].items():
            typer.echo(f"  {of_class['share']:8.3%}  in {of_class['images']:>7,} images  {_printable(name)}")
    typer.echo(f"Bands: {shown['bands']}. Value range: {shown['value_range']}. The samples are in {shown['sheet']}.")


def _printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _print_texts(step: int, shown: "list[TextSample]") -> None:
    for number, sample in enumerate(shown, 1):
        padding = f", {sample['padding']:,} of padding" if sample["padding"] else ""
        counts = f"{sample['tokens']:,} tokens{padding}. Its {sample['targets']:,} targets are in {_OPEN} {_CLOSE}"
        typer.secho(f"Step {step}, sample {number}: {counts}.", bold=True)
        for index, spans in enumerate(sample["documents"], 1):
            if len(sample["documents"]) > 1:
                typer.secho(f"--- document {index} of {len(sample['documents'])} ---", dim=True)
            typer.echo("".join(map(_format_span, spans)))
        typer.echo()


def _format_span(span: "Span") -> str:
    text = _printable(span["text"])
    return typer.style(f"{_OPEN}{text}{_CLOSE}", fg="green") if span["target"] else text
