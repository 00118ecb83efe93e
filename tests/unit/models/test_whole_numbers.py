"""A whole number stands for a float, wherever transformers declares one."""

import dataclasses
import math

import pytest
import torch
import transformers

from raynpu import InputError
from raynpu.models.causal_lm import families
from raynpu.models.causal_lm.schema import ModelConfig
from raynpu.sources.source import open_task
from tests.support.lm.tiny import edit_json, save_model, save_tokenizer


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "qwen3_moe", "gemma3_text", "deepseek_v3", "granite"])
def test_every_float_of_a_family_may_be_a_whole_number(family):
    config_class = transformers.CONFIG_MAPPING[family]
    floats = {f.name: f.default for f in dataclasses.fields(config_class) if isinstance(f.default, float)}
    whole = {name: math.ceil(value) for name, value in floats.items()}
    expected = config_class(**{name: float(value) for name, value in whole.items()})
    assert whole and families.build_config(config_class, whole) == expected


def test_a_truth_value_is_no_number():
    with pytest.raises(InputError, match="rms_norm_eps"):
        families.build_config(transformers.LlamaConfig, {"rms_norm_eps": True})


def test_a_source_may_state_a_whole_number(tmp_path):
    save_model(tmp_path, "qwen3_moe", vocab_size=300)
    save_tokenizer(tmp_path)
    edit_json(tmp_path / "config.json", router_aux_loss_coef=0, rms_norm_eps=1)
    assert open_task(str(tmp_path), ["data.seq_len=8"])[1].model_config.rms_norm_eps == 1


def test_generation_settings_may_be_whole_numbers(tmp_path):
    stated = {"do_sample": True, "temperature": 2, "repetition_penalty": 2, "top_k": 3, "max_new_tokens": 2}
    settings = families.generation_config(ModelConfig(generation=stated))
    assert save_model(tmp_path, "llama").generate(torch.tensor([[5]]), generation_config=settings).shape == (1, 3)
