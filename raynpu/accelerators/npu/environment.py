"""Default environment variables for HCCL and torch_npu in a worker. The user's own variables always win."""

import math
import os
import re
from collections.abc import Mapping
from itertools import pairwise

import psutil

from raynpu.errors import InputError

_CONNECT = "HCCL_CONNECT_TIMEOUT"
_EXECUTE = "HCCL_EXEC_TIMEOUT"
_BASE_PORT = "HCCL_IF_BASE_PORT"
_HOST_PORTS = "HCCL_HOST_SOCKET_PORT_RANGE"
_NPU_PORTS = "HCCL_NPU_SOCKET_PORT_RANGE"

_CONNECT_S = 600  # HCCL's 120 s is less than ranks can drift apart while they load a model
_EXECUTE_S = 1836  # HCCL's own default
_TICK_S = 68  # first-generation chips round the execution timeout down to a multiple of this
_NEVER_S = 14 * 24 * 3600  # stands for an execution timeout of 0, which means none

# Above 60999, the end of Linux's ephemeral port range, so that none needs reserving.
_FIRST_HOST_PORT = 61000
_FIRST_NPU_PORT = 63100
_PORTS_PER_BLOCK = 64

# A default is also left out when the user has set a variable that it would override or contradict.
_CONFLICTS = {
    _EXECUTE: "HCCL_EVENT_TIMEOUT",
    _BASE_PORT: _HOST_PORTS,
    _HOST_PORTS: _BASE_PORT,
    "HCCL_SOCKET_IFNAME": "HCCL_IF_IP",
    "PYTORCH_NPU_ALLOC_CONF": "PYTORCH_ALLOC_CONF",  # torch_npu refuses the two together
    "TASK_QUEUE_ENABLE": "ASCEND_LAUNCH_BLOCKING",
}


def runtime_defaults(env: Mapping[str, str], *, chip_name: str | None = None, eager: bool = False) -> dict[str, str]:
    """Returns the variables to add to the user's `env` before torch_npu is imported.

    `eager` promises that no graph is captured, and that operators which CANN may refuse are tried with the task queue
    off. That allows the faster level 2 of the task queue, which a refused operator would stop for good.
    """
    first_generation = _is_first_generation(chip_name or "")
    _validate(env, first_generation)
    defaults = {
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",  # less fragmentation
        "TASK_QUEUE_ENABLE": "2" if eager and not first_generation else "1",
        "CPU_AFFINITY_CONF": "1",  # each rank stays on its share of the cores, as in Huawei's launch scripts
    }
    return _without_user_settings(defaults, env)


def hccl_defaults(
    env: Mapping[str, str], *, rank_table: bool, interface: str | None, port_block: int, chip_name: str | None = None
) -> dict[str, str]:
    """Returns HCCL's variables to add to the user's `env`. Raises InputError if HCCL would refuse a value in `env`.

    Give every rank the `port_block` that the job has claimed. Ports are explicit, not `auto`, so that a firewall can
    allow them and first-generation chips, which know only a base port, get a block too. Without `chip_name`, the chip
    is taken to be a 910B1 or later.
    """
    first_generation = _is_first_generation(chip_name or "")
    _validate(env, first_generation)
    connect, execute = _timeouts(env, rank_table)
    offset = port_block * _PORTS_PER_BLOCK
    defaults = {
        _CONNECT: f"{connect:.0f}",
        _EXECUTE: f"{execute:.0f}",
        _BASE_PORT: str(_FIRST_HOST_PORT + offset),
    }
    if not first_generation:
        for name, first in ((_HOST_PORTS, _FIRST_HOST_PORT + offset), (_NPU_PORTS, _FIRST_NPU_PORT + offset)):
            defaults[name] = f"{first}-{first + _PORTS_PER_BLOCK - 1}"
    if interface:
        defaults["HCCL_SOCKET_IFNAME"] = f"={interface}"  # without "=" it is a prefix: eth1 would match eth10
    return _without_user_settings(defaults, env)


