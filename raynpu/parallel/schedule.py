"""The order of a pipeline stage's passes: 1F1B, interleaved where a stage has several chunks (Narayanan et al., 2021).

`engines.pipeline` runs this schedule, and says why torch.distributed.pipelining is not used.
"""

from typing import NamedTuple


class Pass(NamedTuple):
    """The forward or backward pass of one micro-batch through one chunk of layers."""

    is_forward: bool
    # The index among this stage's chunks.
    chunk: int
    micro_batch: int


def schedule(stage: int, stages: int, chunks: int, micro_batches: int) -> list[Pass]:
    """Returns a stage's passes for one step: warm-up forwards, alternating pairs, and the remaining backwards."""
    rounds = _rounds(stages, micro_batches)
    forward = [Pass(True, chunk, index) for indices in rounds for chunk in range(chunks) for index in indices]
    backward = [Pass(False, chunk, index) for indices in rounds for chunk in range(chunks)[::-1] for index in indices]
    ahead = passes_in_flight(stage, stages, chunks, micro_batches) - 1
    steady = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return [*forward[:ahead], *steady, *backward[len(forward) - ahead :]]


def passes_in_flight(stage: int, stages: int, chunks: int, micro_batches: int) -> int:
    """Returns the largest number of forward passes whose activations the stage holds at once."""
    later = stages - 1 - stage
    longest_round = max(map(len, _rounds(stages, micro_batches)))
    ahead = later if chunks == 1 else 2 * later + (chunks - 1) * longest_round
    return min(ahead + 1, chunks * micro_batches)


def _rounds(stages: int, micro_batches: int) -> list[range]:
    """Splits the micro-batches into rounds. A whole round passes through one chunk before it enters the next."""
    # In a round with fewer micro-batches than stages, a stage would idle.
    count = max(micro_batches // stages, 1)
    return [range(index * micro_batches // count, (index + 1) * micro_batches // count) for index in range(count)]
