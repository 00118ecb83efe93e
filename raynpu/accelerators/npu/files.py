"""Summarises a rank table, an hccn.conf or saved npu-smi output for `raynpu inspect`."""

import re
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raynpu.accelerators.npu import hccn, rank_table, smi
from raynpu.accelerators.npu.text_file import parse_file
from raynpu.errors import InputError

Summary = dict[str, Any]

_HEAD_BYTES = 2**16


def summarize(path: str | Path) -> Summary | None:
    """Returns the file's `kind`, its `devices` (one entry for each chip) and its `defects`, ready for JSON.

    Returns None for a folder or another kind of file. Raises InputError for an unreadable or malformed file.
    """
    if Path(path).is_dir():
        return None
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from None
    # Token files and checkpoints are not text, so the kind is told from the printable ASCII in the bytes.
    printable = re.sub(rb"[^!-~]", b"", head)
    for mark, summarize_text in _KINDS:
        if re.search(mark, printable) and (summary := parse_file(path, summarize_text)):
            return summary
    return None


def _rank_table(text: str) -> Summary | None:
    if not rank_table.is_rank_table(text):
        return None
    table = rank_table.parse(text)
    devices = [
        {
            "rank_id": device.rank_id,
            "server_id": server.server_id,
            "device_id": device.device_id,
            "device_ip": device.device_ip,
            **device.extra,
        }
        for server in table.servers
        for device in server.devices
    ]
    return {
        "kind": "rank_table",
        "version": table.version,
        "servers": len(table.servers),
        "devices": devices,
        "defects": table.defects(),
    }


def _hccn(text: str) -> Summary | None:
    if not (devices := hccn.parse(text)):
        return None
    return {"kind": "hccn", "devices": [asdict(device) for device in devices], "defects": hccn.defects(devices)}


def _smi(text: str) -> Summary:
    try:
        chips = smi.parse_info(text) if re.search(_SMI_INFO, text) else smi.parse_mapping(text)
    except smi.SmiError as error:
        raise InputError(str(error)) from None
    defects = [f"{chip.label} reports health {chip.health}" for chip in chips if chip.health and not chip.healthy]
    return {"kind": "npu-smi", "devices": [asdict(chip) for chip in chips], "defects": defects}


_SMI_INFO = r"\|\s*(npu-smi\s*\d|Health\s*\|\s*Power)"
_KINDS: tuple[tuple[bytes, Callable[[str], Summary | None]], ...] = (
    (rb'"((server|group)_(list|count)|initializing)"', _rank_table),
    (_SMI_INFO.encode() + rb"|NPUID(Chip|Slot)ID", _smi),
    (rb"(address|netmask|gateway)_\d+=", _hccn),
)
