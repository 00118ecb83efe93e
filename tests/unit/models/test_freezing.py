"""`train.freeze`."""

import pytest
import torch
from safetensors.torch import load_file

from raynpu import InputError
from raynpu.driver.plan import make_plan
from raynpu.models.freezing import matches
from tests.support.lm.tiny import save_model
from tests.support.runs import ENGINES, TINY_LM, largest_difference


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *((each, True) for each in ("layers.12", "layers.3-12", "mlp", "layers.*.mlp", "*_proj.weight", "model")),
        *((each, False) for each in ("layers.1", "layers.0-11", "proj", "layers.mlp", "weight.model", "")),
    ],
)
def test_a_pattern_matches_whole_parts_of_a_name(pattern, expected):
    assert matches("model.layers.12.mlp.up_proj.weight", pattern) == expected


@pytest.fixture(scope="module")
def tuning(tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    save_model(base, "llama", tie_word_embeddings=True)
    return TINY_LM | {"model.config": {}, "train.init_from": str(base), "optimizer.lr": 0.01}


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["train.freeze=embeddings"], r"matches no parameter. They are: model.embed_tokens, model.layers.\*.self_attn"),
        (["train.freeze=*"], "nothing left to train"),
        (["train.freeze=norm", "model.lora.train_modules=[norm]"], "which model.lora.train_modules trains"),
    ],
)
def test_a_pattern_that_cannot_be_honoured_is_refused(train, tuning, settings, said):
    with pytest.raises(InputError, match=said):
        make_plan(train.config(tuning, *settings))


def test_a_frozen_layer_gets_no_adapter(train, tuning):
    trainable = make_plan(train.config(tuning, "train.freeze=layers.0", "model.lora.rank=2")).trainable
    assert trainable and all(".layers.1." in name for name in trainable)


@pytest.mark.thorough
def test_only_what_is_not_frozen_changes_on_any_layout_and_after_a_resume(train, tuning):
    # The head is tied to the embeddings.
    frozen = ["train.freeze=[lm_head, layers.0-0]", "schedule.name=constant"]
    whole = train(tuning, *frozen, name="whole")
    train(tuning, *frozen, ENGINES["fsdp"], "train.steps=2", workers=2)
    with pytest.raises(InputError, match=r"train\.freeze was"):
        train("train.steps=4", "train.freeze=[]")
    resumed = train("train.steps=4", ENGINES["ddp"])
    before = load_file(f"{tuning['train.init_from']}/model.safetensors")
    kept = {name for name, weight in resumed.weights().items() if torch.equal(weight, before[name])}
    assert kept == {name for name in before if ".layers.0." in name or "embed_tokens" in name}
    assert largest_difference(whole.curve(), resumed.curve()) < 1e-5
