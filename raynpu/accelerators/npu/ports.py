"""Gives each job a block of HCCL's ports that no other job has on any of its nodes.

A job claims a block on a node by binding one port that stands for the block, so the claim ends with its process.
"""

import errno
import socket

from raynpu.errors import RunFailed

BLOCKS = 32
_FIRST_CLAIM_PORT = 65200


class PortClaim:
    """A job's claim to a block of ports on one address. One process of the job holds it for each address.

    If the nodes get different blocks, all claim again from the highest of them, until they agree.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._bound: socket.socket | None = None

    def take(self, least: int) -> int:
        """Releases the current block, then claims and returns the first free block numbered `least` or higher."""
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
