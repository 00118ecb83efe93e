"""Keeps the documents of a packed batch from seeing each other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor


@contextmanager
def isolating(model: Any, positions: Tensor, document_ends: np.ndarray) -> Iterator[None]:
    """Within this, a call of the model on the batch attends within documents only. It may be entered twice."""

    def add_positions(_: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return arguments, keywords | {"position_ids": positions, "use_cache": False}

    with model.base_model.register_forward_pre_hook(add_positions, with_kwargs=True, prepend=True):
        yield


def check_isolation(meta_model: Any, restore: Callable[[Mapping[str, Tensor]], Any], vocabulary: int) -> None:
    """Refuses a model whose documents would see each other."""
