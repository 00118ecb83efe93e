"""Continues text with a trained model, for the closing sample and for `mlflow.pyfunc`."""

from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from raynpu.tasks.lm.tokenizer import Tokenizer, load_tokenizer


def continue_tokens(model: Any, tokenizer: Tokenizer, prompt: list[int], count: int, seed: int = 0) -> list[int]:
    """Samples from the 40 likeliest tokens at temperature 0.8. A full context slides on by half its length."""
    context = max(getattr(model.config, "max_position_embeddings", None) or 2048, 2)
    options = {
        "do_sample": True,
        "top_k": 40,
        "temperature": 0.8,
        "pad_token_id": 0,
        "eos_token_id": tokenizer.end_of_text,
    }
    # The rows that pad the vocabulary spell nothing.
    options["suppress_tokens"] = list(range(tokenizer.size, model.config.vocab_size)) or None
    new: list[int] = []
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        while len(new) < count and new[-1:] != [tokenizer.end_of_text]:
            window = torch.tensor([(prompt + new)[-(context // 2 if new else context - 1) :]])
            room = min(count - len(new), context - window.shape[1])
            output = model.eval().generate(
                window, attention_mask=torch.ones_like(window), max_new_tokens=room, **options
            )
            new += output[0, window.shape[1] :].tolist()
    return new


class _Continuations:
    def __init__(self, folder: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, use_safetensors=True)
        self._tokenizer = load_tokenizer(folder)

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, prompts: Any, params: Any = None) -> list[str]:
        encoded = self._tokenizer.encode([str(prompt) or "\n" for prompt in np.ravel(prompts)])
        return [self._tokenizer.decode(continue_tokens(self._model, self._tokenizer, ids, 64)) for ids in encoded]


def _load_pyfunc(folder: str) -> _Continuations:
    """MLflow calls this by name. Logged models name this module, so neither may move."""
    return _Continuations(folder)
