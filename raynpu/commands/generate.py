"""Continues a text with a language model."""

from raynpu.cluster.local import local_accelerator
from raynpu.config.layers import Layer
from raynpu.driver.source import open_task
from raynpu.errors import InputError
from raynpu.models.causal_lm.generation import Sampling, continue_tokens
from raynpu.tasks.lm.task import LanguageModelTask


def continue_text(name: str, layers: list[Layer], prompt: str, sampling: Sampling) -> tuple[str, int]:
    """The prompt with its continuation, and the number of tokens that were added."""
    source, task = open_task(name, layers)
    if not isinstance(task, LanguageModelTask):
        raise InputError(f"{source} is not a language model. Try `raynpu predict`.")
    model = task.model_spec.restore(source.weights(task)).to(local_accelerator(task.config).device)
    tokens = task.tokenizer.encode_prompt(prompt)
    added = continue_tokens(model, task.tokenizer, tokens, sampling)
    return task.tokenizer.decode(tokens + added), len(added)
