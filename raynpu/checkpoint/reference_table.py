"""The values that a reference model gave for a data set. `reference.py` must import no torch, so they are here."""

from __future__ import annotations

from dataclasses import dataclass

import safetensors.torch
import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor


@dataclass
class Table:
    """The reference values of a data set, as far as they have been computed."""

    # Whether each sample has its values.
    known: Tensor
    # A row for each sample. It is None until the first rows show their shape.
    values: Tensor | None = None

    @classmethod
    def parse(cls, stored: bytes, samples: int) -> Table:
        """Returns the table in a file's content, or an empty one if that is not a whole table of so many samples."""
        try:
            tensors = safetensors.torch.load(stored)
            table = cls(tensors["known"], tensors["values"])
            if table.known.shape == (samples,) and tensors["checksum"].equal(table._checksum()):
                return table
        except (SafetensorError, KeyError, ValueError, TypeError, RuntimeError):
            pass
        return cls(torch.zeros(samples, dtype=torch.bool))

    def serialize(self) -> bytes:
        assert self.values is not None
        return safetensors.torch.save({"known": self.known, "values": self.values, "checksum": self._checksum()})

    def _checksum(self) -> Tensor:
        assert self.values is not None
        digest = xxhash.xxh3_128(f"{self.known.dtype} {self.values.dtype} {self.values.shape}".encode())
        digest.update(self.known.numpy().tobytes())
        digest.update(self.values.numpy().tobytes())
        return torch.tensor(list(digest.digest()), dtype=torch.uint8)
