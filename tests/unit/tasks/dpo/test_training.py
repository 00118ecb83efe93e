"""Runs of `task: dpo`: on any layout, across a resume, and as a SOURCE."""

import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import raynpu
from raynpu import InputError
from raynpu.commands.export import export
from raynpu.driver.plan import make_plan
from raynpu.kernels import chunked_loss
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.fused.loss_head import LossHead
from raynpu.tasks import create_task
from raynpu.tasks.lm.generation import _load_pyfunc
from tests.support.lm.chats import write_lines
from tests.support.lm.pairs import BY_SGD, save_source, write_pairs
from tests.support.runs import ENGINES, largest_difference

# 14 pairs, so the third step crosses into the second epoch.
SHAPE = {"train": {"steps": 4, "batch_size": 5}, "optimizer.lr": 0.02, "checkpoint.at": [2]}
LORA = {"model.lora": {"train_modules": ["norm"]}}


@pytest.fixture(scope="module")
def desk(tmp_path_factory, module_train):
    folder = tmp_path_factory.mktemp("dpo")
    data = {"train": write_pairs(folder / "train.jsonl", range(14)), "val": write_pairs(folder / "val.jsonl", range(3))}
    source = save_source(folder / "source")
    layers = [BY_SGD, SHAPE, {"data": data, "train.init_from": source}]
    others = {"data.val": write_pairs(folder / "others.jsonl", [2, 1, 0])}
    return SimpleNamespace(data=data, source=source, layers=layers, others=others, run=module_train(*layers))


def assert_same(run, expected, tolerance=1e-5):
    for metric in ("train/loss", "train/rewards/margins", "val/loss"):
        assert run.curve(metric)[4] == pytest.approx(expected.curve(metric)[4], abs=tolerance, rel=0)
    assert largest_difference(run.weights(), expected.weights()) <= tolerance


def test_it_starts_at_the_reference_and_learns_the_preference(desk):
    run = desk.run
    assert run.curve()[1] == pytest.approx(math.log(2)) == run.curve("val/loss")[0]
    assert run.curve("train/rewards/chosen")[1] == run.curve("train/rewards/rejected")[1] == 0
    assert run.curve()[4] == run.curve("train/loss/pairs")[4] < 0.6
    assert (run.result["metrics"]["val/rewards/accuracies"], run.result["metrics"]["val/pairs"]) == (1, 3)


def test_a_longer_resume_is_bitwise_equal_although_the_source_is_gone(desk, train, tmp_path):
    source = shutil.copytree(desk.source, tmp_path / "source")
    train(*desk.layers, {"train": {"init_from": str(source), "steps": 1}, "checkpoint.at": []})
    shutil.rmtree(source)
    assert_same(train("train.steps=4"), desk.run, tolerance=0)


@pytest.mark.thorough
def test_without_the_references_weights_only_unscored_pairs_are_refused(desk, train, tmp_path):
    source = shutil.copytree(desk.source, tmp_path / "source")
    run = train(*desk.layers, {"train": {"init_from": str(source), "steps": 3}})
    shutil.rmtree(source)
    shutil.rmtree(run.folder / "reference/base")
    assert_same(train("train.steps=4"), desk.run, tolerance=0)
    for table in run.folder.glob("reference/*.safetensors"):
        table.write_bytes(table.read_bytes()[:-20] + b"\1" * 4 + table.read_bytes()[-16:])
    with pytest.raises(InputError, match=r"not been scored by the reference.*train\.reference"):
        train("train.steps=5")
    with pytest.raises(InputError, match="other weights than the run's reference"):
        train("train.steps=5", f"train.reference={desk.run.folder}")
    assert train("train.steps=5", f"train.reference={desk.source}").curve()[5] < 0.6
    with pytest.raises(InputError, match="keeps its reference model"):
        train("train.steps=6", "train.reference=null")


@pytest.mark.thorough
@pytest.mark.parametrize("lora", [{}, LORA], ids=["full", "lora"])
def test_a_run_that_changes_its_engine_at_every_step_has_the_same_numbers(desk, train, lora):
    # The second and third steps meet new pairs, so those engines run the reference too.
    engines = ("zero2", "fsdp", "zero3", "zero1") if lora else ("zero1", "zero3", "fsdp", "zero2")
    for steps, engine in enumerate(engines, 1):
        layout = ENGINES[engine] | {"train": {"steps": steps, "micro_batch_size": 1 + steps % 2}, "checkpoint.at": []}
        run = train(*desk.layers, lora, layout, workers=2)
    assert_same(run, train(*desk.layers, lora, name="plain") if lora else desk.run)


@pytest.mark.thorough
@pytest.mark.parametrize("axis", ["tensor_parallel", "context_parallel"])
def test_ranks_that_share_a_pair_give_the_same_numbers(desk, train, axis):
    engine = {"name": "fsdp", axis: 2, "activation_checkpointing": True}
    assert_same(train(*desk.layers, {"engine": engine}, workers=2), desk.run)


@pytest.mark.thorough
def test_emulated_npus_give_the_same_numbers(desk, on_npus):
    assert_same(on_npus(*desk.layers, "engine.precision=fp32"), desk.run, tolerance=1e-4)


def test_a_pipeline_and_a_start_from_nothing_are_refused(desk, train):
    with pytest.raises(InputError, match=r"engine\.pipeline_parallel=2 .*task=dpo"):
        train(*desk.layers, "engine.name=fsdp", "engine.pipeline_parallel=2", workers=2)
    with pytest.raises(InputError, match=r"Name that as train\.init_from"):
        train(BY_SGD, {"data": desk.data | {"tokenizer": desk.source}})


