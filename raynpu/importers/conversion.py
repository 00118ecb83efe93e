"""The result that an importer returns."""

from dataclasses import dataclass

from raynpu.config.layers import Tree


@dataclass(frozen=True)
class Conversion:
    """A converted config, with notes for the user."""

    config: Tree
    # What was ignored, and where the result differs from the original.
    notes: list[str]
