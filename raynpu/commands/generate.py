"""Continues texts with a language model, or has it answer in a chat."""

import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from raynpu.config.layers import Layer, collect
from raynpu.errors import InputError
from raynpu.launch.local import local_accelerator
from raynpu.models.causal_lm.generation import Generated, Prompter, Sampling
from raynpu.sources.source import open_task
from raynpu.sources.tokenizer_checks import check_tokenizer_is_named, is_tokenizer_unknown
from raynpu.tasks.lm.task import LanguageModelTask


@dataclass(frozen=True)
class ChatOptions:
    """Whether to apply the chat template, where None leaves that to the prompts and the model, and what to give it."""

    is_chat: bool | None = None
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, object] = field(default_factory=dict)


def generate_texts(
    name: str, layers: list[Layer], prompts: list[Any], sampling: Sampling, chat: ChatOptions
) -> list[Generated]:
    """Returns the assistant's answer to each prompt, or each prompt with its continuation."""
    if sampling.count < 1 or sampling.top_k < 1 or not sampling.temperature >= 0:
        raise InputError("max_tokens and top_k must be at least 1, and temperature at least 0.")
    if sampling.top_p is not None and not 0 < sampling.top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1; it is {sampling.top_p}.")
    if not prompts or not all(isinstance(prompt, str | list) for prompt in prompts):
        raise InputError("The prompt must be a text, a list of messages, or a list of one or more of either.")
    needs_chat = bool(chat.tools or chat.variables) or not all(isinstance(prompt, str) for prompt in prompts)
    if needs_chat and chat.is_chat is False:
        raise InputError("Messages, a system prompt, tools and variables need the chat template, and chat is off.")
    source, task = open_task(name, layers)
    if not isinstance(task, LanguageModelTask):
        raise InputError(f"{source} is not a language model. Try `raynpu predict`.")
    check_tokenizer_is_named(task, source.config, source)
    if is_tokenizer_unknown(source.config) and "tokenizer" not in collect(layers).tree.get("data", {}):
        raise InputError(f"{source} was trained on token files, and has no tokenizer. Name theirs as data.tokenizer.")
    is_chat = (needs_chat or task.config.data.format == "chat") if chat.is_chat is None else chat.is_chat
    if chat.is_chat is None and not is_chat and task.tokenizer.has_chat_template:
        logging.getLogger("raynpu").warning("Continuing the prompt as plain text. For a chat, add --chat (chat=True).")
    prompter = Prompter(task.tokenizer, is_chat)
    encoded = [prompter.encode(prompt, chat.tools, chat.variables) for prompt in prompts]
    model = task.model_spec.restore(source.weights(task)).to(local_accelerator(task.config).device)
    repeats = Counter[tuple[int, ...]]()
    results = []
    for tokens in encoded:
        own_sampling = replace(sampling, seed=sampling.seed + repeats[tuple(tokens)])
        results.append(prompter.generate(model, tokens, own_sampling, with_prompt=not is_chat))
        repeats[tuple(tokens)] += 1
    return results