def log_pattern(env: Mapping[str, str], pid: int) -> str:
    """Returns a shell pattern that matches the log files that CANN writes for process `pid`."""
    if env.get("ASCEND_PROCESS_LOG_PATH"):
        folder = env["ASCEND_PROCESS_LOG_PATH"]
    elif env.get("ASCEND_WORK_PATH"):
        folder = os.path.join(env["ASCEND_WORK_PATH"], "log")
    else:
        folder = os.path.expanduser("~/ascend/log")
    return os.path.join(os.path.abspath(folder), "*", "plog", f"plog-{pid}_*.log")


def group_timeout_s(env: Mapping[str, str]) -> float:
    """Returns a process-group timeout longer than both of HCCL's, so that HCCL's more informative error comes first.

    `env` may or may not already include the defaults.
    """
    _validate(env, first_generation=False)
    connect, execute = _timeouts(env, rank_table=True)
    return float(max(connect, execute or _NEVER_S) + 120)


def connect_timeout_s(env: Mapping[str, str]) -> float:
    """Returns how long HCCL tries to connect the ranks, whether or not `env` already includes the defaults."""
    _validate(env, first_generation=False)
    return _timeouts(env, rank_table=True)[0]


def interface_of(address: str) -> str | None:
    """Returns the network interface that has this address. Left alone, HCCL takes the first interface by name."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def _without_user_settings(defaults: dict[str, str], env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value for name, value in defaults.items() if name not in env and _CONFLICTS.get(name, name) not in env
    }


def _is_first_generation(chip_name: str) -> bool:
    """Returns whether the chip is a 310, a 910A or a plain 910B. 910B1 to 910B4 are the second generation."""
    return re.search(r"310|910(Pro|Premium)?[AB]$", chip_name) is not None


def _timeouts(env: Mapping[str, str], rank_table: bool) -> tuple[float, float]:
    """Returns HCCL's connect and execution timeouts, in seconds.

    The connect timeout is kept the shorter of the two, as far as the user's values and its own minimum allow.
    """
    connect = float(env.get(_CONNECT, _CONNECT_S))
    if _EXECUTE not in env:
        return connect, max(_EXECUTE_S, (connect // _TICK_S + 2) * _TICK_S)
    execute = float(env[_EXECUTE])
    if execute and _CONNECT not in env:
        connect = max(300 if rank_table else 120, min(connect, math.floor(execute) - _TICK_S))
    return connect, execute


def _validate(env: Mapping[str, str], first_generation: bool) -> None:
    whole = r"[0-9]+"
    decimal = r"[0-9]+(\.[0-9]{1,2})?"
    limits = {
        _CONNECT: (whole, 120, 7200),
        _EXECUTE: (whole, 1, 17340) if first_generation else (decimal, 0, 2**31 - 1),
        _BASE_PORT: (whole, 1024, 65520),
        "TASK_QUEUE_ENABLE": (whole, 0, 2),
    }
    for name, (form, low, high) in limits.items():
        if name in env and not (re.fullmatch(form, env[name]) and low <= float(env[name]) <= high):
            kind = "whole number" if form == whole else "number"
            raise InputError(f"{name}={env[name]!r} must be a {kind} from {low} to {high}. Change or unset it.")
    for name in (_HOST_PORTS, _NPU_PORTS):
        if name in env and not _is_port_list(env[name]):
            raise InputError(
                f"{name}={env[name]!r} must be 'auto', or ports from 1 to 65535 that do not overlap, "
                "such as 61000-61063 or 61000,61010-61020. Change or unset it."
            )


def _is_port_list(text: str) -> bool:
    matches = [re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part.strip()) for part in text.split(",")]
    spans = sorted((int(match[1]), int(match[2] or match[1])) for match in matches if match)
    return text == "auto" or (
        all(matches)
        and all(1 <= low <= high <= 65535 for low, high in spans)
        and all(end < start for (_, end), (start, _) in pairwise(spans))
    )
