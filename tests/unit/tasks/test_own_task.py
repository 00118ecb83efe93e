"""What a user is told about a task that breaks the contract."""

import sys
import threading

import pytest
import torch

from examples.digits import Digits
from raynpu import InputError, Result, RunFailed, plugins
from raynpu.driver.plan import make_plan
from raynpu.models.segmenter.architectures import logits_of
from raynpu.sources.source import open_task
from raynpu.tasks.lm.task import LanguageModelTask
from tests.support.runs import ENGINES, TINY_LM, TOY, largest_difference


class Subclass(LanguageModelTask):
    pass


@pytest.fixture
def as_in_a_cell(monkeypatch):
    def define(**methods):
        task = type("Mine", (Digits,), {"__module__": "__main__", **methods})
        monkeypatch.setattr(sys.modules["__main__"], "Mine", task, raising=False)
        return {"task": plugins.import_path(task), "train.steps": 5}

    return define


def test_a_class_from_a_cell_reaches_other_processes(train, as_in_a_cell):
    narrow = as_in_a_cell(build_model=lambda self: torch.nn.Linear(64, 10))
    run = train(narrow, ENGINES["zero3"], workers=2)
    assert run.weights().keys() == {"weight", "bias"}
    assert largest_difference(run.curve(), train(narrow, name="one").curve()) < 1e-5


@pytest.mark.parametrize(
    ("methods", "said"),
    [
        ({"build_model": lambda self: None}, "Mine.build_model must return a torch.nn.Module .* returned None"),
        ({"dataset": lambda self, split: iter([])}, "Mine.dataset must return .* a length and an index; .*iterator"),
        ({"dataset": lambda self, split: []}, r'Mine.dataset\("train"\) has no samples'),
        ({"dataset": lambda self: []}, "Mine.dataset raised TypeError"),
        ({"dataset": lambda self, split: [object()]}, "Mine.collate raised TypeError"),
        ({"count_targets": lambda self, batch: 2}, "Mine.count_targets must return a dict .* returned 2"),
        ({"loss": lambda self, model, batch: model(batch[0]).sum()}, r"Mine.loss .* returned a tensor of shape \[\]"),
        ({"loss": lambda self, model, batch: {"digits": model(batch[0])}}, r"'digits': a tensor of shape \[2, 10\]"),
        ({"loss": lambda self, model, batch: {"digits": model(batch[0]).mean()}}, "'digits' is a mean"),
        ({"evaluate": lambda self, model, batch: {"right": 3}}, "Mine.evaluate must return a dict of tensors"),
        ({"best_metric": "f1"}, "Mine.summarize must return .* 'f1'"),
        ({"lock": threading.Lock()}, "cannot be sent to the workers"),
    ],
)
def test_a_broken_method_is_named_before_anything_starts(train, as_in_a_cell, methods, said):
    with pytest.raises(InputError, match=said):
        train(as_in_a_cell(**methods))
    assert not train.storage.exists()


