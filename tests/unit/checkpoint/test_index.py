"""The index of a checkpoint's shards, and the manifest that lists runs of pieces."""

import json
from functools import reduce

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from raynpu.checkpoint.index import Entry, Run, merge
from raynpu.checkpoint.writer import index_of, share_of
from raynpu.distributed.tensor_shard import TensorShard
from tests.support.runs import ENGINES, TOY, largest_difference
from tests.unit.engines.test_scaling import fsdp


@given(st.lists(st.integers(1, 3), min_size=1, max_size=24), st.randoms(), st.booleans(), st.data())
def test_runs_name_the_same_pieces_as_a_plain_list(lengths, random, in_order, data):
    files = list(range(len(lengths)))
    if not in_order:
        random.shuffle(files)
    pieces = [(file, sum(lengths[:n]), sum(lengths[: n + 1])) for n, file in enumerate(files)]
    indices = [{"w": Entry((sum(lengths),), "F32", 1, [Run(*piece)])} for piece in sorted(pieces)]
    while len(indices) > 1:
        indices = [reduce(merge, indices[n : n + 2]) for n in range(0, len(indices), 2)]
    start = data.draw(st.integers(0, sum(lengths) - 1))
    stop = data.draw(st.integers(start + 1, sum(lengths)))
    found = [piece for run in indices[0]["w"].runs for piece in run.within(start, stop)]
    assert found == [piece for piece in pieces if piece[1] < stop and start < piece[2]]


def test_a_tensor_that_1024_ranks_share_under_tensor_parallelism_takes_one_run_for_each_part():
    def index(rank):
        row, part = divmod(rank, 8)
        return index_of([TensorShard("w", (4096, 4), torch.empty(16), part * 2048 + row * 16, "sharded")], rank)

    indices = [index(rank) for rank in range(1024)]
    while len(indices) > 1:
        indices = [merge(*indices[n : n + 2]) for n in range(0, len(indices), 2)]
    assert indices[0]["w"].runs == [Run(part, part * 2048, (part + 1) * 2048, 128, 8) for part in range(8)]


def test_ranks_that_hold_the_same_shards_each_write_an_equal_part():
    def share(copy):
        spread = "spare" if copy else "sharded"
        pieces = [
            TensorShard(name, (100,), torch.arange(50.0, 50 + n), 50, spread, copy=(copy, 3)) for name, n in sizes
        ]
        return share_of(pieces, copy, 6)

    sizes = [("a", 7), ("b", 20), ("c", 3)]
    parts = [piece for copy in range(3) for piece in share(copy)]
    assert [sum(piece.data.numel() for piece in share(copy)) for copy in range(3)] == [10, 10, 10]
    assert all(piece.data[0] == piece.start for piece in parts)
    assert [(p.name, int(value)) for p in parts for value in p.data] == [
        (n, 50 + i) for n, k in sizes for i in range(k)
    ]


@pytest.mark.parametrize("engine", [ENGINES["zero3"], fsdp(shard_over=2)], ids=["zero3", "fsdp in twos"])
def test_a_manifest_lists_runs_of_pieces_and_resumes_on_another_layout(train, engine):
    options = [TOY, {"schedule.name": "constant", "eval.enabled": False}]
    run = train(*options, engine, "train.steps=3", workers=4)
    stored = json.loads((run.checkpoint() / "manifest.json").read_text())
    assert {len(entry) for tensor in stored["tensors"].values() for entry in tensor["pieces"]} == {5}
    sizes = [file["size"] for file in stored["files"]]
    assert min(sizes) > max(sizes) / 3
    train(*options, "train.steps=6")
    assert largest_difference(run.tensors(), train(*options, "train.steps=6", name="whole").tensors()) < 1e-5
