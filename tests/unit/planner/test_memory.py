"""The settings that trade time for memory, as the model and the plan take them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from raynpu import InputError
from raynpu.api import training_config
from raynpu.config.engine import EngineConfig
from raynpu.driver.plan import make_plan
from raynpu.models.causal_lm.recompute import recompute_share
from tests.support.lm.tiny import tiny_config

SIZES = {"hidden_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 8, "intermediate_size": 4096}
RUN = {"model": {"family": "llama", "config": SIZES}, "data.seq_len": 2048, "cluster": {"device": "npu", "workers": 2}}


def summary_of(*layers):
    return make_plan(training_config([RUN, *layers]), needs_data=False).summary()


@pytest.mark.parametrize(("share", "twice"), [(0.01, [0]), (0.5, [0, 1]), (0.6, [0, 1, 2])])
def test_a_share_of_the_layers_runs_twice_and_the_gradients_stay(share, twice):
    model = AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=4)).train()
    tokens = torch.arange(6)[None]

    def gradients():
        loss = model(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    plain = gradients()
    calls = []
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.register_forward_hook(lambda *_, index=index: calls.append(index))
    recompute_share(model, EngineConfig(activation_checkpointing=share))
    assert all(map(torch.equal, gradients(), plain))
    assert sorted(calls[4:]) == twice


def test_a_share_lies_between_none_and_all():
    values = [training_config([RUN, f"engine.activation_checkpointing={share}"]) for share in (0.0, 1.0)]
    assert [repr(config.engine.activation_checkpointing) for config in values] == ["False", "True"]
    with pytest.raises(InputError, match="activation_checkpointing"):
        training_config([RUN, "engine.activation_checkpointing=1.5"])


def test_the_plan_trades_memory_for_time():
    none, half, whole = (summary_of(f"engine.activation_checkpointing={share}") for share in ("false", 0.5, "true"))
    offloaded = summary_of("engine.offload_activations=true")
    kept = [each["memory_mb"]["activations"] for each in (none, half, whole, offloaded)]
    assert kept[0] > kept[1] > kept[2] and kept[3] < kept[0] / 2
    assert half["seconds_per_step"] == pytest.approx((none["seconds_per_step"] + whole["seconds_per_step"]) / 2)
    assert offloaded["seconds_per_step"] > none["seconds_per_step"]


def test_the_plan_takes_the_size_of_hccls_buffers_from_the_environment(monkeypatch):
    monkeypatch.setenv("HCCL_BUFFSIZE", "64")
    assert summary_of()["memory_mb"]["hccl"] == 128
