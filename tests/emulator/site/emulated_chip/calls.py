"""Carries out a call of the runtime's. Each stream has a thread of its own, without autocast or a dispatch mode."""

import threading
import traceback

import torch

from emulated_chip.collectives import COLLECTIVES
from emulated_chip.memory import decode
from emulated_chip.operators import OPERATORS

_streams = set()


def run(call):
    """Returns what went wrong, or an empty text."""
    if (stream := threading.get_ident()) not in _streams:
        _streams.add(stream)
        # The order of a sum follows the number of threads, and a chip's results do not depend on its host.
        torch.set_num_threads(1)
    name, *arguments = decode(call)
    try:
        (OPERATORS.get(name) or COLLECTIVES[name])(*arguments)
    except ConnectionError as error:
        return str(error)
    except Exception:
        return f"EZ9999: {name} has failed, in {call[:1000]}\n{traceback.format_exc()}"
    return ""
