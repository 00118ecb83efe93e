"""Samples that hold several documents, and the batch that keeps those apart."""

from typing import Any, NamedTuple

import numpy as np
import torch


class Packed(NamedTuple):
    """A sample whose documents must not see each other."""

    inputs: np.ndarray
    targets: np.ndarray
    # The places in `inputs` at which a document begins. The first place always begins one.
    starts: np.ndarray
    corpus: int = 0


def collate_packed(samples: list[Packed]) -> dict[str, Any]:
    inputs, targets, starts, corpora = zip(*samples, strict=True)
    rows = {"inputs": torch.from_numpy(np.stack(inputs)), "targets": torch.from_numpy(np.stack(targets))}
    return rows | {"corpus": torch.tensor(corpora)} | document_layout(list(starts), len(inputs[0]))


def document_layout(starts: list[np.ndarray], length: int) -> dict[str, Any]:
    """For rows of that length: `positions`, which count from each document's start, and `document_ends`.

    The ends count over the rows laid end to end. They are no tensor, since Ascend's attention wants them on the host.
    """
    is_start = np.zeros((len(starts), length), bool)
    is_start[:, 0] = True
    for row, places in zip(is_start, starts, strict=True):
        row[places] = True
    places = np.arange(length)
    positions = places - np.maximum.accumulate(places * is_start, axis=1)
    ends = [*np.flatnonzero(is_start)[1:].tolist(), is_start.size]
    return {"positions": torch.from_numpy(positions), "document_ends": np.array(ends)}
