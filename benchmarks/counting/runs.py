"""Runs raynpu or a peer on one piece of work, and returns the counts of its steady step."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.contest import ENVIRONMENT, ours, peer
from benchmarks.counting.works import RANKS, recipe
from benchmarks.peers.common import language_model
from tests import emulator
from tests.runs import background, wait_until

OURS = "raynpu"
_TIMEOUT_S = 900


def counts_of(contestant, work):
    with tempfile.TemporaryDirectory() as storage:
        folder = Path(storage, "run")
        target = Path(storage, "counts.json")
        if contestant == OURS:
            callback = {"name": "benchmarks.counting.counter:CountAStep", "arguments": {"path": str(target)}}
            base = {"train.init_from": _stored_model(work, Path(storage, "base"))} if work.lora else {}
            command = ours(*recipe(work), base, {"callbacks": [callback]})(folder)
        else:
            command = peer("counted", vars(work) | {"peer": contestant, "workers": RANKS})(Path(storage))
        machine = emulator.environment(devices=RANKS)
        machine["PYTHONPATH"] += os.pathsep + ENVIRONMENT["PYTHONPATH"]
        log = Path(storage, "log")
        with background(command, log, machine) as job:
            try:
                wait_until(lambda: target.exists() and target.stat().st_size, "the counts", job, _TIMEOUT_S)
            except AssertionError as error:
                raise AssertionError(f"{error}\n{log.read_text()[-6000:]}") from None
        return json.loads(target.read_text())


def _stored_model(work, folder):
    language_model(work).save_pretrained(folder)
    return str(folder)