def test_the_defaults_are_one_epoch_at_a_low_rate_and_a_sample_costs_two_rows(desk, train):
    given = {"train.init_from": desk.source, "data": desk.data}
    full, adapted = (make_plan(train.config("task=dpo", given, lora)) for lora in ({}, LORA))
    assert (full.config.optimizer.lr, adapted.config.optimizer.lr) == (1e-6, 1e-5)
    assert full.steps * full.config.train.batch_size == 14
    assert full.summary()["tokens"] == 14 * 2 * full.config.data.seq_len


@pytest.mark.parametrize(
    ("family", "noise"),
    [("falcon", {"hidden_dropout": 0.5}), ("phimoe", {"router_jitter_noise": 0.5, "input_jitter_noise": 0.5})],
)
def test_the_model_trains_as_the_reference_computes(desk, train, tmp_path, family, noise):
    source = save_source(tmp_path / family, family, **noise)
    spec = create_task(train.config("task=dpo", {"train.init_from": source, "data": desk.data})).model_spec
    model = AutoModelForCausalLM.from_pretrained(source)
    tokens = torch.arange(32)[None]
    expected = model(tokens).logits
    spec.set_training_mode(model)
    assert model.training and model(tokens).logits.equal(expected)


def test_the_export_is_a_plain_chat_model(desk, tmp_path):
    export(str(desk.run.folder), str(tmp_path / "model"), [], None)
    assert (
        load_file(tmp_path / "model/model.safetensors").keys() == load_file(f"{desk.source}/model.safetensors").keys()
    )
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert largest_difference(loaded.state_dict(), desk.run.weights()) == 0
    answer = raynpu.generate(str(desk.run.folder), "Order 1?", max_tokens=64)
    assert _load_pyfunc(str(desk.run.folder / "model")).predict(["Order 1?"]) == [answer]


@pytest.mark.thorough
def test_evaluation_on_other_pairs_finds_the_reference(desk, train, tmp_path):
    expected = desk.run.curve("val/rewards/margins")[4]
    export(str(desk.run.folder), exported := str(tmp_path / "model"), [], None)
    for source in (desk.run.folder, exported):
        assert train.evaluate(source, desk.others).metrics["val/rewards/margins"] == pytest.approx(expected, abs=1e-5)
    swapped = {"task": "dpo", "train.reference": exported, "data": desk.data}
    assert train.evaluate(desk.source, swapped).metrics["val/rewards/margins"] == pytest.approx(-expected, abs=1e-5)
    with pytest.raises(InputError, match=r"names none\. Set train\.reference"):
        train.evaluate(desk.source, {"task": "dpo", "data": desk.data})


@pytest.mark.thorough
def test_a_branch_keeps_the_reference_and_a_new_run_takes_its_own_start(desk, train, tmp_path):
    assert_same(train(f"train.branch_from={desk.run.folder}@2", "checkpoint.at=[]", name="branch"), desk.run, 0)
    (text := tmp_path / "text.txt").write_text("Order 7 is paid. " * 40)
    plain = train({"train": {"init_from": str(desk.run.folder), "steps": 1}, "data.train": str(text)}, name="plain")
    assert "val/perplexity" in plain.result["metrics"] and not (plain.folder / "reference").exists()
    again = train(*desk.layers, {"train": {"init_from": str(plain.folder), "steps": 2}}, name="again")
    assert again.curve()[1] == pytest.approx(math.log(2))
    shutil.rmtree(plain.folder)
    assert train("train.steps=3", name="again").curve()[3] < 0.6


class StaysNear(raynpu.LanguageModelTask):
    """Keeps each row's log-probability near that of the model which the run starts from."""

    def reference_values(self, model, batch):
        return self.log_probabilities(model, batch).sum(1)

    def count_targets(self, batch):
        return super().count_targets(batch) | {"metrics/drift": len(batch["inputs"])}

    def loss(self, model, batch):
        rows = self.log_probabilities(model, batch).sum(1)
        return {"tokens": -rows.sum(), "metrics/drift": (rows - batch["reference"]).abs().sum()}


@pytest.mark.thorough
def test_any_subclass_gets_reference_values_and_metrics(desk, train, tmp_path):
    texts = write_lines(tmp_path / "texts.jsonl", [{"text": f"Order {number} is paid."} for number in range(40)])
    layers = [BY_SGD, {"task": "lm", "train.init_from": desk.source, "data": {"train": texts, "seq_len": 8}}]
    own = train(*layers, {"task": f"{__name__}:StaysNear"})
    stock = train(*layers, name="stock")
    assert own.curve() == pytest.approx(stock.curve(), abs=1e-5)
    assert own.curve("train/drift")[1] == 0 < own.curve("train/drift")[2]


def test_each_tokens_gradient_needs_one_chunk_of_logits(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_CPU_LOGITS", 1)
    torch.manual_seed(0)
    head = torch.nn.Linear(4, 500)
    hidden = torch.randn(300, 4, requires_grad=True)
    targets = torch.randint(500, (300,)).masked_fill(torch.rand(300) < 0.3, -100)
    upstream = torch.randn(300) * 1e5
    inputs = [hidden, head.weight, head.bias]
    plain = torch.nn.functional.cross_entropy(head(hidden), targets, reduction="none")
    expected = torch.autograd.grad(plain, inputs, upstream)
    LossHead.convert(head, None, Kernels())
    with torch.profiler.profile(record_shapes=True) as profile:
        found = torch.autograd.grad(head(hidden, targets, per_token=True)[0], inputs, upstream)
    assert max(math.prod(shape) for event in profile.events() for shape in event.input_shapes) == 128 * 500
    for own, other in zip(found, expected, strict=True):
        assert (own - other).abs().max() < 1e-5 * other.abs().max()
