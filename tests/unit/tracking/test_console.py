"""What a job says while it trains, and the score that a tuning run starts from."""

import math

import pytest
import torch

import raynpu
from raynpu.config.schema import ClusterConfig
from raynpu.tracking.console import format_metrics
from tests.support.runs import ENGINES, TOY, largest_difference
from tests.toy import Fault, ToyTask, strike
from tests.unit.driver.test_recovery import faults


class FreezesTheNorm(raynpu.Callback):
    def before_training(self, run):
        run.model.norm.requires_grad_(False)


def test_it_gives_each_steps_own_loss_and_the_parameters_that_train(train, capsys):
    run = train(TOY, {"callbacks": [{"name": "tests.unit.tracking.test_console:FreezesTheNorm"}]})
    said = capsys.readouterr().err
    assert all(f"step {step}/10  loss {loss:.4f}  " in said for step, loss in run.curve().items())
    # The embedding, the hidden layer and the output's bias. The frozen layer has 40, and the norm 14.
    assert f"Training {77 + 42 + 11} of {77 + 42 + 11 + 40 + 14} parameters on 1 x " in said


def test_benchmarks_and_corpora_are_shown_and_classes_are_not():
    metrics = {"train/loss": 1.0, "train/loss/tokens": 1.0, "val/loss": 2.0, "val/iou/loss": 0.5}
    metrics |= {"val/loss/web": 3.0, "val/loss/code": 1.0, "val/quiz/accuracy": 0.25, "val/quiz/questions": 1200}
    assert format_metrics(metrics).splitlines() == [
        "train/loss 1.0000  val/loss 2.0000",
        "val/loss/web 3.0000  val/loss/code 1.0000",
        "val/quiz/accuracy 0.2500  val/quiz/questions 1,200",
    ]


@pytest.fixture(scope="module")
def source(module_train):
    return module_train(TOY, name="source")


@pytest.fixture
def tuning(source):
    """The rate is so high that no later step scores as well as the source."""
    train = {"init_from": str(source.folder), "steps": 4, "ema_decay": 0.5}
    return [TOY, {"train": train, "model.dropout": 0.2, "optimizer.lr": 3, "schedule.warmup_steps": 0, "eval.every": 2}]


def scored_steps(run):
    return [row["step"] for row in run.lines("metrics.jsonl") if "val/loss" in row]


@pytest.mark.parametrize(
    "engine", ["ddp", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("zero2", "zero3", "fsdp"))]
)
def test_a_tuning_run_scores_step_0_which_changes_nothing_and_is_never_the_best(train, source, tuning, engine):
    run = train(*tuning, ENGINES[engine], workers=2)
    scores = run.curve("val/loss")
    assert scores[0] == pytest.approx(source.curve("val/loss")[10], abs=1e-6) and min(scores, key=scores.get) == 0
    assert run.result["best"]["step"] == min((2, 4), key=scores.get)
    unscored = train(*tuning, ENGINES[engine], "eval.enabled=false", name="unscored", workers=2)
    assert run.curve() == unscored.curve() and largest_difference(run.tensors(), unscored.tensors()) == 0
    assert scored_steps(source) == [10] and scored_steps(unscored) == []


def test_step_0_is_scored_once_and_early_stopping_does_not_see_it(train, tuning, tmp_path):
    stopping = {"callbacks": [{"name": "raynpu:EarlyStopping", "arguments": {"patience": 1}}]}
    kill = faults({"kind": "kill", "at": 1, "once": str(tmp_path / "struck")})
    train(*tuning, stopping, kill, "train.steps=3")
    run = train(*tuning, stopping, kill)
    assert len(run.events("failure")) == 1 and scored_steps(run)[:3] == [0, 2, 3] and scored_steps(run).count(0) == 1


class StoppedWhileScoring(ToyTask):
    def evaluate(self, model, batch):
        # The driver tries the task too.
        for fault in self.config.data.faults if torch.distributed.is_initialized() else ():
            strike(Fault(kind="stop", once=fault.once), None)
        return super().evaluate(model, batch)


def test_a_stop_while_step_0_is_scored_loses_nothing(train, tuning, tmp_path):
    task = {"task": "tests.unit.tracking.test_console:StoppedWhileScoring"}
    start = {"train.init_from": str(train(TOY, task, name="source").folder)}
    stop = faults({"kind": "stop", "at": 99, "once": str(tmp_path / "struck")})
    run = train(*tuning, task, start, stop)
    assert len(run.events("restarting")) == 1 and scored_steps(run) == [0, 2, 4]


class ScoresNothingOnceTrained(ToyTask):
    def summarize(self, sums):
        return {"loss": math.nan} if self.passes > 2 else super().summarize(sums)


def test_an_earlier_score_does_not_stand_in_for_one_that_is_no_number(train, capsys):
    run = train(
        TOY, {"task": "tests.unit.tracking.test_console:ScoresNothingOnceTrained", "eval.every": 2, "train.steps": 4}
    )
    assert scored_steps(run) == [2] and "val/loss" not in run.returned.metrics
    assert "step 4: val/loss nan" in capsys.readouterr().err


def test_the_score_of_step_0_is_not_taken_for_the_runs(train, tuning):
    with pytest.raises(raynpu.RunFailed):
        train(*tuning, faults({"kind": "mistake"}))
    assert scored_steps(train.run()) == [0] and "val/loss" not in train.run().result["metrics"]


def test_it_says_that_ray_is_starting_before_the_wait(capsys, monkeypatch):
    from raynpu.launch.ray.connection import connection

    said_by_then = []
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", lambda *_, **__: said_by_then.append(capsys.readouterr().err))
    monkeypatch.setattr("ray.shutdown", lambda: None)
    with connection(ClusterConfig(address="local")):
        assert "Starting Ray on this machine" in said_by_then[0]
