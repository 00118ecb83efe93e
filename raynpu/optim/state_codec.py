"""Converts one parameter's optimizer state to JSON and back. Tensors other than scalars are stored separately."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raynpu.errors import InputError

_SEQUENCES = {"list": list, "tuple": tuple}


class Encoder:
    """Encodes optimizer state as JSON, and collects in `tensors` the tensors that the JSON refers to."""

    def __init__(self, optimizer_name: str, master: Tensor, elementwise_keys: set[str]) -> None:
        self._optimizer_name = optimizer_name
        self._master = master
        self._elementwise_keys = elementwise_keys
        self.tensors: dict[str, Tensor] = {}

    def encode(self, state: Mapping[str, object], prefix: str = "") -> dict[str, object]:
        if not all(isinstance(key, str) for key in state):
            raise self._refusal(prefix or "its state", "a dict whose keys are not text")
        return {key: self._encode_value(value, f"{prefix}{key}") for key, value in state.items()}

    def _encode_value(self, value: object, key: str) -> Mapping[str, object]:
        if isinstance(value, bool | int | float | str | None):
            return {"value": value}
        if isinstance(value, list | tuple) and type(value) in _SEQUENCES.values():
            return {type(value).__name__: [self._encode_value(item, f"{key}.{n}") for n, item in enumerate(value)]}
        if isinstance(value, dict):
            return {"dict": self.encode(value, f"{key}.")}
        if not isinstance(value, Tensor) or value.is_complex() or value.is_sparse:
            raise self._refusal(key, f"a {type(value).__name__}")
        described = {"dtype": str(value.dtype).removeprefix("torch.")}
        if value.ndim == 0 and (self._master.ndim or key not in self._elementwise_keys):
            return described | {"scalar": value.item(), "on_host": value.is_cpu}
        self.tensors[key] = value.detach()
        # Without a shape it has the parameter's, however that is sharded.
        return described | {"shape": None if value.shape == self._master.shape else list(value.shape)}

    def _refusal(self, key: str, what: str) -> InputError:
        return InputError(
            f"optimizer.name={self._optimizer_name} keeps {key} as {what}, which a checkpoint cannot hold. "
            "It holds dense real tensors, numbers and text, and lists and dicts of those."
        )


def decode(state: dict[str, Any], master: Tensor) -> dict[str, object]:
    """Rebuilds the state from its JSON. The separately stored tensors are zeros, for the caller to fill."""
    return {key: _decode_value(value, master) for key, value in state.items()}


def _decode_value(stored: dict[str, Any], master: Tensor) -> object:
    if "value" in stored:
        return stored["value"]
    if "dict" in stored:
        return decode(stored["dict"], master)
    for name, sequence in _SEQUENCES.items():
        if name in stored:
            return sequence(_decode_value(item, master) for item in stored[name])
    dtype = vars(torch).get(stored["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise InputError(f"The checkpoint's optimizer state has the unknown type {stored['dtype']!r}.")
    if "scalar" in stored:
        return torch.tensor(stored["scalar"], dtype=dtype, device="cpu" if stored["on_host"] else master.device)
    if stored["shape"] is None:
        return torch.zeros_like(master, dtype=dtype, requires_grad=False)
    return torch.zeros(stored["shape"], dtype=dtype, device=master.device)
