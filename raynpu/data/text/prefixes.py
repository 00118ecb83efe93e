"""How far two texts, or two lists of tokens, agree."""

from collections.abc import Sequence


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
