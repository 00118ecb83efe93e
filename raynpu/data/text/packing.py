"""Packed samples, which hold several documents, and their collation into a batch with document boundaries."""

from typing import Any, NamedTuple

import numpy as np
import torch


class Packed(NamedTuple):
    """A sample whose documents must not attend to each other."""

    inputs: np.ndarray
    targets: np.ndarray
    # The indices in `inputs` at which a document begins. Index 0 always begins one, even if it is not listed.
    starts: np.ndarray
    corpus: int = 0


def collate_packed(samples: list[Packed]) -> dict[str, Any]:
    inputs, targets, starts, corpora = zip(*samples, strict=True)
    rows = {"inputs": torch.from_numpy(np.stack(inputs)), "targets": torch.from_numpy(np.stack(targets))}
    return rows | {"corpus": torch.tensor(corpora)} | document_layout(list(starts), len(inputs[0]))


def document_layout(starts: list[np.ndarray], length: int) -> dict[str, Any]:
    """Returns `positions`, which restart at each document, and `document_ends`, for rows of that length.

    The ends are offsets into the flattened batch. They are a NumPy array, since Ascend's attention needs them on the
    host.
    """
    is_start = np.zeros((len(starts), length), bool)
    is_start[:, 0] = True
    for row, places in zip(is_start, starts, strict=True):
        row[places] = True
    places = np.arange(length)
    positions = places - np.maximum.accumulate(places * is_start, axis=1)
    ends = [*np.flatnonzero(is_start)[1:].tolist(), is_start.size]
    return {"positions": torch.from_numpy(positions), "document_ends": np.array(ends)}
