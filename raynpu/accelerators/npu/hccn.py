"""Reads hccn.conf, which holds the address of each chip's own network port."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from raynpu.accelerators.npu.addresses import is_address, is_netmask
from raynpu.accelerators.npu.text_file import parse_file
from raynpu.errors import InputError

DEFAULT_PATH = "/etc/hccn.conf"

_KEY = re.compile(r"(address|netmask|gateway)_\d", re.IGNORECASE)
_SETTING = re.compile(r"(address|netmask|gateway)_(\d{1,4})\s*=\s*([^#]*)(#.*)?")


@dataclass(frozen=True)
class HccnDevice:
    """One chip's network settings. A field is None where hccn.conf does not set it."""

    physical_id: int
    address: str | None = None
    netmask: str | None = None
    gateway: str | None = None


def parse(text: str) -> list[HccnDevice]:
    """Returns the devices in order of physical id. Skips comments and other settings (TLS, probes, routes)."""
    settings: dict[int, dict[str, str]] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        if not _KEY.match(line):
            continue
        if not (match := _SETTING.fullmatch(line)):
            raise InputError(f"line {number}, {line!r}, is not of the form address_0=192.168.100.1.")
        key = match[1]
        physical_id = int(match[2])
        value = match[3].strip(" \t\"'")
        earlier = settings.setdefault(physical_id, {}).setdefault(key, value)
        if earlier != value:
            raise InputError(f"line {number} sets {key}_{physical_id} to {value!r}, but it is {earlier!r} above.")
    return [
        HccnDevice(physical_id, **{key: value or None for key, value in settings[physical_id].items()})
        for physical_id in sorted(settings)
    ]


def read(path: str | Path) -> list[HccnDevice]:
    return parse_file(path, parse)


def defects(devices: list[HccnDevice]) -> list[str]:
    """Returns one line for each missing, malformed or duplicate address, and each malformed gateway or netmask."""
    found = []
    for device in devices:
        if device.address is None:
            found.append(f"address_{device.physical_id} is missing")
        for key, value in (("address", device.address), ("gateway", device.gateway)):
            if value and not is_address(value):
                found.append(f"{key}_{device.physical_id} is {value!r}, not an IP address")
        if device.netmask and not is_netmask(device.netmask):
            found.append(f"netmask_{device.physical_id} is {device.netmask!r}, not a netmask")
    uses = Counter(device.address for device in devices if device.address)
    return found + [f"duplicate address {address}: {n} devices have it" for address, n in uses.items() if n > 1]
