"""The guard and the verdicts, where CPUs can show them. tests/integration/ascend has the chips that go wrong."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

import raynpu
from raynpu import RunFailed
from raynpu.data.order import sample_at
from raynpu.driver.committer import Committer
from raynpu.rules import CheckpointInventory, SavedCheckpoint, last_trusted, steps_to_delete
from tests.support.going_wrong import FlipABit, callback
from tests.support.runs import ENGINES, TINY_LM, TOY, largest_difference
from tests.toy import ToyTask

GUARDED = {"recovery.verify_every": 2}
SHORT = {"train": {"steps": 5, "micro_batch_size": 2}, "eval.enabled": False}


class WithBatchNorm(ToyTask):
    def build_model(self):
        model = super().build_model()
        model.norm = nn.Sequential(nn.BatchNorm1d(9))
        return model


class PoisonedEmbedding(WithBatchNorm):
    """The poisoned sample makes the output of `hidden` infinite."""

    def loss(self, model, batch):
        factors = torch.where(batch["weight"] > 1, torch.inf, 1.0)[:, None, None]
        with model.hidden.register_forward_pre_hook(lambda _, inputs: inputs[0] * factors):
            return super().loss(model, batch)


class NanOnce(WithBatchNorm):
    """The third pass of all has a NaN in its gradient, and no replay has."""

    calls = 0

    def loss(self, model, batch):
        self.calls += 1
        sums = super().loss(model, batch)
        if self.calls == 3 and os.environ["RANK"] == "0":
            sums["symbols"].register_hook(lambda gradient: gradient * torch.nan)
        return sums


class NanAtAByte(raynpu.LanguageModelTask):
    def build_model(self):
        model = super().build_model()
        model.get_input_embeddings().register_forward_hook(
            lambda _, inputs, output: output / (inputs[0] != ord("!"))[..., None]
        )
        return model


def task(kind):
    return {"task": f"{__name__}:{kind.__name__}"}


def verified(run):
    return [event["step"] for event in run.events("verified")]


@pytest.mark.parametrize("engine", ["ddp", *(pytest.param(e, marks=pytest.mark.thorough) for e in list(ENGINES)[1:])])
def test_the_guard_changes_no_number(train, engine):
    layers = [TOY, task(WithBatchNorm), SHORT, ENGINES[engine], {"model.dropout": 0.2, "train.ema_decay": 0.9}]
    plain = train(*layers, name="plain", workers=2)
    run = train(*layers, GUARDED, workers=2)
    assert verified(run) == run.checkpoints() == [2, 4, 5] and not verified(plain)
    assert largest_difference(run.tensors(), plain.tensors()) == 0 and run.curve() == plain.curve()


@pytest.mark.thorough
@pytest.mark.parametrize("axis", ["tensor_parallel", "context_parallel", "expert_parallel", "pipeline_parallel"])
def test_the_guard_changes_no_number_of_a_divided_model(train, axis):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 2}
    layers = [TINY_LM, {"model.family": "qwen3_moe", "model.config": sizes, "model.config.head_dim": 16}]
    layers.append({"engine": {"name": "fsdp", axis: 2}, "train.steps": 3, "eval.enabled": False})
    plain = train(*layers, name="plain", workers=4)
    run = train(*layers, GUARDED, workers=4)
    assert verified(run) == [2, 3] and largest_difference(run.tensors(), plain.tensors()) == 0


@pytest.mark.parametrize(
    "engine", [{}, pytest.param({"engine": {"name": "fsdp", "shard_over": 1}}, marks=pytest.mark.thorough)]
)
def test_a_flipped_bit_in_one_copy_of_a_weight_is_undone(train, tmp_path, engine):
    plain = train(TOY, SHORT, engine, name="plain", workers=2)
    run = train(TOY, SHORT, engine, GUARDED, callback(FlipABit, step=3, rank=0, once=str(tmp_path / "f")), workers=2)
    (failure,) = run.events("failure")
    assert failure["step"] == 4 and "its copy of the weights" in failure["text"] and not run.events("excluded")
    assert [event["step"] for event in run.events("resumed")] == [2]
    assert largest_difference(run.tensors(), plain.tensors()) == 0


def test_a_run_that_goes_back_to_its_start_in_a_later_job_starts_from_its_source_again(train, tmp_path):
    source = train(TOY, SHORT, name="source")
    layers = [TOY, SHORT, {"train.init_from": str(source.folder), "recovery.verify_every": 100, "checkpoint.every": 2}]
    plain = train(*layers, name="plain", workers=2)
    with pytest.raises(RunFailed, match="the toy broke"):
        train(*layers, {"data.faults": [{"kind": "raise", "at": 7}], "recovery.max_failures": 0}, workers=2)
    assert train.run().checkpoints()
    flip = callback(FlipABit, step=5, rank=0, once=str(tmp_path / "f"))
    run = train(*layers, {"data.faults": [], "recovery.max_failures": 1}, flip, workers=2)
    assert run.events("resumed")[-1]["step"] == 0 and largest_difference(run.tensors(), plain.tensors()) == 0


def test_a_later_job_resumes_no_checkpoint_in_doubt_that_could_not_be_deleted(train, tmp_path, monkeypatch):
    layers = [TOY, SHORT, GUARDED, {"checkpoint": {"every": 1, "background": False}}]
    layers.append(callback(FlipABit, step=3, rank=1, once=str(tmp_path / "f")))
    plain = train(TOY, SHORT, name="plain", workers=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Committer, "delete_after", Mock(side_effect=KeyboardInterrupt))
        train(*layers, workers=2)
    assert train.run().checkpoints()[-1] == 3
    run = train(*layers, workers=2)
    assert run.events("resumed")[-1]["step"] == 2 and largest_difference(run.tensors(), plain.tensors()) == 0


def test_the_last_checked_checkpoint_is_always_kept():
    trusted = {2: 0, 4: 4, 6: 4, 8: 4}
    held = CheckpointInventory({step: SavedCheckpoint(trusted_step=then) for step, then in trusted.items()})
    assert steps_to_delete(held, 1, None) == [2, 6]
    assert (last_trusted(held, 8), last_trusted(held, 2)) == (4, 0)
    scored = {step: replace(saved, score={2: 1.0, 8: 0.5}.get(step)) for step, saved in held.good.items()}
    assert steps_to_delete(CheckpointInventory(scored), 1, None) == [6]
    del held.good[4], held.good[2]
    assert last_trusted(held, 8) is None


def test_a_nan_from_the_data_is_traced_to_its_module_and_sample_and_spoils_no_statistics(train):
    poison = sample_at(7 * 2 + 5, 50, 0)
    run = train(TOY, task(PoisonedEmbedding), SHORT, {"data.poison": poison, "train.micro_batch_size": 4}, workers=2)
    (verdict,) = run.events("verdict")
    assert (verdict["step"], verdict["cause"], verdict["module"]) == (3, "data", "hidden")
    assert verdict["samples"] == [f"sample {poison}"] and list(run.curve("train/skipped")) == [3]
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_a_run_that_stops_on_nans_names_the_file_and_line(train, tmp_path):
    texts = ["calm words " * 8] * 40
    texts[17] = "calm words " * 4 + "!" + "calm words " * 4
    Path(corpus := str(tmp_path / "corpus.jsonl")).write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    options = {"data.train": corpus, "train": {"steps": 10, "batch_size": 32}, "recovery.max_nonfinite_steps": 1}
    with pytest.raises(RunFailed, match=r"(?s)not finite for 1 .*output of \w+\.embed_in.*corpus.jsonl, line 18\."):
        train(TINY_LM, task(NanAtAByte), options)


def test_a_nan_that_does_not_recur_costs_no_step(train):
    plain = train(TOY, task(WithBatchNorm), SHORT, name="plain", workers=2)
    run = train(TOY, task(NanOnce), SHORT, workers=2)
    assert [(event["step"], event["cause"]) for event in run.events("verdict")] == [(2, "device")]
    assert largest_difference(run.tensors(), plain.tensors()) == 0


def test_a_spike_gets_its_verdict_before_the_rollback(train):
    poison = sample_at(7 * 5 + 6, 200, 0)
    guard = {"recovery.spike_guard": {"enabled": True, "window": 3, "skip": 1}, "checkpoint.every": 2}
    run = train(TOY, SHORT, guard, {"data": {"samples": 200, "poison": poison}, "train.steps": 7}, workers=2)
    (verdict,) = run.events("verdict")
    assert (verdict["step"], verdict["cause"]) == (6, "data") and f"sample {poison}" in verdict["samples"]
    assert len(verdict["samples"]) <= 2 and len(run.events("rolled_back")) == 1
