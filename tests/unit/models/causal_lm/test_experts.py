"""Mixtures of experts: their load balancing, its metrics, and their cost."""

import json
import logging

import pytest
import torch

from raynpu import InputError
from raynpu.api import training_config
from raynpu.driver.plan import make_plan
from raynpu.tasks import create_task
from tests.support.lm.layouts import assert_follows, model, reference_of
from tests.support.lm.reference_loop import BIAS
from tests.support.runs import ENGINES, largest_difference


@pytest.mark.parametrize(
    ("family", "engine", "workers"),
    [
        ("mixtral", "ddp", 1),
        ("deepseek_v3", "ddp", 2),
        pytest.param("qwen3_moe", "zero2", 2, marks=pytest.mark.thorough),
    ],
)
def test_balancing_is_that_of_one_plain_process_and_each_layers_load_is_logged(train, family, engine, workers):
    reference = reference_of(*model(family))
    run = train(*model(family), ENGINES[engine], workers=workers)
    assert_follows(run, reference)
    for name, expected in [("load", lambda n: n.max() / n.float().mean()), ("idle", lambda n: (n == 0).sum())]:
        last_layer = {step: float(expected(loads[-1])) for step, loads in reference.loads.items()}
        assert run.curve(f"train/experts/{name}/3") == pytest.approx(last_layer)
    # With even shares, the loss is the choices of a token times the coefficient.
    assert run.curve("train/loss/balancing")[1] == pytest.approx(2 * 0.5)


def test_the_padding_of_a_chat_is_not_counted(train, tmp_path):
    turns = [[{"role": "user", "content": "a" * n}, {"role": "assistant", "content": "b" * n}] for n in range(1, 9)]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    (tmp_path / "template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    )
    data = {"format": "chat", "train": str(tmp_path / "chat.jsonl"), "chat_template": str(tmp_path / "template.jinja")}
    layers = [*model("qwen3_moe"), {"data": data | {"seq_len": 30}, "train.steps": 3, "eval.enabled": False}]
    assert_follows(train(*layers), reference_of(*layers))


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["zero2", "fsdp"])
def test_the_selection_bias_stays_in_fp32(train, engine):
    # In bf16, the third of these steps would be rounded.
    options = [{"model.router_bias_rate": 0.1001, "train.steps": 3, "engine.precision": "bf16"}, ENGINES[engine]]
    steps = train(*model("deepseek_v3"), *options, workers=2).weights()[f"model.layers.1.mlp.gate.{BIAS}"] / 0.1001
    assert steps.abs().max() > 0 and torch.allclose(steps, steps.round(), atol=1e-5)


@pytest.mark.thorough
def test_experts_that_are_not_balanced_train_as_with_no_loss_and_no_bias(train):
    zeros = {"model.router_bias_rate": 0, "model.config.router_aux_loss_coef": 0}
    unbalanced = train(*model("deepseek_v3"), zeros, name="zeros")
    run = train(*model("deepseek_v3"), "model.balance_experts=false")
    assert largest_difference(run.tensors(), unbalanced.tensors()) == 0


def test_only_the_chosen_experts_count_as_work():
    def flops(**fields):
        return make_plan(training_config([*model("mixtral"), {"model.config": fields}])).cost.flops

    one_expert = 3 * 32 * 12
    router_row = 32
    assert flops(num_experts_per_tok=3) - flops() == 6 * 15 * 4 * one_expert
    assert flops(num_local_experts=5) - flops() == 6 * 15 * 4 * router_row


def test_a_mixture_that_cannot_be_balanced_says_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("raynpu"), "propagate", True)
    llama4 = ["model.family=llama4_text", "model.config.intermediate_size_mlp=32", "data.train=builtin://python-docs"]
    make_plan(training_config(llama4))
    assert "llama4_text model trains without a balancing loss" in caplog.text
    with pytest.raises(InputError, match="asks for a balancing loss"):
        make_plan(training_config([*llama4, "model.config.output_router_logits=true"]))


def test_a_family_without_a_weight_for_the_balancing_loss_asks_for_one(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("raynpu"), "propagate", True)
    cohere = ["model.family=cohere2_moe", "data.train=builtin://python-docs"]
    make_plan(training_config([*cohere, "model.config.router_aux_loss_coef=0.01"]))
    assert "balancing loss" not in caplog.text
    make_plan(training_config(cohere))
    assert "Set model.config.router_aux_loss_coef" in caplog.text


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("model.router_bias_rate=0.01", "which mixtral lacks"),
        ("model.config.router_aux_loss_coef=-1.0", "must be 0 or more"),
        ("model.config.num_experts_per_tok=5", "must be from 1 to 4"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(setting, said):
    with pytest.raises(InputError, match=said):
        make_plan(training_config([*model("mixtral"), setting]))


def test_a_scheme_for_first_weights_reaches_the_experts():
    config = training_config([*model("mixtral"), {"model": {"init": "orthogonal", "output_init": "scaled_normal"}}])
    experts = create_task(config).build_model().model.layers[0].mlp.experts
    assert torch.allclose(experts.gate_up_proj[3] @ experts.gate_up_proj[3].T, 2 * torch.eye(24), atol=1e-5)
    assert experts.down_proj.std().item() == pytest.approx(0.1 / 8**0.5, rel=0.1)
