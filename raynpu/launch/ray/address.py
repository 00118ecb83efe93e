"""Finds the Ray cluster that a job is for, without importing Ray."""

import os
import socket
import sys
import tempfile
from pathlib import Path

from raynpu.config.schema import ClusterConfig
from raynpu.errors import InputError
from raynpu.redaction import redact

EMBEDDED = "local"


def address_of(cluster: ClusterConfig) -> str:
    """Returns the cluster's address, once it has answered, or `EMBEDDED` if the job must start Ray itself."""
    address = _named_address(cluster)
    if address.startswith(("http://", "https://", "ray://")):
        raise InputError(
            f"{redact(address)} is an address for submitting jobs. Run `ray job submit -- python ...` against it,\n"
            "or set cluster.address to the head's HOST:6379 on one of the cluster's nodes, or to `local`."
        )
    if address not in ("auto", EMBEDDED) and not _is_reachable(address):
        raise InputError(f"No Ray cluster answers at {redact(address)}. Check cluster.address and RAY_ADDRESS.")
    return address


def will_embed(cluster: ClusterConfig) -> bool:
    """Returns whether the job would start its own Ray on this machine."""
    return _named_address(cluster) == EMBEDDED


def _named_address(cluster: ClusterConfig) -> str:
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    address = cluster.address or os.environ.get("RAY_ADDRESS") or "auto"
    if address != "auto":
        return address
    if running := _running_cluster():
        return running
    return "auto" if cluster.address else EMBEDDED


def _running_cluster() -> str | None:
    """Returns the address of the cluster that `ray start` has started on this machine, if it still answers."""
    # This file stays behind when the head is killed.
    record = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "ray_current_cluster")
    address = record.read_text().strip() if record.is_file() else ""
    return address if address and _is_reachable(address) else None


def _is_reachable(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True
