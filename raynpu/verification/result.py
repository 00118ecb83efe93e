"""What `raynpu verify` finds. The driver reads this without importing torch."""

from __future__ import annotations

import html
from dataclasses import dataclass
from typing import Any, Literal

Pass = Literal["forward", "backward"]
# A tensor whose allowed error is larger is reported, since a real fault could hide in it.
TOO_NOISY = 0.05
_CLOSEST = 5
_MOST_ROWS = 20


@dataclass(frozen=True)
class Comparison:
    """One tensor of one module, on the device beside the reference. Errors are relative to the reference's norm."""

    module: str
    direction: Pass
    # Which tensor it is, in words.
    tensor: str
    error: float
    allowed: float
    # Its place in time: the micro-batch, and the events before it in that pass.
    order: tuple[int, ...]
    # The fused operator that gave the tensor, and the setting that turns that off.
    operator: str | None = None
    setting: str | None = None

    @property
    def differs(self) -> bool:
        return self.error > self.allowed

    def row(self) -> dict[str, object]:
        """Returns the comparison as it appears in the JSON result."""
        return {
            "module": self.module,
            "pass": self.direction,
            "error": self.error,
            "allowed": self.allowed,
            "tensor": self.tensor,
            "operator": self.operator,
            "setting": self.setting,
        }


class Findings:
    """Keeps, for each module and pass, its first difference or else the comparison that came closest to one."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, Pass], Comparison] = {}
        self._too_noisy: set[str] = set()

    @property
    def agrees(self) -> bool:
        return not any(comparison.differs for comparison in self._kept.values())

    def add(self, comparisons: list[Comparison]) -> None:
        for comparison in comparisons:
            key = comparison.module, comparison.direction
            self._kept[key] = min(self._kept.get(key, comparison), comparison, key=_rank)
            if comparison.allowed > TOO_NOISY and not comparison.differs:
                self._too_noisy.add(f"{comparison.module}: {comparison.tensor}")

    def summary(self) -> dict[str, Any]:
        """Returns the entries of the JSON result that the comparisons decide."""
        kept = sorted(self._kept.values(), key=_rank)
        differing = sorted((each for each in kept if each.differs), key=_time)
        return {
            "agrees": not differing,
            "first_difference": differing[0].row() if differing else None,
            "differences": [each.row() for each in differing],
            "closest": [each.row() for each in kept if not each.differs][:_CLOSEST],
            "modules": len({module for module, _ in self._kept}),
            "too_noisy": sorted(self._too_noisy),
        }


def _time(comparison: Comparison) -> tuple[bool, tuple[int, ...]]:
    return comparison.direction == "backward", comparison.order


def _rank(comparison: Comparison) -> tuple[int, float, tuple[int, ...]]:
    """Sorts differences first, those of a fused operator before others, and then what came closest to one."""
    if comparison.differs:
        return 0, comparison.operator is None, comparison.order
    return 1, -comparison.error / comparison.allowed, comparison.order


class Verification(dict[str, Any]):
    """The result of `raynpu.verify`: the dict that `raynpu verify --json` prints. A notebook shows it as a table.

    Attributes:
        agrees: Whether every module's error is within what rounding explains.
        step: The step that was computed.
        first_difference: None, or the first module that differs: its `module`, `pass`, `error` and `allowed`, the
            `tensor`, and the fused `operator` at fault with the `setting` that turns it off, or None for both.
    """

    @property
    def agrees(self) -> bool:
        return bool(self["agrees"])

    @property
    def step(self) -> int:
        return int(self["step"])

    @property
    def first_difference(self) -> dict[str, Any] | None:
        return self["first_difference"]

    def rows(self) -> list[dict[str, object]]:
        """Returns the first differences or, where there is none, the modules that came closest to one."""
        return list(self["differences"][:_MOST_ROWS] or self["closest"])

    def sentences(self) -> list[str]:
        """Returns the notes, and then the verdict in words."""
        notes = list(self["notes"])
        if noisy := self["too_noisy"]:
            more = f", and in {len(noisy) - 1} more tensors" if len(noisy) > 1 else ""
            notes.append(f"Rounding or ties could hide an error of {TOO_NOISY:.0%} in {noisy[0]}{more}.")
        sides = f"{self['device']} in {self['precision']}"
        if (first := self.first_difference) is None:
            scope = f"{self['modules']} modules on {self['samples']} of {self['batch_size']} samples"
            return [*notes, f"Step {self.step} on {sides} agrees with {self['reference']}, in {scope}."]
        verdict = (
            f"Step {self.step} on {sides} DIFFERS from {self['reference']}, first in the {first['pass']} pass of "
            f"{first['module']}: by {first['error']:.2g}, where rounding explains {first['allowed']:.2g}."
        )
        if first["operator"]:
            return [*notes, verdict, f"The fused {first['operator']} is wrong. '{first['setting']}' turns it off."]
        return [*notes, verdict]

    def _repr_html_(self) -> str:
        rows = self.rows()
        columns = [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]
        lines = [f"<tr>{''.join(f'<th>{name}</th>' for name in columns)}</tr>"]
        lines += [f"<tr>{''.join(f'<td>{_cell(row[name])}</td>' for name in columns)}</tr>" for row in rows]
        text = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in self.sentences())
        return f"{text}<table>{''.join(lines)}</table>"


def _cell(value: object) -> str:
    return f"{value:.2g}" if isinstance(value, float) else html.escape(str(value or ""))
