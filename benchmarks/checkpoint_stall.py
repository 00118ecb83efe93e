"""How long a save holds training, in the background and blocking, for Pythia-160M's shape on two workers."""

import statistics
import tempfile
from pathlib import Path

from tests.support.runs import ENGINES, Run, overrides, run_raynpu

RECIPE = {
    "model.config": {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "vocab_size": 50304},
    "data": {"train": "builtin://python-docs", "seq_len": 32},
    "train": {"steps": 16, "batch_size": 2},
    "checkpoint": {"every": 4, "keep": 1},
    "cluster": {"launcher": "local", "workers": 2},
    "eval.enabled": False,
    "mlflow.enabled": False,
}


def stalls(engine, background):
    with tempfile.TemporaryDirectory() as folder:
        options = {"run": {"name": "run", "storage": folder}, "checkpoint.background": background}
        run_raynpu("train", *overrides(RECIPE, ENGINES[engine], options)).check_returncode()
        return [event["held_s"] for event in Run(Path(folder, "run")).events("snapshot_taken")]


def main():
    for engine in ("ddp", "zero2"):
        blocking = stalls(engine, False)
        background = stalls(engine, True)
        ratio = statistics.median(background) / statistics.median(blocking)
        listed = [", ".join(f"{seconds:.2f}" for seconds in series) for series in (blocking, background)]
        print(f"{engine:6} blocking {listed[0]} s; background {listed[1]} s; ratio of medians {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
