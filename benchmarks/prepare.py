"""`raynpu prepare` against the tokenizers library alone, its memory, and training's start on a huge token file.

Needs RAYNPU_TEST_DATA. The corpus is the Megatron sample's web text as JSON Lines, repeated with new rare words.
"""

import json
import os
import random
import struct
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import chain, cycle, islice
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import psutil
from tokenizers import normalizers

from benchmarks.contest import data_folder
from raynpu.data.text.token_files import megatron
from raynpu.data.text.tokenizing.tokenizer import load_tokenizer
from tests.support.runs import TINY_LM, Run, descendants, overrides, raynpu_command, run_raynpu

LIBRARY_BATCH = 1000
# The clock starts at the first result, by when each encoder has done a bundle of up to 4 MB.
UNTIMED_MB = 4 * os.cpu_count()


def write_corpus(path, documents, megabytes):
    """Words that the sample has once are respelt in each copy. More text would bring new words about that often."""
    split = [document.split(" ") for document in documents]
    chance = random.Random(0)
    counts = Counter(chain.from_iterable(split))

    def new_ending():
        return "".join(chance.choices(ascii_lowercase, k=3))

    with open(path, "w") as file:
        for words in cycle(split):
            if file.tell() >= megabytes * 1e6:
                return
            text = " ".join(word + ("" if counts[word] > 1 else new_ending()) for word in words)
            print(json.dumps({"text": text}, ensure_ascii=False), file=file)


def library_seconds(path, tokenizer):
    """Only the batch calls are timed, not reading, parsing or taking the ids out."""
    seconds = processor = 0.0
    with open(path) as file:
        while texts := [json.loads(line)["text"] for line in islice(file, LIBRARY_BATCH)]:
            started = time.monotonic()
            used = time.process_time()
            tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
            seconds = seconds + time.monotonic() - started
            processor = processor + time.process_time() - used
    return seconds, processor


def run_prepare(path, tokenizer, prefix):
    """Returns its seconds from the first encoded chunk on, its seconds in all, and its processes' peak memory."""
    command = raynpu_command("prepare", path, "cluster.address=local", "--tokenizer", tokenizer, "--output", prefix)
    started = time.monotonic()
    peak = 0
    with subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE) as job:
        while job.poll() is None:
            peak = max(peak, sum(map(proportional_memory, [psutil.Process(job.pid), *descendants(job.pid)])))
            time.sleep(2)
        return json.load(job.stdout)["seconds"], time.monotonic() - started, peak / 1e6


def proportional_memory(process):
    with suppress(psutil.Error):
        return process.memory_full_info().pss
    return 0


def write_sparse_pair(prefix, tokens, length=1_000_000):
    count = tokens // length
    columns = (
        np.full(count, length, "<i4"),
        np.arange(count, dtype="<i8") * 2 * length,
        np.arange(count + 1, dtype="<i8"),
    )
    header = struct.pack("<9sQBQQ", megatron.MAGIC, 1, 8, count, count + 1)
    Path(f"{prefix}.idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * tokens)


def seconds_to_first_step(folder, tokens):
    write_sparse_pair(folder / f"sparse{tokens}", tokens)
    options = {
        "data.train": str(folder / f"sparse{tokens}"),
        "run": {"name": f"run{tokens}", "storage": str(folder)},
        "cluster": {"launcher": "local", "workers": 1},
        "mlflow.enabled": False,
    }
    started = time.time()
    run_raynpu("train", *overrides(TINY_LM, options)).check_returncode()
    return Run(folder / f"run{tokens}").curve("time")[1] - started


def main():
    sample = data_folder() / "megatron"
    vocabulary = str(sample / "gpt2-tiny-vocab.json")
    tokenizer = load_tokenizer(vocabulary)
    tokens = megatron.open_pair(str(sample / "meg-gpt2-openwebtext_text_document")).tokens
    ends = np.flatnonzero(tokens == tokenizer.end_of_text) + 1
    documents = [tokenizer.decode(ids[:-1].tolist()) for ids in np.split(tokens, ends[:-1])]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        peaks = {}
        for megabytes in (20, 200):
            write_corpus(folder / "corpus.jsonl", documents, megabytes)
            seconds, in_all, peaks[megabytes] = run_prepare(folder / "corpus.jsonl", vocabulary, folder / "out")
            print(
                f"{megabytes} MB: {seconds:.1f} s encoding, {in_all:.1f} s in all, {peaks[megabytes]:,.0f} MB",
                flush=True,
            )
        alone, processor = library_seconds(folder / "corpus.jsonl", tokenizer)
        print(f"tokenizers alone: {alone:.1f} s, on {processor / alone:.2f} cores")
        rate = alone * (1 - UNTIMED_MB / 200) / seconds
        print(f"rate {rate:.2f} of the library's; memory {peaks[200] / peaks[20]:.2f} times", flush=True)
        # A normalizer that changes nothing, and that raynpu does not know, turns its memory of words off.
        tokenizer.backend.normalizer = normalizers.Sequence([])
        tokenizer.backend.save(str(folder / "unknown.json"))
        seconds, _, _ = run_prepare(folder / "corpus.jsonl", folder / "unknown.json", folder / "out")
        print(f"rate without the memory of words {alone * (1 - UNTIMED_MB / 200) / seconds:.2f}", flush=True)
        for count in (10**6, 10**11):
            print(f"first step on {count:,} tokens after {seconds_to_first_step(folder, count):.1f} s", flush=True)


if __name__ == "__main__":
    main()
