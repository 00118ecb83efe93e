"""Parses the tables that `npu-smi info` and `npu-smi info -m` print.

Column widths change with each driver, so cells are matched to the header's names, never cut by position.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace

from raynpu.errors import RaynpuError


class SmiError(RaynpuError):
    """npu-smi is missing, failed, hung or printed something unreadable."""


@dataclass(frozen=True)
class Chip:
    """One compute chip, which is one rank. None stands for a value that npu-smi does not give.

    `ASCEND_RT_VISIBLE_DEVICES` and Ray count in logical ids. Rank tables and hccn.conf use physical ids.
    """

    npu_id: int
    chip_id: int
    name: str
    logical_id: int | None = None
    physical_id: int | None = None
    health: str | None = None
    bus_id: str | None = None
    power_w: float | None = None  # a 910C reports both chips' power on the first
    temperature_c: float | None = None
    utilization: float | None = None  # a share, 0 to 1
    memory_used_mb: int | None = None  # HBM where the chip has it
    memory_total_mb: int | None = None

    @property
    def label(self) -> str:
        return f"NPU {self.npu_id} chip {self.chip_id}"

    @property
    def healthy(self) -> bool:
        return self.health == "OK"


_NO_VALUE = ("NA", "N/A", "-", "")
_MEASURE = re.compile(r"([\w-]+) ?\(")  # "Power(W)", "HBM-Usage(MB)"
_MAPPING_COLUMN = re.compile(r"(?:NPU|Slot|Chip Logic|Chip) ID|Chip Phy-ID|Chip Name")

_Row = tuple[int, str]  # a line's number and its text


def parse_info(text: str) -> list[Chip]:
    """Returns the chips in the output of `npu-smi info`, where the header and each chip take two rows."""
    rows = _device_rows(text)
    if len(rows) < 3:
        raise SmiError(f"no table of chips in the output of npu-smi info: {_excerpt(text)}")
    if len(rows) % 2:
        raise SmiError(f"the table of chips is cut short or lacks a row: it ends at line {rows[-1][0]}.")
    chips = []
    for index in range(2, len(rows), 2):
        (number, upper), (_, lower) = rows[index : index + 2]
        try:
            chips.append(_chip(rows[0][1], rows[1][1], upper, lower))
        except (ValueError, KeyError):
            raise SmiError(f"cannot read the chip that starts at line {number}: {_excerpt(upper + lower)}") from None
    return _with_physical_ids(chips)


def parse_mapping(text: str) -> list[Chip]:
    """Returns the chips in the output of `npu-smi info -m`, with names and ids only. Skips management controllers."""
    columns: list[str] = []
    chips = []
    for number, line in _lines(text):
        if "NPU ID" in line:
            columns = _MAPPING_COLUMN.findall(line)
        elif columns and re.match(r"\d+( |$)", line) and not line.lower().endswith("mcu"):
            try:
                row = dict(zip(columns, line.split(maxsplit=len(columns) - 1), strict=True))
                logical = _integer(row.get("Chip Logic ID", ""))
                physical = _integer(row.get("Chip Phy-ID", ""))
                chips.append(Chip(int(row["NPU ID"]), int(row["Chip ID"]), row["Chip Name"], logical, physical))
            except (ValueError, KeyError):
                raise SmiError(f"cannot read the chip on line {number}: {_excerpt(line)}") from None
    if not chips:
        raise SmiError(f"no table of chips in the output of npu-smi info -m: {_excerpt(text)}")
    return _with_physical_ids(chips)


def _lines(text: str) -> list[_Row]:
    return [(number, " ".join(line.split())) for number, line in enumerate(text.splitlines(), start=1)]


def _device_rows(text: str) -> list[_Row]:
    rows: list[_Row] = []
    inside = False
    for number, line in _lines(text):
        if "Health" in line:
            if rows:
                raise SmiError(f"a second table of chips starts at line {number}. Keep one node's output.")
            inside = True
        elif re.search(r"Process\s+id|Version:", line):
            inside = False
        if inside and line.startswith("|") and line.strip("|+=- "):
            rows.append((number, line))
    return rows


def _chip(upper_header: str, lower_header: str, upper: str, lower: str) -> Chip:
    (npu_id, first_word, *more_words), health, measures = _cells(upper_header, upper)
    ids, bus_id, usage = _cells(lower_header, lower)
    named_ids = dict(zip(_identity(lower_header), ids, strict=True))
    used, total = _memory(usage)
    percent = _number(usage["AICore"] if "AICore" in usage else usage["Util"])
    return Chip(
        npu_id=int(npu_id),
        chip_id=int(named_ids.get("Chip", 0)),
        name=" ".join([first_word, *more_words]),
        logical_id=_integer(named_ids.get("Device", "")),
        physical_id=_integer(named_ids.get("Phy-ID", "")),
        health="UNKNOWN" if health in _NO_VALUE else health,
        bus_id=None if bus_id in _NO_VALUE else bus_id,
        power_w=_number(measures["Power"]),
        temperature_c=_number(measures["Temp"]),
        utilization=None if percent is None else percent / 100,
        memory_used_mb=used,
        memory_total_mb=total,
    )


def _cells(header: str, row: str) -> tuple[list[str], str, dict[str, str]]:
    """Splits a row `| ids | state | measures |` into its three parts, and names the measures after the header."""
    if row.count("|") != header.count("|"):
        raise ValueError(row)
    _, state, measures, _ = row.rsplit("|", 3)
    values = re.sub(r"\s*/\s*", "/", measures).split()
    return _identity(row), state.strip(), dict(zip(_MEASURE.findall(header), values, strict=True))


def _identity(row: str) -> list[str]:
    return row.rsplit("|", 3)[0].replace("|", " ").split()


def _memory(usage: dict[str, str]) -> tuple[int | None, int | None]:
    cell = usage.get("HBM-Usage", "0/0")
    if cell == "0/0":
        cell = usage["Memory-Usage"]
    if cell in _NO_VALUE:
        return None, None
    used, total = cell.split("/")
    return _integer(used), _integer(total)


def _integer(cell: str) -> int | None:
    return None if cell in _NO_VALUE else int(cell)


def _number(cell: str) -> float | None:
    if cell in _NO_VALUE:
        return None
    if not re.fullmatch(r"-?\d{1,9}(\.\d+)?", cell):  # float() would also take "nan"
        raise ValueError(cell)
    return float(cell)


def _with_physical_ids(chips: list[Chip]) -> list[Chip]:
    """Refuses duplicate chips, and fills in the physical ids where npu-smi leaves them out."""
    for label, count in Counter(chip.label for chip in chips).items():
        if count > 1:
            raise SmiError(f"{label} is listed {count} times. Keep one node's output.")
    # Training servers with one chip per NPU print no physical id. There it equals the NPU id.
    if all(chip.physical_id is None and chip.chip_id == 0 and "910" in chip.name for chip in chips):
        return [replace(chip, physical_id=chip.npu_id) for chip in chips]
    return chips


def _excerpt(text: str) -> str:
    return repr(" ".join(text.split())[:200])
