"""The checks that `raynpu doctor` makes of the chips' own network ports, which HCCL uses between nodes.

They are the four that Huawei's guides to multi-node jobs run with hccn_tool: link, health, gateway and TLS.
"""

import re
import shutil
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from raynpu.accelerators.check import Check, Status
from raynpu.accelerators.npu import command, installation

_NAME = "chip network"
_TIMEOUT_S = 15
# Each hccn_tool option, and the pattern that finds its answer in the output.
_QUERIES = {
    "link": r"link status:\s*(\w+)",
    "net_health": r"net health status:\s*(.+)",
    "gateway": r"default gateway:\s*([^\s,]+)",
    "tls": r"tls switch\[(\d)\]",
}


@dataclass(frozen=True)
class Port:
    """The state of one chip's network port. A field is None where hccn_tool gave no answer."""

    physical_id: int
    link: str | None
    net_health: str | None
    gateway: str | None
    tls: str | None


def query_ports(root: Path = installation.ROOT) -> list[Port] | None:
    """Asks hccn_tool about each chip's port. Returns None if the tool is not found."""
    tool = shutil.which("hccn_tool") or shutil.which("hccn_tool", path=root / "usr/local/Ascend/driver/tools")
    if tool is None:
        return None
    ids = sorted(int(file.name.removeprefix("davinci")) for file in installation.device_files(root))
    with ThreadPoolExecutor(max(len(ids), 1)) as pool:
        return list(pool.map(lambda id: Port(id, *(_query(tool, id, option) for option in _QUERIES)), ids))


def check_ports(ports: list[Port] | None, spans_nodes: bool) -> Check:
    """Checks each port's link, health and gateway. A single node does not use the ports, so a fault only warns."""
    if not ports or not any(port.link for port in ports):
        fix = "Let this user run /usr/local/Ascend/driver/tools/hccn_tool, or run its checks as root."
        return Check(_NAME, "warn", "unknown: hccn_tool is missing or gives no answer", fix)
    severity: Status = "fail" if spans_nodes else "warn"
    if down := [port for port in ports if port.link != "UP"]:
        fix = f"Check the cable and the switch; `hccn_tool -i {down[0].physical_id} -lldp -g` names the switch's port."
        return Check(_NAME, severity, f"the link is down on {_chips(down)}", fix)
    # "Init" only says that no address to probe is set.
    if unhealthy := [port for port in ports if port.net_health not in ("Success", "Init")]:
        fix = f"Check the address that it probes with `hccn_tool -i {unhealthy[0].physical_id} -netdetect -g`."
        return Check(_NAME, severity, f"the health is {unhealthy[0].net_health!r} on {_chips(unhealthy)}", fix)
    if lacking := [port for port in ports if not port.gateway]:
        fix = "Chips in different subnets need one: `hccn_tool -i ID -gateway -s gateway ADDRESS`."
        return Check(_NAME, "warn", f"there is no gateway on {_chips(lacking)}", fix)
    return Check(_NAME, "ok", f"{len(ports)} links are up and healthy, each with a gateway")


def compare_tls(nodes: Mapping[str, list[Port]]) -> Check:
    """Checks that TLS is on for all chips or for none, since HCCL cannot connect two chips that differ.

    A chip without a certificate has TLS off.
    """
    on = {}
    for node, ports in nodes.items():
        if with_tls := [port for port in ports if port.tls == "1"]:
            on[node] = with_tls
    is_on_everywhere = sum(map(len, on.values())) == sum(map(len, nodes.values()))
    if not on or is_on_everywhere:
        return Check("chip TLS", "ok", f"{'on' if on else 'off'} on every chip")
    where = "; ".join(f"{_chips(ports)} of {node}" for node, ports in list(on.items())[:3])
    fix = "Give all the same setting, as with `hccn_tool -i ID -tls -s enable 0`."
    return Check("chip TLS", "fail", f"on for {where}, and off elsewhere", fix)


def _query(tool: str, physical_id: int, option: str) -> str | None:
    try:
        result = command.run([tool, "-i", str(physical_id), f"-{option}", "-g"], _TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return None
    match = re.search(_QUERIES[option], result.stdout)
    return match[1].strip() if match else None


def _chips(ports: list[Port]) -> str:
    return f"chip{'s' if len(ports) > 1 else ''} {', '.join(str(port.physical_id) for port in ports)}"
