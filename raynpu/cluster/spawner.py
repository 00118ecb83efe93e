"""The owner's end of a node process. The owner is the driver, or on a Ray cluster the node's agent."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

_START = "import sys; sys.path.append(sys.argv[1]); from raynpu.cluster.node import serve; serve(int(sys.argv[2]))"


class RankSpawner:
    """The process ends, and ends its ranks, when this closes or the owner dies."""

    def __init__(self, device: str, environment: dict[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._connection = Connection(os.dup(self._socket.fileno()))
        if device == "cpu":
            environment = {"TORCH_CPP_LOG_LEVEL": "ERROR", **environment, "CUDA_VISIBLE_DEVICES": ""}
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, package_root, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**environment, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
                stdin=subprocess.DEVNULL,
                stdout=2,
                # Ctrl-C is for the driver, which then asks the ranks to save.
                start_new_session=True,
            )

    def send(self, order: bytes) -> None:
        with suppress(OSError):
            self._connection.send_bytes(order)

    def receive(self) -> bytes:
        """Waits for reports, and returns all that there are, one in each line."""
        batches = []
        try:
            batches.append(self._connection.recv_bytes())
            while len(batches) < 1000 and self._connection.poll():
                batches.append(self._connection.recv_bytes())
        except (EOFError, OSError):
            if not batches:
                raise ConnectionError("the process that starts its ranks has ended") from None
        return b"\n".join(batches)

    def close(self) -> None:
        # This also wakes a thread that waits in `receive`.
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        try:
            self.process.wait(1)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
