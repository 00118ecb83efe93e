"""Tokens that the user has added to a trained model's tokenizer."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import raynpu
from raynpu import InputError
from raynpu.driver.plan import make_plan
from tests.support.lm.chats import write_lines
from tests.support.lm.tiny import save_model, save_tokenizer
from tests.support.runs import ENGINES, largest_difference

TEXT = "Order <tool> paid"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("added")
    for name, rows in (("base", 300), ("padded", 320)):
        save_model(folder / name, "llama", vocab_size=rows)
        tokenizer = save_tokenizer(folder / name)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(folder / "extended")
    write_lines(folder / "text.jsonl", [{"text": TEXT}] * 200)
    return folder


@pytest.fixture(scope="module")
def settings(home):
    return {
        "data": {"train": str(home / "text.jsonl"), "tokenizer": str(home / "extended"), "seq_len": 16},
        "train": {"init_from": str(home / "base"), "steps": 20, "batch_size": 4},
        "optimizer.lr": 0.02,
        "schedule.name": "constant",
    }


def test_the_new_rows_are_the_mean_and_the_others_are_the_sources(train, settings, home):
    spec = make_plan(train.config(settings)).task.model_spec
    weights = spec.pretrained_weights(str(home / "base"))
    for name, stored in AutoModelForCausalLM.from_pretrained(home / "base").state_dict().items():
        assert torch.equal(weights[name][: len(stored)], stored)
        if len(stored) == 300:
            torch.testing.assert_close(weights[name][300:], stored.mean(0).expand(4, -1))
            assert torch.equal(weights.rows(name, range(298, 302)), weights[name][298:302])


def test_lora_trains_the_tables_only_where_tokens_were_added(train, settings, home, caplog):
    def model_of(*layers):
        model = train.config(settings, "model.lora.rank=2", *layers).model
        return model.config["vocab_size"], model.lora.train_modules

    assert model_of() == (304, ["embed_tokens", "lm_head"])
    assert model_of(f"train.init_from={home}/padded") == (320, ["embed_tokens", "lm_head"])
    assert model_of(f"data.tokenizer={home}/base") == (300, [])
    assert model_of("model.lora.train_modules=[norm]") == (304, ["norm"])
    assert "'<tool>' is new to this model" in caplog.text


def test_added_tokens_with_frozen_embeddings_are_refused(train, settings):
    assert train.config(settings, "train.freeze=layers.0").model.config["vocab_size"] == 304
    with pytest.raises(InputError, match=r"'<tool>' is new .* matches model\.embed_tokens"):
        train.config(settings, "train.freeze=embed_tokens")


def test_a_larger_vocabulary_without_added_tokens_is_refused(train, settings, home):
    config = train.config(settings, f"data.tokenizer={home}/base", "model.config.vocab_size=304")
    with pytest.raises(InputError, match="does not fit"):
        make_plan(config).task.model_spec.pretrained_weights(str(home / "base"))


@pytest.mark.thorough
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["full", "lora"])
def test_an_added_token_is_learned_alike_from_a_folder_and_from_a_checkpoint(train, settings, home, lora):
    unchanged = [f"data.tokenizer={home}/base", "optimizer.lr=0", "train.steps=1"]
    parent = train(settings, *unchanged, name="parent")
    direct = train(settings, {"model.lora": lora}, name="direct")
    train(
        settings, {"model.lora": lora}, f"train.init_from={parent.folder}", ENGINES["fsdp"], "train.steps=2", workers=2
    )
    resumed = train("train.steps=20", ENGINES["ddp"])
    assert largest_difference(direct.curve(), resumed.curve()) < 1e-4
    assert AutoModelForCausalLM.from_pretrained(resumed.folder / "model").lm_head.out_features == 304
    assert raynpu.generate(resumed.folder, "Order ", "cluster.device=cpu", temperature=0) == TEXT
