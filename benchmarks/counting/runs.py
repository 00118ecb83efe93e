"""Runs raynpu or a peer on one piece of work, and returns the counts of its steady step."""

import json
import os
import re
import tempfile
from pathlib import Path

from benchmarks.contest import ENVIRONMENT, ours, peer
from benchmarks.counting.works import RANKS, recipe
from benchmarks.peers.common import language_model
from tests import emulator
from tests.support.runs import ROOT, background, wait_until

OURS = "raynpu"
_TIMEOUT_S = 900
_PEERS = str(ROOT / ".venv/ascend-peers")


def counts_of(contestant, work):
    with tempfile.TemporaryDirectory() as storage:
        folder = Path(storage, "run")
        target = Path(storage, "counts.json")
        if contestant == OURS:
            base = {"train.init_from": _stored_model(work, Path(storage, "base"))} if work.lora else {}
            command = ours(*recipe(work, target), base)(folder)
        else:
            command = peer("counted", vars(work) | {"peer": contestant, "workers": RANKS})(Path(storage))
        machine = emulator.environment(devices=RANKS)
        folders = [machine["PYTHONPATH"], ENVIRONMENT["PYTHONPATH"], *([] if contestant == OURS else [_PEERS])]
        machine["PYTHONPATH"] = os.pathsep.join(folders)
        log = Path(storage, "log")
        with background(command, log, machine) as job:
            try:
                wait_until(lambda: target.exists() and target.stat().st_size, "the counts", job, _TIMEOUT_S)
            except AssertionError as error:
                raise AssertionError(f"{error}\n{log.read_text()[-6000:]}") from None
        # torch_npu says so once for each operator, whenever in the job it is first used.
        on_cpu = sorted(set(re.findall(r"CAUTION: The operator '?([\w:.]+)", log.read_text())))
        return json.loads(target.read_text()) | {"on_cpu": len(on_cpu), "cpu": on_cpu}


def _stored_model(work, folder):
    language_model(work).save_pretrained(folder)
    return str(folder)
