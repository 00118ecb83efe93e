"""Which step and which weights `raynpu.verify` takes. Its loss must be the one that training logged for that step."""

import json
import os

import pytest
import torch
import torch.distributed as dist

from raynpu import InputError, cli
from raynpu.verification.api import verify
from tests.support.lm.chats import write_lines
from tests.support.lm.pairs import text_pair
from tests.support.runs import TINY_LM, TOY, overrides
from tests.toy import ToyTask

LLAMA = [TINY_LM, {"model.family": "llama", "optimizer.lr": 0.01, "eval.enabled": False}]


@pytest.fixture
def here(train, monkeypatch):
    """The settings of a verification on the ranks of `train`."""
    monkeypatch.setattr("raynpu.launch.choice.open_launcher", train.launcher)
    return {"run.storage": str(train.storage), "cluster": {"launcher": "local", "device": "cpu"}}


def assert_is_step(result, step, run):
    assert (result.agrees, result.step, result.first_difference, result["notes"]) == (True, step, None, [])
    assert result["loss"] == pytest.approx(run.curve()[step], rel=1e-6)


class UsesItsGroup(ToyTask):
    def loss(self, model, batch):
        dist.all_reduce(torch.ones(1 + int(os.environ["RANK"])))
        return super().loss(model, batch)


def test_the_command_prints_json_for_a_configs_first_step(train, here, capsys):
    run = train(TOY, {"train.steps": 1})
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        cli.main(["verify", *overrides(TOY, here), f"task={__name__}:UsesItsGroup", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (ending.value.code, printed["agrees"], printed["step"], printed["first_difference"]) == (0, True, 1, None)
    assert printed["loss"] == pytest.approx(run.curve()[1], rel=1e-6)


@pytest.mark.thorough
def test_any_step_of_a_run_is_reached_and_its_folder_stays_as_it_is(train, here):
    settings = {"train": {"steps": 8, "ema_decay": 0.5, "micro_batch_size": 1}, "checkpoint.every": 4}
    run = train(*LLAMA, settings, workers=2)
    before = run.files()
    assert_is_step(verify("run@4", here), 5, run)
    assert_is_step(verify("run", here, step=7), 7, run)
    assert_is_step(verify(run.folder, here, step=3), 3, run)
    last = verify(run.returned, here, samples=2)
    assert (last.agrees, last.step, last["samples"], last["batch_size"]) == (True, 9, 2, 4)
    assert verify(run.folder / "model", here, samples=1).step == 9
    assert run.files() == before and list(train.storage.iterdir()) == [run.folder]
    with pytest.raises(InputError, match="last one to verify is 9"):
        verify("run", here, step=10)
    with pytest.raises(InputError, match="does not fit this config"):
        verify("run", here, "model.config.hidden_size=64")
    with pytest.raises(InputError, match="needs two GPUs or NPUs"):
        verify("run", here, against="device")


@pytest.mark.thorough
def test_lora_on_preferences_has_its_base_and_its_reference_values(train, here, tmp_path):
    base = train(*LLAMA, {"train.steps": 1, "data.seq_len": 64}, name="base")
    write_lines(tmp_path / "pairs.jsonl", [text_pair(number) for number in range(12)])
    tuning = {"task": "dpo", "model.lora.rank": 2, "data.train": str(tmp_path / "pairs.jsonl"), "optimizer.lr": 0.01}
    tuning |= {"train": {"init_from": str(base.folder), "steps": 4, "batch_size": 2}, "eval.enabled": False}
    run = train(tuning, {"checkpoint.every": 2})
    assert_is_step(verify(tuning, here), 1, run)
    assert_is_step(verify("run", here, step=4), 4, run)


@pytest.mark.parametrize("arguments", [{"step": 0}, {"samples": 1.5}, {"against": "gpu"}])
def test_a_wrong_argument_is_refused(arguments):
    with pytest.raises(InputError, match=f"{min(arguments)} must be"):
        verify(TOY, **arguments)
