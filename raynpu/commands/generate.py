"""Continues a text with a language model, or has it answer in a chat."""

import logging
from typing import Any

from raynpu.config.layers import Layer, collect
from raynpu.errors import InputError
from raynpu.launch.local import local_accelerator
from raynpu.models.causal_lm.generation import Prompter, Sampling
from raynpu.sources.source import open_task
from raynpu.sources.tokenizer_checks import check_tokenizer_is_named, is_tokenizer_unknown
from raynpu.tasks.lm.task import LanguageModelTask


def generate_text(
    name: str,
    layers: list[Layer],
    prompt: str | list[dict[str, Any]],
    sampling: Sampling,
    chat: bool | None = None,
    tools: list[dict[str, Any]] | None = None,
) -> tuple[str, int]:
    """Returns the assistant's answer or the prompt with its continuation, and the number of new tokens."""
    if sampling.count < 1 or sampling.top_k < 1 or not sampling.temperature >= 0:
        raise InputError("max_tokens and top_k must be at least 1, and temperature at least 0.")
    needs_chat = not isinstance(prompt, str) or bool(tools)
    if needs_chat and chat is False:
        raise InputError("Messages, a system prompt and tools need the chat template, which is switched off.")
    source, task = open_task(name, layers)
    if not isinstance(task, LanguageModelTask):
        raise InputError(f"{source} is not a language model. Try `raynpu predict`.")
    check_tokenizer_is_named(task, source.config, source)
    if is_tokenizer_unknown(source.config) and "tokenizer" not in collect(layers).tree.get("data", {}):
        raise InputError(f"{source} was trained on token files, and has no tokenizer. Name theirs as data.tokenizer.")
    is_chat = (needs_chat or task.config.data.format == "chat") if chat is None else chat
    if chat is None and not is_chat and task.tokenizer.has_chat_template:
        logging.getLogger("raynpu").warning("Continuing the prompt as plain text. For a chat, add --chat (chat=True).")
    prompter = Prompter(task.tokenizer, is_chat)
    tokens = prompter.encode(prompt, tools)
    model = task.model_spec.restore(source.weights(task)).to(local_accelerator(task.config).device)
    added = prompter.continue_tokens(model, tokens, sampling)
    return prompter.decode_new(added) if is_chat else task.tokenizer.decode(tokens + added), len(added)
