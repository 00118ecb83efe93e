"""What an importer gives back."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Conversion:
    config: dict[str, Any]
    # What was ignored, and where the result differs from the original.
    notes: list[str]
