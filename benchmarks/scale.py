"""The real driver's costs with 1,024 simulated ranks on 128 nodes, which train Llama 7B's tensors under FSDP.

The nodes' keepers are one Ray actor, whose time is not counted. The driver's figures include its calls through Ray.
Shards have their real headers and sizes, and are sparse.
"""

import json
import re
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks import simulated_model as model
from benchmarks.simulated_nodes import SimulatedLauncher, cost_of_a_message
from raynpu import RunFailed
from raynpu.api import training_config
from raynpu.checkpoint import manifest, shards
from raynpu.config.schema import ClusterConfig
from raynpu.driver.job import run_job
from raynpu.launch.ray.connection import connection
from raynpu.storage import Location

RECIPE = {
    "model": {"family": "llama", "config": model.LLAMA_7B},
    "data": {"train": "builtin://python-docs", "seq_len": 16},
    "train": {"steps": 10**6, "batch_size": model.RANKS},
    "engine.name": "fsdp",
    "cluster": {"address": "local", "device": "npu", "workers": model.RANKS},
    "mlflow.enabled": False,
    "eval.enabled": False,
    "log.every": 1000,
}
HEARTBEAT_WINDOW_S = 20


class Driver:
    def __init__(self, folder):
        self.run = folder / "run"
        config = training_config([RECIPE, {"run": {"name": "run", "storage": str(folder)}}])
        self.launcher = SimulatedLauncher(config)
        self.thread = threading.Thread(target=self._train, args=[config], daemon=True)
        self.thread.start()

    def _train(self, config):
        with suppress(RunFailed):
            run_job(config, self.launcher, time.monotonic())

    def await_event(self, name, count=1):
        events = self.run / "events.jsonl"
        while not events.exists() or events.read_bytes().count(f'"event": "{name}"'.encode()) < count:
            assert self.thread.is_alive()
            time.sleep(0.25)

    def cost(self, work):
        """The CPU seconds of all threads but this one, the wall seconds, and the MB by which memory peaks higher."""
        Path("/proc/self/clear_refs").write_text("5")
        before = time.process_time() - time.thread_time(), time.monotonic(), psutil.Process().memory_info().rss
        work()
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        return (
            time.process_time() - time.thread_time() - before[0],
            time.monotonic() - before[1],
            (peak - before[2]) / 1e6,
        )

    def command(self, command, event, count=1):
        self.launcher.command(command)
        self.await_event(event, count)


def bytes_read_by_one_rank(folder):
    """What a rank reads to resume, beside its own shard. It reads that twice: to check it, and to load it."""
    process = psutil.Process()
    pieces = model.pieces_of(model.MEASURED_RANK, "cpu")
    before = process.io_counters().read_chars
    started = time.thread_time()
    stored = manifest.parse_manifest(Location.parse(folder))
    own = stored.files[model.MEASURED_RANK]
    shards.verify_shards(Location.parse(folder), [own])
    shards.fill(pieces, Location.parse(folder), stored)
    assert not any(piece.data.any() for piece in pieces)
    other = process.io_counters().read_chars - before - 2 * own.size
    return {"own_mb": own.size / 1e6, "other_mb": other / 1e6, "cpu_s": time.thread_time() - started}


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, connection(ClusterConfig(address="local")):
        in_rank_ms, in_keeper_ms = cost_of_a_message()
        driver = Driver(Path(name))
        driver.await_event("worker_started", model.RANKS)
        time.sleep(3)
        beating = driver.cost(lambda: time.sleep(HEARTBEAT_WINDOW_S))
        saving = driver.cost(lambda: driver.command("save", "checkpoint_saved"))
        time.sleep(5)
        restarting = driver.cost(lambda: driver.command("kill", "resumed"))
        driver.launcher.command("end")
        driver.thread.join(120)
        rank = bytes_read_by_one_rank(min((driver.run / "checkpoints").iterdir()))
    figures = {
        "heartbeats, share of a core": (beating[0] / beating[1], 0.1),
        "a rank's message, CPU ms in the rank": (in_rank_ms, None),
        "a rank's message, CPU ms in its keeper": (in_keeper_ms, None),
        "a save, CPU seconds": (saving[0], 1),
        "a save, MB": (saving[2], 100),
        "a restart, CPU seconds": (restarting[0], None),
        "a restarting rank's other reads, over its own shard": (rank["other_mb"] / rank["own_mb"], 0.01),
    }
    for label, (value, bar) in figures.items():
        print(f"{label:54}{value:9.3f}" + (f"   bar {bar:g}: {'holds' if value <= bar else 'MISSED'}" if bar else ""))
    print(json.dumps({"rank": rank}))
    sys.exit(any(bar and value > bar for value, bar in figures.values()))


if __name__ == "__main__":
    main()
