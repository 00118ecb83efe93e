"""The second step of a run, where the model has left its reference, against TRL's DPOTrainer."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.lm.pairs import BY_SGD, chat_pair, save_source, text_pair, without_prompt, write_pairs
from tests.support.runs import ROOT, largest_difference

PEERS = ROOT / ".venv/peers"
METRICS = ("loss", "rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies", "logps/chosen")
# The family, the form of the pairs, raynpu's `model` section, and the same in TRL's words.
CASES = {
    "chat": ("llama", chat_pair, {}, {}),
    "lora": ("llama", chat_pair, {"lora": {}}, {}),
    "text, with dropout in the source": ("gpt2", text_pair, {"dpo": {"loss": "hinge"}}, {"loss_type": ["hinge"]}),
    "implicit chat, capped logits": (
        "gemma2",
        lambda number: without_prompt(chat_pair(number)),
        {"dpo": {"beta": 0.3, "sft_weight": 0.5}},
        {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
    ),
    "implicit text": (
        "llama",
        lambda number: without_prompt(text_pair(number)),
        {"dpo": {"loss": "ipo", "beta": 2}},
        {"loss_type": ["ipo"], "beta": 2},
    ),
}
CHANGES = {"gpt2": {"resid_pdrop": 0.1, "attn_pdrop": 0.1}, "gemma2": {"final_logit_softcapping": 2.0}}


@pytest.mark.thorough
@pytest.mark.skipif(not (PEERS / "trl").exists(), reason="TRL is not installed; run `make references`")
def test_loss_metrics_and_gradients_equal_trls(train, tmp_path):
    runs = {}
    cases = {}
    for index, (name, (family, form, model, options)) in enumerate(CASES.items()):
        source = save_source(tmp_path / family, family, **CHANGES.get(family, {}))
        pairs = write_pairs(tmp_path / f"{index}.jsonl", range(6), form)
        settings = {"train": {"init_from": source, "micro_batch_size": 4}, "data": {"train": pairs, "split": "1,0,0"}}
        runs[name] = run = train(BY_SGD, settings, {"model": model} if model else {}, name=f"run-{index}")
        cases[name] = {"source": source, "pairs": pairs, "weights": run.weights(1), "options": options}
        cases[name]["has_adapters"] = "lora" in model
    torch.save(cases, file := tmp_path / "cases.pt")
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{PEERS}", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", "tests.support.lm.trl_peer", file], env=environment, check=True)
    for name, (metrics, gradients) in torch.load(file).items():
        run = runs[name]
        before = run.weights(1)
        after = run.weights(2)
        own = {weight: (before[weight] - after[weight]) / 0.1 for weight in gradients}
        logged = {metric: run.curve(f"train/{metric}")[2] for metric in METRICS}
        assert abs(logged["rewards/margins"]) > 0.01, name
        assert logged == pytest.approx({metric: metrics[metric] for metric in METRICS}, abs=1e-4), name
        assert largest_difference(own, gradients) < 1e-4, name
        assert max(gradient.abs().max() for gradient in gradients.values()) > 0.01, name
