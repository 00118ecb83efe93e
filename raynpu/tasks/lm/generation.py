"""Continues text with a trained model, for the closing sample and for `mlflow.pyfunc`."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from raynpu.tasks.lm.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Sampling:
    count: int
    temperature: float = 0.8
    top_k: int = 40
    seed: int = 0


def continue_tokens(model: Any, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling) -> list[int]:
    """A full context slides on by half its length."""
    context = max(getattr(model.config, "max_position_embeddings", None) or 2048, 2)
    options: dict[str, Any] = {"do_sample": sampling.temperature > 0, "pad_token_id": 0}
    options |= {"top_k": sampling.top_k, "temperature": sampling.temperature} if sampling.temperature else {}
    # The rows that pad the vocabulary spell nothing.
    options["suppress_tokens"] = list(range(tokenizer.size, model.config.vocab_size)) or None
    options["eos_token_id"] = tokenizer.end_of_text
    new: list[int] = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(sampling.seed)
        while len(new) < sampling.count and new[-1:] != [tokenizer.end_of_text]:
            window = torch.tensor([(prompt + new)[-(context // 2 if new else context - 1) :]], device=model.device)
            room = min(sampling.count - len(new), context - window.shape[1])
            output = model.generate(window, attention_mask=torch.ones_like(window), max_new_tokens=room, **options)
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
        return [
            self._tokenizer.decode(continue_tokens(self._model, self._tokenizer, ids, Sampling(64))) for ids in encoded
        ]


def _load_pyfunc(folder: str) -> _Continuations:
    """MLflow calls this by name. Logged models name this module, so neither may move."""
    return _Continuations(folder)
