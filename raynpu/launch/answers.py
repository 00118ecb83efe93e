"""A node, and the result of a function that was run on it."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    # Ray's count of the node's NPUs; None without Ray.
    npus: int | None


@dataclass(frozen=True)
class Answer(Generic[T]):
    """The result of a function on one node, or the text of its error."""

    node: Node
    value: T | None = None
    error: str | None = None
