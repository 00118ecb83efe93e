"""`raynpu generate`."""

from typing import Annotated, Any

import typer

from raynpu.cli.common import AsJson, Layers, SourceName, libraries_to_stderr, print_json


def generate(
    source: SourceName,
    layers: Layers = None,
    prompt: Annotated[str, typer.Option(help="The text to continue, or the user's message in a chat.")] = "\n",
    system: Annotated[str | None, typer.Option(help="A chat's system prompt.")] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Apply the chat template. The default is to, where data.format=chat.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=1, help="Sample from this many likeliest tokens.")] = 40,
    seed: int = 0,
    as_json: AsJson = False,
) -> None:
    """Continue a text with a language model, or have it answer in a chat, on this machine."""
    with libraries_to_stderr():
        from raynpu.commands.generate import generate_text
        from raynpu.models.causal_lm.generation import Sampling

        messages: list[dict[str, Any]] = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
        sampling = Sampling(max_tokens, temperature, top_k, seed)
        text, added = generate_text(source, list(layers or []), prompt if system is None else messages, sampling, chat)
    if as_json:
        print_json({"text": text, "tokens": added})
    else:
        print(text)
