"""A user's script that prepares Ray Datasets and compares them with files. It takes a folder to work in."""

import gzip
import json
import logging
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pyarrow
import pytest
import ray
from pyarrow import parquet

import raynpu
from raynpu.data.text.token_files import megatron

os.chdir(sys.argv[1])
ROWS = [{"id": number, "text": f"昇腾 {number} squared is {number**2}. " * (number % 5)} for number in range(600)]


def prepared(inputs, *settings, tokenizer="bytes"):
    written = raynpu.prepare(inputs, *settings, output="out", tokenizer=tokenizer)
    return written["skipped"], {path.name: path.read_bytes() for path in Path().glob("out.*")}


def from_a_file(rows, *settings, **options):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return prepared("rows.jsonl", "cluster.launcher=local", *settings, **options)


def first_block_last(batch):
    time.sleep(1.5 if batch["id"][0] == 0 else 0)
    return batch


def hold_back_the_end(batch):
    """Gives the last block only once the first one's tokens are on the disk."""
    deadline = time.monotonic() + 60
    while batch["id"][0] == 3 and not (partial.exists() and partial.stat().st_size):
        assert time.monotonic() < deadline, "Nothing is written before the Dataset has ended."
        time.sleep(0.05)
    return {"text": ["long " * 400_000]}


def fail(batch):
    raise ValueError("the user's own fault")


def state_of(dataset):
    contexts = [dataset.context, ray.data.DataContext.get_current()]
    options = [(repr(each.execution_options), each.target_max_block_size) for each in contexts]
    return options, logging.getLogger("ray.data").level, ray.get_runtime_context().get_job_id()


ray.init()
dataset = ray.data.from_items(ROWS, override_num_blocks=6).map_batches(first_block_last, batch_size=None)
before = state_of(dataset)
expected = from_a_file(ROWS)
assert prepared(dataset) == expected

# A notebook keeps the last error's traceback, which must not keep the encoders. The file outlasts Ray's buffers.
megabyte = gzip.compress(1000 * (json.dumps({"text": "a" * 1000}) + "\n").encode())
Path("long.jsonl.gz").write_bytes(2000 * megabyte)
with mock.patch.object(megatron.Writer, "add", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt) as kept:
    prepared("long.jsonl.gz", "cluster.workers=1")
ray.get(ray.remote(num_cpus=2)(lambda: None).remote(), timeout=60)

for part in range(3):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS[200 * part : 200 * (part + 1)]), f"{part}.parquet")
stored = ray.data.read_parquet([os.path.abspath(f"{part}.parquet") for part in range(3)])
assert prepared(stored, "cluster.workers=1") == expected

with_empty_blocks = ray.data.from_items(ROWS, override_num_blocks=6).filter(lambda row: row["id"] >= 250)
assert prepared(with_empty_blocks, "cluster.launcher=local") == from_a_file(ROWS[250:])

bad_rows = [row | {"text": None} if row["id"] in (433, 599) else row for row in ROWS]
bad = ray.data.from_items(bad_rows, override_num_blocks=6)
with pytest.raises(raynpu.InputError, match=r"The Dataset, row 434, has null in 'text'.*\nSet data.skip_bad_records"):
    prepared(bad)
with pytest.raises(raynpu.InputError, match=r"has no column 'body'\. Set data\.text_field to one of: id, text"):
    prepared(bad, "data.text_field=body", "data.skip_bad_records=true")
with pytest.raises(raynpu.RunFailed, match="the user's own fault"):
    prepared(bad.map_batches(fail, batch_size=None))
skipped = prepared(bad, "data.skip_bad_records=true")
assert skipped[0] == 2 and skipped == from_a_file(bad_rows, "data.skip_bad_records=true")

partial = Path("out.bin.partial").resolve()
held_back = ray.data.range(4, override_num_blocks=4).map_batches(hold_back_the_end, batch_size=None)
assert len(prepared(held_back)[1]["out.bin"]) == 4 * 2_000_001

assert prepared(stored, tokenizer="bpe:280") == from_a_file(ROWS, tokenizer="bpe:280")
assert state_of(dataset) == before
