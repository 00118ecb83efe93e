"""Chat tuning with LoRA beside TRL's SFTTrainer: one epoch of the same conversations, in one process on all cores."""

import os
import statistics

from huggingface_hub import hf_hub_download

from benchmarks.contest import data_folder, ours, peer, report, take_turns
from raynpu.api import training_config
from raynpu.tasks import create_task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 1024
RANK = 8
RATE = 2e-4
PEER = "TRL's SFTTrainer"


def chat(rounds):
    model = os.path.dirname(hf_hub_download(MODEL, "model.safetensors", local_files_only=True))
    text = str(data_folder() / "text/chat/seed_tasks.jsonl")
    recipe = {
        "model.lora": {"rank": RANK, "alpha": 2 * RANK},
        "data": {"format": "chat", "train": text, "val": text, "seq_len": SEQ_LEN, "too_long": "drop"},
        "train": {"init_from": model, "batch_size": 1},
        "optimizer.lr": RATE,
        "cluster": {"launcher": "local", "device": "cpu", "workers": 1},
        "eval.enabled": False,
        "mlflow.enabled": False,
        "log.every": 1,
    }
    rows = create_task(training_config([recipe])).dataset("train")
    steps = len(rows)
    own_targets = statistics.mean(int((rows[i].targets != -100).sum()) for i in range(len(rows)))
    work = {"model": model, "text": text, "seq_len": SEQ_LEN, "rank": RANK, "lr": RATE, "steps": steps, "log_every": 1}
    contestants = {
        "raynpu": (ours(recipe, {"train.steps": steps}), steps),
        PEER: (peer("sft", work, under_torchrun=False), steps),
    }

    def targets_per_s(trial):
        """The first step is not timed. Rows differ in their targets, so the epoch's mean counts."""
        counted = [row["targets"] for row in trial.rows if "targets" in row]
        logged = {row["step"]: row["time"] for row in trial.rows if "train/loss" in row}
        return (statistics.mean(counted) if counted else own_targets) * (steps - 1) / (logged[steps] - logged[1])

    trials = take_turns(contestants, rounds)
    yield report("Target tokens/s, SmolLM2-135M with LoRA", trials, targets_per_s, [PEER], 1.2)
    yield report("Peak MB", trials, lambda trial: trial.at(steps, "perf/peak_memory_mb"), [PEER], 1.0, False)
