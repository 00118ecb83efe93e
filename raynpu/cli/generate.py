"""`raynpu generate`."""

from typing import Annotated

import typer

from raynpu.cli.common import AsJson, Layers, SourceName, libraries_to_stderr, print_json
from raynpu.errors import InputError


def generate(
    source: SourceName,
    layers: Layers = None,
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "\n",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=1, help="Sample from this many likeliest tokens.")] = 40,
    seed: int = 0,
    as_json: AsJson = False,
) -> None:
    """Continue a text with a language model, on this machine."""
    with libraries_to_stderr():
        from raynpu.cluster.local import local_accelerator
        from raynpu.driver.source import open_task
        from raynpu.tasks.lm.generation import Sampling, continue_tokens
        from raynpu.tasks.lm.task import LanguageModelTask

        opened, task = open_task(source, list(layers or []))
        if not isinstance(task, LanguageModelTask):
            raise InputError(f"{opened} is not a language model. Try `raynpu predict`.")
        model = task._restore(opened.weights(task)).to(local_accelerator(task.config).device)
        (tokens,) = task.tokenizer.encode([prompt or "\n"])
        added = continue_tokens(model, task.tokenizer, tokens, Sampling(max_tokens, temperature, top_k, seed))
    text = task.tokenizer.decode(tokens + added)
    if as_json:
        print_json({"text": text, "tokens": len(added)})
    else:
        print(text)
