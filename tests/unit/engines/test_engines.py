"""A run's numbers do not depend on the workers, the micro-batch or the engine."""

import math

import pytest
import torch
from torch.utils.data import default_collate

from raynpu.data.order import derive_seed, sample_at
from tests import toy
from tests.support.runs import ENGINES, TINY_LM, TOY, largest_difference

SGD = {"optimizer": {"name": "sgd", "lr": 0.5}, "schedule.name": "constant", "train.grad_clip": None}


def plain_loop(make_optimizer, clip=None, steps=10, batch_size=7):
    """One process, one whole batch a step, and torch alone."""
    torch.manual_seed(derive_seed("weights", 0))
    model = toy.ToyModel(7, 0.0)
    samples = toy.make_samples(50, len("train"))
    losses = {}
    optimizer = make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    for step in range(steps):
        batch = default_collate([samples[sample_at(step * batch_size + i, 50, 0)] for i in range(batch_size)])
        loss = torch.nn.functional.cross_entropy(model(batch["symbols"]).flatten(0, 1), batch["targets"].flatten())
        optimizer.zero_grad()
        loss.backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
        losses[step + 1] = loss.item()
    return {name: value.detach() for name, value in [*model.named_parameters(), *model.named_buffers()]}, losses


@pytest.mark.parametrize(("workers", "micro_batch"), [(1, None), (1, 2), (2, 3), (3, None), (3, 1)])
@pytest.mark.parametrize("engine", ENGINES)
def test_sgd_gives_the_weights_of_a_plain_loop(train, engine, workers, micro_batch):
    weights, losses = plain_loop(lambda parameters: torch.optim.SGD(parameters, lr=0.5))
    run = train(TOY, SGD, ENGINES[engine], {"train.micro_batch_size": micro_batch}, workers=workers)
    assert largest_difference(run.weights(), weights) < 1e-5
    assert largest_difference(run.curve(), losses) < 1e-5


@pytest.mark.parametrize("engine", ENGINES)
def test_adamw_with_clipping_spares_norms_and_biases(train, engine):
    def adamw(parameters):
        decayed = {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.3}
        spared = {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0}
        return torch.optim.AdamW([decayed, spared], lr=0.01, betas=(0.9, 0.95))

    weights, _ = plain_loop(adamw, clip=0.05)
    options = {"optimizer.weight_decay": 0.3, "train.grad_clip": 0.05, "schedule.name": "constant"}
    assert largest_difference(train(TOY, ENGINES[engine], options, workers=2).weights(), weights) < 1e-5


