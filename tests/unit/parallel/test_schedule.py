"""The pipeline's schedule, played out for all stages with sends that end only when they are received."""

from collections import Counter, deque
from itertools import accumulate, product

import pytest

from raynpu.distributed.stage_links import max_pending_sends
from raynpu.parallel.schedule import passes_in_flight, schedule


def stage_program(stage, stages, chunks, micro_batches, links, open_sends):
    """Yields whenever it has to wait."""
    sends = {1: deque(), -1: deque()}
    for is_forward, chunk, index in schedule(stage, stages, chunks, micro_batches):
        direction = 1 if is_forward else -1
        place = chunk * stages + stage
        if 0 <= place - direction < stages * chunks:
            while not links[stage, direction]:
                yield
            assert links[stage, direction].popleft() == (place, index)
        if 0 <= place + direction < stages * chunks:
            link = links[(stage + direction) % stages, direction]
            link.append((place + direction, index))
            sends[direction].append(link[-1])
            if len(sends[direction]) > open_sends:
                oldest = sends[direction].popleft()
                while oldest in link:
                    yield


def finishes(stages, chunks, micro_batches, open_sends):
    links = {key: deque() for key in product(range(stages), (1, -1))}
    running = [stage_program(stage, stages, chunks, micro_batches, links, open_sends) for stage in range(stages)]
    for _ in range(4 * stages * chunks * micro_batches):
        running = [program for program in running if next(program, "ended") != "ended"]
    return not running and not any(links.values())


@pytest.mark.parametrize("stages", [2, 3, 4, 8])
def test_no_stage_waits_for_good_and_each_message_arrives_in_order(stages):
    for chunks, micro_batches in product((1, 2, 3), range(1, 3 * stages + 3)):
        assert finishes(stages, chunks, micro_batches, max_pending_sends(stages)), (chunks, micro_batches)


def test_sends_that_block_would_wait_for_good():
    assert not finishes(2, 1, 4, open_sends=0)


@pytest.mark.parametrize(("chunks", "expected"), [(1, [4, 3, 2, 1]), (2, [11, 9, 7, 5])])
@pytest.mark.parametrize("micro_batches", [8, 64])
def test_what_a_stage_holds_does_not_grow_with_the_micro_batches(chunks, expected, micro_batches):
    for stage in range(4):
        passes = schedule(stage, 4, chunks, micro_batches)
        assert Counter(passes) == Counter(product((True, False), range(chunks), range(micro_batches)))
        held = max(accumulate(1 if each.is_forward else -1 for each in passes))
        assert held == passes_in_flight(stage, 4, chunks, micro_batches) == expected[stage]
