"""What a user is told about a task that breaks the contract."""

import sys
import threading

import pytest
import torch

from examples.digits import Digits
from raynpu import InputError, Result, plugins
from raynpu.driver.plan import make_plan
from raynpu.tasks.lm.task import LanguageModelTask
from tests.runs import ENGINES, TINY_LM, largest_difference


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


def test_a_built_in_task_can_be_subclassed(train):
    assert make_plan(train.config({"task": f"{__name__}:Subclass"}, TINY_LM)).parameters > 10_000


def test_a_result_shows_text_as_text():
    shown = Result({"val/loss": 1.5}, "/runs/<b>", None, sample="<script>")._repr_html_()
    assert "val/loss 1.5000" in shown and "&lt;script&gt;" in shown and "<b>" not in shown
