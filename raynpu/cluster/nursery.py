"""A process that forks the hosts of an embedded cluster's CPU workers.

It starts with the command, so their imports are done once, and while Ray is still starting.
"""

from __future__ import annotations

import os
import secrets
import signal
import socket
import struct
from multiprocessing.connection import Connection, wait
from typing import NoReturn

from raynpu.cluster.host import Host, host_ranks_for, warm_up


class Nursery(Host):
    """The driver's end. Hosts outlive it only until their workers close."""

    _entry = f"{__name__}:serve"

    def __init__(self, preload: list[str]) -> None:
        super().__init__("cpu", preload, dict(os.environ))
        # An abstract socket leaves no file behind, and needs no short path.
        self.address = f"\0raynpu-{secrets.token_hex(16)}"
        self.connection.send_bytes(self.address.encode())

    def close(self) -> None:
        self._process.kill()
        super().close()


def adopt_host(address: str) -> Connection | None:
    """The line to a new host, which ends when this closes. None if the nursery has gone."""
    with socket.socket(socket.AF_UNIX) as line:
        return Connection(line.detach()) if not line.connect_ex(address) and _is_same_user(line) else None


def serve(descriptor: str, device: str, *preload: str) -> NoReturn:
    driver, listener = Connection(int(descriptor)), socket.socket(socket.AF_UNIX)
    listener.bind(driver.recv_bytes())
    listener.listen(socket.SOMAXCONN)
    warm_up(device, preload)
    # The kernel then reaps the hosts.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while driver not in wait([driver, listener]):
        with listener.accept()[0] as line:
            if _is_same_user(line) and not os.fork():
                driver.close()
                listener.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                host_ranks_for(Connection(line.detach()))
    os._exit(0)


def _is_same_user(line: socket.socket) -> bool:
    """An abstract socket has no permissions, and a host runs the code that it is told to."""
    credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())
