"""The connections between a communicator's ranks, which are processes of one machine."""

import os
import time
from multiprocessing.connection import Client, Listener

import torch


class Links:
    def __init__(self, name, size, rank):
        """Returns once every rank has come. Each calls the ranks below it."""
        time.sleep(float(os.environ.get("EMULATED_NPU_CONNECT_S", 0)))
        self.size = size
        self.rank = rank
        self._peers = {}
        # An abstract address needs no file, so a killed rank leaves nothing behind.
        address = f"\0emulated-hccl-{name}-"
        with Listener(f"{address}{rank}", backlog=size) as listener:
            for lower in range(rank):
                self._peers[lower] = _call(f"{address}{lower}")
                self._peers[lower].send(rank)
            for _ in range(rank + 1, size):
                higher = listener.accept()
                self._peers[higher.recv()] = higher

    def exchange(self, label, outgoing):
        """Sends each rank in `outgoing` its flat tensor, and returns the one that each sends back, of the same type.

        Their labels must agree. Ranks meet in ascending order, so no two wait for each other in a circle.
        """
        return {
            peer: values.clone() if peer == self.rank else self._swap(peer, label, values)
            for peer, values in sorted(outgoing.items())
        }

    def _swap(self, peer, label, values):
        connection = self._peers[peer]
        ours = (label, values.view(torch.uint8).numpy())
        try:
            if self.rank < peer:
                connection.send(ours)
            their_label, data = connection.recv()
            if self.rank > peer:
                connection.send(ours)
        except (EOFError, OSError):
            # HCCL does not notice that a rank has died.
            time.sleep(float(os.environ.get("HCCL_EXEC_TIMEOUT", 1836)))
            raise ConnectionError(f"EI0002: The wait for rank {peer} has timed out.") from None
        if their_label != label:
            raise ConnectionError(f"EI0005: Rank {self.rank} calls {label}, and rank {peer} calls {their_label}.")
        return torch.from_numpy(data).view(values.dtype) if len(data) else values[:0]


def _call(address):
    deadline = time.monotonic() + float(os.environ.get("HCCL_CONNECT_TIMEOUT", 120))
    while time.monotonic() < deadline:
        try:
            return Client(address)
        except ConnectionRefusedError:
            time.sleep(0.005)
    raise ConnectionError("EI0006: Getting a socket has timed out.")
