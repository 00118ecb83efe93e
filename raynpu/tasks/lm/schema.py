"""The `model` and `data` sections of `task: lm`."""

import codecs
import math
import os
import re
from typing import Any, Self

from pydantic import PositiveInt, field_validator, model_validator

from raynpu.config.paths import AnchoredPath, anchored
from raynpu.config.schema import Section, key


class ModelConfig(Section):
    family: str = key("gpt_neox", "A transformers model type, such as `gpt_neox`, `llama`, `gpt2` or `qwen2`.")
    config: dict[str, Any] = key({}, "That family's fields. Sizes left out are small: 4 layers of width 128.")


class DataConfig(Section):
    train: AnchoredPath | None = key(None, "A text file, or the prefix of a Megatron `.bin`/`.idx` pair.")
    val: AnchoredPath | None = key(None, "The same, for evaluation. By default the last 1% of `train` is held out.")
    split: str | None = key(None, 'Weights such as "949,50,1" that cut `train` into train, val and test by tokens.')
    tokenizer: str = key("bytes", "`bytes`, a Hugging Face name or folder, `tokenizer.json`, or GPT-2's `vocab.json`.")
    seq_len: PositiveInt = key(256, "Targets in a sample.", le=2**24)
    encoding: str = key("utf-8", "The encoding of text files.")

    @property
    def split_weights(self) -> list[float]:
        weights = [float(part) for part in re.split(r"\s*[,/]\s*|\s+", (self.split or "").strip())]
        return weights + [0.0] * (3 - len(weights))

    @field_validator("split", mode="before")
    @classmethod
    def _split_may_be_a_list(cls, split: Any) -> Any:
        return ",".join(map(str, split)) if isinstance(split, list | tuple) else split

    @field_validator("tokenizer")
    @classmethod
    def _local_tokenizer_is_anchored(cls, tokenizer: str) -> str:
        is_local = tokenizer != "bytes" and os.path.exists(os.path.expanduser(tokenizer))
        return anchored(tokenizer) if is_local else tokenizer

    @field_validator("encoding")
    @classmethod
    def _is_an_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError("must name a text encoding, such as utf-8 or gb18030") from None
        return codecs.lookup(encoding).name

    @model_validator(mode="after")
    def _split_has_parts(self) -> Self:
        if self.split is None:
            return self
        if self.val is not None:
            raise ValueError("set data.val or data.split, not both")
        try:
            weights = self.split_weights
        except ValueError:
            weights = []
        if len(weights) != 3 or not all(weight >= 0 for weight in weights) or not 0 < sum(weights) < math.inf:
            raise ValueError(f'data.split must be up to three weights, such as "949,50,1", not {self.split!r}')
        return self
