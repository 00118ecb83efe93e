"""The examples of docs/extending.md, each run as a notebook's cell."""

import ast
import sys

import pytest

import raynpu
from tests.integration.test_manual import blocks_of
from tests.support.runs import ROOT, TINY_LM, largest_difference

NAMES = ["attention", "loss", "reference", "callback", "optimizer"]
EXAMPLES = dict(zip(NAMES, blocks_of(ROOT / "docs/extending.md", "python"), strict=True))
RECIPE = {
    "task": "lm",
    **TINY_LM,
    "train": {"steps": 8, "batch_size": 5},
    "schedule.decay_steps": 8,
    "optimizer.lr": 0.01,
}


def run_cell(code, monkeypatch):
    """Returns the layers that the cell gives to `raynpu.train`, after its recipe."""
    given = []
    names = {"__name__": "__main__"}
    monkeypatch.setattr(raynpu, "train", lambda recipe, *layers: given.extend(layers), raising=False)
    exec(code, names)
    for name, value in names.items():
        if isinstance(value, type):
            monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    return given


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_short_and_uses_public_names_only(name):
    nodes = list(ast.walk(ast.parse(EXAMPLES[name])))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names}
    used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", None) == "raynpu"}
    assert len(EXAMPLES[name].splitlines()) < 30 and imported <= {"raynpu", "torch"} and used <= set(raynpu.__all__)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.thorough
def test_an_example_gives_the_same_losses_on_one_and_three_workers_and_after_a_resume(train, monkeypatch, name):
    start = {"train.init_from": str(train(RECIPE, name="start").folder)} if name == "reference" else {}
    layers = [RECIPE, *run_cell(EXAMPLES[name], monkeypatch), start]
    one = train(*layers, name="one")
    # The callback unfreezes after step 4, so one resume is before that and one after.
    for steps in (2, 6, 8):
        three = train(*layers, f"train.steps={steps}", name="three", workers=3)
    assert [event["step"] for event in three.events("resumed")] == [2, 6]
    assert largest_difference(one.curve(), three.curve()) < 1e-5
    stock = train(RECIPE, {"model.family": "llama" if name == "attention" else "gpt_neox"}, start, name="stock")
    assert largest_difference(one.curve(), stock.curve()) > 1e-3
