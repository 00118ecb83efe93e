"""How soon and how far the Shakespeare recipe learns, beside nanoGPT's CPU recipe."""

import statistics

from benchmarks.contest import ours, peer, report, shakespeare, take_turns, verdict
from tests.support.runs import ROOT

RECIPE = ROOT / "configs/pretrain/shakespeare.yaml"
# The same recipe, with its schedule cut to about the fewest steps that reach the loss.
SHORT = {"train.steps": 235}


def _on_two_workers(*layers):
    local = {"data.train": shakespeare(), "cluster": {"launcher": "local", "workers": 2}, "eval.every": None}
    return ours(RECIPE, local, *layers)


def time_to_loss(rounds):
    theirs = peer("small_gpt", {"text": shakespeare(), "steps": 2000, "log_every": 10}, under_torchrun=False)
    steps = SHORT["train.steps"]
    trials = take_turns(
        {"raynpu": (_on_two_workers(SHORT), steps, "val/loss"), "nanoGPT's recipe": (theirs, 2000)}, rounds
    )

    def seconds(trial):
        last = max(row["step"] for row in trial.rows)
        return last / trial.steps_per_s(1, last)

    yield report("Seconds of training to a validation loss of 1.88", trials, seconds, ["nanoGPT's recipe"], 0.25, False)
    yield verdict("the loss then is", statistics.median(t.at(steps, "val/loss") for t in trials["raynpu"]), 1.88)


def final_loss(rounds):
    """A seeded run gives the same loss each time, so one is enough."""
    (whole,) = take_turns({"raynpu": (_on_two_workers(), 2000, "val/loss")}, 1)["raynpu"]
    print("\nValidation loss after 1,536,000 tokens")
    yield verdict("loss", whole.at(2000, "val/loss"), 1.60)