def test_adam_without_bias_correction(train):
    class Uncorrected(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                first, second = self.state[parameter].get("moments", (0, 0))
                first = 0.9 * first + 0.1 * parameter.grad
                second = 0.95 * second + 0.05 * parameter.grad**2
                self.state[parameter]["moments"] = first, second
                parameter -= 0.01 * first / (second.sqrt() + 1e-8)

    weights, _ = plain_loop(lambda parameters: Uncorrected(parameters, {}))
    options = {"optimizer": {"bias_correction": False, "weight_decay": 0}, "schedule.name": "constant"}
    assert largest_difference(train(TOY, options, "train.grad_clip=null").weights(), weights) < 1e-5


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_more_workers_than_samples(train, engine):
    weights, _ = plain_loop(lambda parameters: torch.optim.SGD(parameters, lr=0.5), batch_size=2)
    run = train(TOY, SGD, ENGINES[engine], "train.batch_size=2", "data.val_samples=1", workers=3)
    assert largest_difference(run.weights(), weights) < 1e-5
    model = toy.ToyModel(7, 0.0)
    batch = default_collate(toy.make_samples(1, len("val")))
    model.load_state_dict(weights, strict=False)
    expected = toy.summed_loss(model, batch).item() / (batch["targets"] >= 0).sum().item()
    assert run.result["metrics"]["val/loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("engine", "workers", "micro_batch"), [("ddp", 1, None), ("ddp", 3, 1), *((e, 2, 2) for e in ENGINES)]
)
def test_a_language_model_follows_transformers_own_loss(train, engine, workers, micro_batch):
    from transformers import AutoModelForCausalLM

    from raynpu.tasks.lm.task import LanguageModelTask

    options = [
        TINY_LM,
        SGD,
        ENGINES[engine],
        {"train": {"steps": 10, "batch_size": 5, "micro_batch_size": micro_batch}},
    ]
    task = LanguageModelTask(train.config(*options))
    samples = task.dataset("train")
    model = AutoModelForCausalLM.from_config(task.model_config)
    model.load_state_dict(task.build_model().state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(10):
        windows = default_collate([samples[sample_at(step * 5 + i, len(samples), 0)] for i in range(5)])
        optimizer.zero_grad()
        model(windows, labels=windows).loss.backward()
        optimizer.step()
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    assert largest_difference(train(*options, workers=workers).weights(), weights) < 1e-5


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_activation_checkpointing_changes_no_result(train, engine):
    options = [TINY_LM, ENGINES[engine], "model.config.hidden_dropout=0.2"]
    plain = train(*options, name="plain", workers=2)
    recomputed = train(*options, "engine.activation_checkpointing=true", workers=2)
    assert largest_difference(plain.tensors(), recomputed.tensors()) == 0


@pytest.mark.parametrize("engine", ENGINES)
def test_bf16_stays_near_fp32_and_keeps_fp32_masters(train, engine):
    _, losses = plain_loop(lambda parameters: torch.optim.SGD(parameters, lr=0.5))
    run = train(TOY, SGD, ENGINES[engine], "engine.precision=bf16", workers=2)
    assert 0 < largest_difference(run.curve(), losses) < 0.03
    master = run.weights()["hidden.weight"]
    assert master.dtype == torch.float32 and not torch.equal(master, master.bfloat16().float())


def test_a_dynamic_loss_scale_falls_on_overflow_and_then_grows(train):
    scale = {"precision": "fp16", "initial_loss_scale": 2.0**24, "loss_scale_window": 4}
    run = train(TOY, {"engine": scale, "train.steps": 20, "recovery.max_nonfinite_steps": 2}, workers=2)
    scales = run.curve("train/loss_scale")
    skipped = run.curve("train/skipped")
    assert scales[1] == 2.0**24 and {1, 2, 3} <= skipped.keys()
    assert all(scales[step + 1] == scales[step] / 2 for step in skipped if step < 20)
    doubled = [step for step in range(5, 21) if scales[step] == 2 * scales[step - 1]]
    assert doubled and all(not skipped.keys() & range(step - 4, step) for step in doubled)


def test_a_static_loss_scale_leaves_the_gradient_as_it_is(train):
    exact = train(TOY, name="fp32").curve("train/grad_norm")
    run = train(TOY, "engine.precision=fp16", "engine.loss_scale=128")
    assert set(run.curve("train/loss_scale").values()) == {128}
    assert all(math.isclose(norm, exact[step], rel_tol=0.01) for step, norm in run.curve("train/grad_norm").items())


def test_loading_processes_change_no_result(train):
    threaded = train(TOY, name="thread", workers=2)
    assert largest_difference(train(TOY, "train.loader_workers=2", workers=2).tensors(), threaded.tensors()) == 0


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"name": "sgd", "momentum": 0.9, "nesterov": True}, lambda p: torch.optim.SGD(p, 0.01, 0.9, nesterov=True)),
        ({"name": "adam"}, lambda p: torch.optim.Adam(p, 0.01)),
        ({"name": "rmsprop", "momentum": 0.5}, lambda p: torch.optim.RMSprop(p, 0.01, momentum=0.5)),
        ({"name": "adadelta", "lr": 1}, torch.optim.Adadelta),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else "",
)
def test_each_optimizer_keeps_its_state_across_engines(train, ours, theirs):
    options = [TOY, {"optimizer": ours, "schedule.name": "constant", "train.grad_clip": None}]
    train(*options, ENGINES["zero2"], "train.steps=4", workers=2)
    assert largest_difference(train(*options).weights(), plain_loop(theirs)[0]) < 1e-5


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.thorough
def test_a_model_with_unused_parameters_trains(train, engine):
    options = [TOY, "model.unused=true", "train.micro_batch_size=2"]
    assert (
        largest_difference(train(*options, ENGINES[engine], workers=2).tensors(), train(*options, name="one").tensors())
        < 1e-5
    )


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3", "fsdp"])
@pytest.mark.thorough
def test_the_moving_average_is_checkpointed_and_is_what_gets_evaluated(train, engine):
    options = [TOY, SGD, {"train.ema_decay": 0.3, "checkpoint": {"every": 1, "keep": None}, "eval.every": 2}]
    train(*options, ENGINES[engine], "train.steps=5", workers=2)
    run = train(*options, workers=3)
    weights, _ = plain_loop(lambda parameters: torch.optim.SGD(parameters, lr=0.5))
    average, _ = plain_loop(lambda parameters: torch.optim.SGD(parameters, lr=0.5), steps=0)
    for step in range(1, 11):
        decay = min(0.3, (1 + step) / (10 + step))
        average = {name: decay * average[name] + (1 - decay) * value for name, value in run.weights(step).items()}
    assert largest_difference(run.weights(), weights) < 1e-5 > largest_difference(run.tensors(prefix="ema/"), average)
    model = toy.ToyModel(7, 0.0)
    batch = default_collate(toy.make_samples(21, len("val")))
    model.load_state_dict(average, strict=False)
    expected = toy.summed_loss(model, batch).item() / (batch["targets"] >= 0).sum().item()
    scored = train.evaluate(run.folder, f"task={TOY['task']}", workers=2).metrics["val/loss"]
    assert [run.curve("val/loss")[10], scored] == pytest.approx([expected] * 2, abs=1e-5)


def test_a_zero_3_model_with_a_scalar_parameter_is_evaluated_on_several_workers(train):
    run = train(TOY, ENGINES["zero3"], "model.scalar=true", workers=2)
    scored = train.evaluate(run.folder, f"task={TOY['task']}", workers=2).metrics["val/loss"]
    assert scored == pytest.approx(run.result["metrics"]["val/loss"], abs=1e-5)


def test_forked_ranks_do_not_share_numpys_random_stream(train, tmp_path):
    train(TOY, f"data.draw_to={tmp_path}/draw", "eval.enabled=false", workers=2)
    assert (tmp_path / "draw0").read_text() != (tmp_path / "draw1").read_text()
