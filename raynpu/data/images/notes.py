"""What reading the labels brings to light, beside the labels."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from raynpu.errors import InputError


@dataclass
class Notes:
    # How many there are of each kind of thing that is left out.
    ignored: Counter[str] = field(default_factory=Counter)
    # The label of each colour, and the colour of each palette index, with the first mask that has it so.
    labels_of_colors: dict[str, tuple[str, str]] = field(default_factory=dict)
    colors_of_indices: dict[str, tuple[str, str]] = field(default_factory=dict)

    def add(self, other: Notes) -> None:
        """Refuses masks that disagree, as they do once an editor has sorted or thinned a palette."""
        self.ignored.update(other.ignored)
        for known, new, text in (
            (self.labels_of_colors, other.labels_of_colors, "the colour {} is label {} in {} and label {} in {}"),
            (self.colors_of_indices, other.colors_of_indices, "index {} has the colour {} in {} and {} in {}"),
        ):
            for key, (value, path) in new.items():
                first_value, first_path = known.setdefault(key, (value, path))
                if first_value != value:
                    raise InputError(
                        f"The masks' palettes disagree: {text.format(key, first_value, first_path, value, path)}. If "
                        "the colours tell the classes, list them in data.colors. If not, set data.palette=indices."
                    )
