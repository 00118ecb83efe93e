"""Asks npu-smi about this node's chips."""

import subprocess
from collections.abc import Iterable
from dataclasses import replace

from raynpu.accelerators.npu import command
from raynpu.accelerators.npu.smi_tables import Chip, SmiError, parse_info, parse_mapping

__all__ = ["Chip", "SmiError", "parse_info", "parse_mapping", "physical_ids", "query_chips", "telemetry"]

TIMEOUT_S = 20.0


def query_chips(timeout_s: float = TIMEOUT_S) -> list[Chip]:
    """Returns every chip of the node with its logical id, whatever the visible-device mask. Raises SmiError.

    Where npu-smi gives no logical id, the chip's position in the list is used.
    """
    chips = parse_info(_run(["info"], timeout_s))
    try:
        mapped = {chip.label: chip for chip in parse_mapping(_run(["info", "-m"], timeout_s))}
    except SmiError:
        mapped = {}
    merged = []
    for place, chip in enumerate(chips):
        ids = mapped.get(chip.label, chip)
        logical = _first_not_none(ids.logical_id, chip.logical_id, place)
        physical = _first_not_none(ids.physical_id, chip.physical_id)
        merged.append(replace(chip, logical_id=logical, physical_id=physical))
    return merged


def physical_ids(timeout_s: float = TIMEOUT_S) -> dict[int, int]:
    """Returns each chip's physical id by its logical id. Raises SmiError.

    The two differ in a container that is given only some of the chips.
    """
    chips = parse_mapping(_run(["info", "-m"], timeout_s))
    if any(None in (chip.logical_id, chip.physical_id) for chip in chips):
        chips = query_chips(timeout_s)
    mapping = {}
    for chip in chips:
        if chip.logical_id is None or chip.physical_id is None:
            raise SmiError(f"npu-smi gives no physical id for {chip.label} ({chip.name}).")
        mapping[chip.logical_id] = chip.physical_id
    return mapping


def telemetry(logical_ids: Iterable[int], timeout_s: float = TIMEOUT_S) -> dict[str, float]:
    """Returns these chips' readings, named as MLflow names a GPU's. If npu-smi fails, the result is empty."""
    try:
        chips = query_chips(timeout_s)
    except SmiError:
        return {}  # training must go on without the readings
    wanted = set(logical_ids)
    return {
        f"npu_{chip.logical_id}_{name}": float(value)
        for chip in chips
        if chip.logical_id in wanted
        for name, value in _readings(chip).items()
        if value is not None
    }


def _readings(chip: Chip) -> dict[str, float | None]:
    used = chip.memory_used_mb
    total = chip.memory_total_mb
    return {
        "utilization_percentage": None if chip.utilization is None else round(100 * chip.utilization, 1),
        "memory_usage_megabytes": used,
        "memory_usage_percentage": round(100 * used / total, 1) if used is not None and total else None,
        "power_usage_watts": chip.power_w,
        "temperature_celsius": chip.temperature_c,
    }


def _first_not_none(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)


def _run(arguments: list[str], timeout_s: float) -> str:
    call = " ".join(["npu-smi", *arguments])
    try:
        result = command.run(["npu-smi", *arguments], timeout_s)
    except FileNotFoundError:
        raise SmiError("npu-smi is not on PATH.") from None
    except OSError as error:
        raise SmiError(f"cannot start npu-smi: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise SmiError(f"{call} gave no answer in {timeout_s:g} s.") from None
    if result.returncode:
        output = " ".join(f"{result.stdout} {result.stderr}".split())[:200]
        raise SmiError(f"{call} exited with status {result.returncode}: {output}")
    return result.stdout
