"""The data spec of corpora."""

from pathlib import Path

from raynpu.data.spec import DataSpec
from raynpu.data.text.corpus import Splits
from raynpu.data.text.tokenizer import Tokenizer


class TextSpec(DataSpec):
    def __init__(self, splits: Splits, tokenizer: Tokenizer) -> None:
        self._splits, self._tokenizer = splits, tokenizer

    def check(self, splits: list[str]) -> None:
        self._splits.check(splits)

    def files(self, splits: list[str]) -> list[str]:
        return self._splits.token_files(splits)

    def digests(self) -> dict[str, str]:
        return {stream.path: stream.digest() for stream in self._splits.streams("train")}

    def cache_keys(self) -> dict[str, str]:
        return self._splits.keys

    def use_cache_keys(self, keys: dict[str, str]) -> None:
        self._splits.keys = dict(keys)

    def save_with_run(self, folder: Path) -> None:
        if not self._tokenizer.is_bytes:
            self._tokenizer.save(str(folder / "tokenizer"))
