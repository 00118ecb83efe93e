"""Gives each job a block of HCCL's ports that no other job has on any of its nodes.

A job claims a block on a node by binding a port that stands for it, so the claim ends with its process.
"""

import errno
import socket

from raynpu.errors import RunFailed

BLOCKS = 32
_FIRST_CLAIM_PORT = 65200


class PortClaim:
    """One process of the job makes it for each address. All claim again from the highest block, until they agree."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._bound: socket.socket | None = None

    def take(self, least: int) -> int:
        """Gives up the block that it had, and returns the first free one from `least` on."""
        self.close()
        self._bound = socket.socket(socket.AF_INET6 if ":" in self._address else socket.AF_INET)
        for block in range(least, BLOCKS):
            try:
                self._bound.bind((self._address, _FIRST_CLAIM_PORT + block))
                return block
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
        raise RunFailed(f"Other jobs on this job's nodes hold all {BLOCKS} blocks of HCCL's ports.")

    def close(self) -> None:
        if self._bound:
            self._bound.close()