def test_a_class_keeps_its_globals_where_the_rank_is_a_thread_of_its_process(monkeypatch):
    exec("seen = []\nclass Mine:\n    def note(self):\n        seen.append(1)", names := {"__name__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Mine", names["Mine"], raising=False)
    plugins.unpack(plugins.pack(["__main__:Mine"], None))
    names["Mine"]().note()
    assert names["seen"] == [1]


def test_a_built_in_task_can_be_subclassed(train):
    assert make_plan(train.config({"task": f"{__name__}:Subclass"}, TINY_LM)).parameters > 10_000


def test_random_augmentation_is_the_same_on_any_layout_and_after_a_resume(train):
    options = [
        {"task": "tests.support.own:Augmented", "train.batch_size": 12, "schedule.name": "constant"},
        "train.steps=6",
    ]
    one = train(*options, name="one")
    train(*options, "train.steps=2", workers=3)
    run = train(*options, "train.loader_workers=2", "train.micro_batch_size=4", workers=2)
    assert largest_difference(run.curve(), one.curve()) < 1e-6
    assert run.curve("val/loss")[6] == pytest.approx(one.curve("val/loss")[6], abs=1e-6)
    # Each step is a whole epoch, so at a rate of 0 only the augmentation tells two steps apart.
    still = train(*options, "optimizer.lr=0", name="still")
    assert len({round(loss, 5) for loss in still.curve().values()}) == 6


def test_augmentation_and_dropout_do_not_disturb_each_other(train):
    options = [{"task": "tests.support.own:Augmented", "model.dropout": 0.5, "train": {"steps": 30, "batch_size": 64}}]
    assert train(*options).curve() == train(*options, "train.loader_workers=1", name="apart").curve()


def test_a_generator_that_cannot_be_seeded_is_pointed_out(train, caplog):
    make_plan(train.config(TOY, "task=tests.support.own:OwnGenerator"))
    assert "OwnGenerator.dataset gives another sample each time" in caplog.text


@pytest.mark.parametrize("micro_batch", [None, 1])
@pytest.mark.thorough
def test_under_ddp_any_rank_may_skip_a_branch_in_any_step(train, micro_batch):
    options = {
        "task": "tests.support.own:Branching",
        "train": {"steps": 12, "batch_size": 5, "micro_batch_size": micro_batch},
    }
    options |= {"optimizer.lr": 0.05, "schedule.name": "constant"}
    run = train(options, workers=3)
    assert largest_difference(run.weights(), train(options, name="one").weights()) < 1e-5
    for steps in (5, 12):
        resumed = train(options, f"train.steps={steps}", name="resumed", workers=3)
    assert largest_difference(run.weights(), resumed.weights()) == 0


@pytest.mark.parametrize("engine", ["zero1", "zero2", "fsdp"])
def test_under_sharding_ranks_that_take_different_branches_end_the_run(train, engine):
    with pytest.raises(RunFailed, match=r"took different branches .* engine\.name=ddp"):
        train(
            {"task": "tests.support.own:Routing", "train": {"steps": 12, "batch_size": 2}}, ENGINES[engine], workers=2
        )
    assert not train.run().checkpoints() and not train.run().events("restarting")


@pytest.mark.thorough
def test_a_wrapped_segmenter_starts_from_the_stock_ones_export(train):
    options = {"task": "segmentation", "model.encoder": "test_resnet", "data": {"layout": "shapes", "crop_size": 64}}
    options |= {"train": {"steps": 1, "batch_size": 2}, "eval.enabled": False}
    stock = train(options, "run.seed=1", name="stock")
    start = {
        "task": "tests.support.own:WrappedSegmenter",
        "train.init_from": str(stock.folder / "model"),
        "optimizer.lr": 0.0,
    }
    name = "encoder.model.conv1.0.weight"
    assert train(options, start).weights()[f"0.{name}"].equal(stock.weights()[name])
    with pytest.raises(InputError, match="they have no 0"):
        train.evaluate(stock.folder / "model", {"task": start["task"]})


def test_each_loss_term_is_logged_by_name(train):
    options = {"task": "tests.support.own:TwoTerms", "train": {"steps": 3, "batch_size": 5}}
    run = train(options, "train.micro_batch_size=1", workers=3)
    alone = train(options, "task=tests.support.own:Augmented", name="a")
    labels = run.curve("train/loss/labels")
    size = run.curve("train/loss/size")
    assert largest_difference(run.curve(), {step: labels[step] + size[step] for step in (1, 2, 3)}) < 1e-6
    assert labels[1] == pytest.approx(alone.curve()[1], abs=1e-6) and size[1] > 1e-3


@pytest.mark.parametrize("name", ["ChangedSegmenter", "OwnSegmenter"])
@pytest.mark.thorough
def test_a_changed_segmenter_trains_alike_on_any_layout_and_exports(train, name):
    options = {"task": "segmentation", "model.encoder": "test_resnet", "data": {"layout": "shapes", "crop_size": 64}}
    options |= {"train": {"steps": 2, "batch_size": 4}, "eval.max_samples": 2, "optimizer.name": "sgd"}
    task = f"task=tests.support.own:{name}"
    run = train(options, task, workers=2)
    one = train(options, task, name="one")
    assert largest_difference(run.curve(), one.curve()) < 1e-5
    source, opened = open_task(str(run.folder), [task])
    model = opened.model_spec.restore(source.weights(opened))
    images = torch.randn(1, 3, 64, 64)
    graph = torch.export.load(run.folder / "model/model.pt2").module()
    torch.testing.assert_close(graph(images), logits_of(model, images)[0])
    scored = train.evaluate(run.folder / "model", task).metrics["val/loss"]
    assert scored == pytest.approx(run.result["metrics"]["val/loss"], abs=1e-5)


def test_a_result_shows_text_as_text():
    shown = Result({"val/loss": 1.5}, "/runs/<b>", None, sample="<script>")._repr_html_()
    assert "val/loss 1.5000" in shown and "&lt;script&gt;" in shown and "<b>" not in shown
