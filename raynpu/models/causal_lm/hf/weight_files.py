"""Reads single tensors from a Hugging Face model's safetensors files. A file is fetched when it is first needed."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from raynpu.config.layers import Tree
from raynpu.data import hub
from raynpu.errors import InputError
from raynpu.models.causal_lm.hf.config_files import CONFIG
from raynpu.models.causal_lm.hf.quantized import REMEDY, quantization_of

FLOATS = ("F16", "BF16", "F32", "F64")
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class NoWeights(InputError):
    """A model's weight files are missing or damaged."""


class Header(NamedTuple):
    shape: list[int]
    dtype: str

    @property
    def size(self) -> int:
        """The tensor's size in bytes."""
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


def stated_config(source: str) -> Tree:
    """Returns the values of the model's config.json."""
    return transformers.PreTrainedConfig.get_config_dict(hub.fetch(source, [CONFIG]))[0]


class WeightFiles:
    """The tensors of a folder or a Hub name. A quantized tensor and its scales appear as one tensor in fp32.

    Raises:
        InputError: The files do not open, or are quantized in a way that raynpu does not read.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.quantization = quantization_of(stated_config(source), source)
        self._headers: dict[str, dict[str, Header]] = {}
        with self._explaining_errors():
            self._folder = hub.fetch(source, [_SINGLE_FILE, _INDEX])
            self._file_of = self._find_keys()
        self._parts = self.quantization.parts(self._file_of)
        self.keys = list(self._parts)

    def header(self, key: str) -> Header:
        """Returns a tensor's shape and type, and refuses a tensor that is quantized and has no scales."""
        values, scales = self._parts[key]
        with self._explaining_errors():
            shape, dtype = self._headers_in(self._file_of[values])[values]
            if scales:
                return Header(self.quantization.shape(shape, dtype), "F32")
        if dtype not in FLOATS and (dtype[0] == "F" or key.endswith(("weight", "_proj", "_blocks"))):
            raise self.not_floats(key, dtype)
        return Header(shape, dtype)

    def load(self, key: str, rows: range | None = None) -> Tensor:
        """Reads a tensor, or a range of its first axis."""
        values, scales = self._parts[key]
        if scales is None:
            return self._read(values, rows)
        # In a stack of experts, each has scales of its own.
        is_stack = len(self.header(key).shape) == 3
        stored_rows = rows if is_stack else None
        try:
            tensor = self.quantization.to_floats(self._read(values, stored_rows), self._read(scales, stored_rows))
        except (ValueError, RuntimeError) as error:
            raise InputError(f"{self.source} has scales for {key} that do not fit it: {error}") from None
        return tensor if rows is None or is_stack else tensor[rows.start : rows.stop].clone()

    def not_floats(self, key: str, dtype: str) -> InputError:
        return InputError(f"{self.source} is quantized: {key} is stored as {dtype}, with no scales known. {REMEDY}")

    def _find_keys(self) -> dict[str, str]:
        """Maps each stored key to the name of its file."""
        if os.path.isfile(os.path.join(self._folder, _SINGLE_FILE)):
            return dict.fromkeys(self._headers_in(_SINGLE_FILE), _SINGLE_FILE)
        if not os.path.isfile(index := os.path.join(self._folder, _INDEX)):
            raise OSError("none was found. Where you trust the model, load it with transformers and `save_pretrained`.")
        listed = json.loads(Path(index).read_bytes())["weight_map"]
        if hub.is_name(self.source):
            return dict(listed)
        return {key: file for file in sorted(set(listed.values())) for key in self._headers_in(file)}

    def _headers_in(self, file: str) -> dict[str, Header]:
        if file not in self._headers:
            hub.fetch(self.source, [file], needs_all=True)
            with safe_open(os.path.join(self._folder, file), "pt") as opened:
                slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                self._headers[file] = {key: Header(each.get_shape(), each.get_dtype()) for key, each in slices.items()}
        return self._headers[file]

    def _read(self, key: str, rows: range | None) -> Tensor:
        file = self._file_of[key]
        self._headers_in(file)
        # Opened for each tensor, since the pages of a mapped file count as memory until it is closed.
        with safe_open(os.path.join(self._folder, file), "pt") as opened:
            return (opened.get_tensor(key) if rows is None else opened.get_slice(key)[rows.start : rows.stop]).clone()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise no_weights(self.source, error) from None


def no_weights(source: str, error: Exception) -> NoWeights:
    reason = str(error).strip().splitlines()[0]
    return NoWeights(f"{source} has no safetensors weights that open, and raynpu loads no pickle: {reason}")
