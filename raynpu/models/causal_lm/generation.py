"""Continues text with a trained model, for the closing sample and for `mlflow.pyfunc`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from raynpu.data.text.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Sampling:
    count: int
    temperature: float = 0.8
    top_k: int = 40
    seed: int = 0


def continue_tokens(model: Any, tokenizer: Tokenizer, prompt: list[int], sampling: Sampling) -> list[int]:
    """A full context slides on by half its length."""
    context = max(getattr(model.config, "max_position_embeddings", None) or 2048, 2)
    options: dict[str, Any] = {"do_sample": sampling.temperature > 0, "pad_token_id": 0, "max_length": None}
    options |= {"top_k": sampling.top_k, "temperature": sampling.temperature} if sampling.temperature else {}
    # The rows that pad the vocabulary spell nothing.
    padding = range(tokenizer.size, model.config.vocab_size)
    options["suppress_tokens"] = [*(model.generation_config.suppress_tokens or ()), *padding] or None
    stated = model.generation_config.eos_token_id
    stop = tokenizer.end_of_text if stated is None else stated
    stops = [] if stop is None else stop if isinstance(stop, list) else [stop]
    options["eos_token_id"] = stops or None
    new: list[int] = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(sampling.seed)
        while len(new) < sampling.count and not (new and new[-1] in stops):
            tokens, most = prompt + new, context // 2 if new else context - 1
            if len(tokens) > most:
                tokens = (tokenizer.prefix + tokens[len(tokenizer.prefix) - most :])[-most:]
            window = torch.tensor([tokens], device=model.device)
            room = min(sampling.count - len(new), context - window.shape[1])
            output = model.generate(window, attention_mask=torch.ones_like(window), max_new_tokens=room, **options)
            new += output[0, window.shape[1] :].tolist()
    return new


class TextContinuations:
    def __init__(self, folder: str) -> None:
        self._model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, use_safetensors=True)
        description = Path(folder, "raynpu.json")
        data = json.loads(description.read_text())["config"]["data"] if description.exists() else {}
        self._tokenizer = load_tokenizer(folder, data.get("special_tokens", False))

    def get_raw_model(self) -> Any:
        return self._model

    def predict(self, prompts: Any, params: Any = None) -> list[str]:
        encoded = [self._tokenizer.encode_prompt(str(prompt)) for prompt in np.ravel(prompts)]
        return [
            self._tokenizer.decode(continue_tokens(self._model, self._tokenizer, ids, Sampling(64))) for ids in encoded
        ]
