"""GPT-NeoX's configs and initialisation schemes, and the recipes."""

import json
import math

import pytest
import torch
import transformers

from raynpu import InputError
from raynpu.config.layers import flatten
from raynpu.config.loading import load_config
from raynpu.driver.plan import make_plan, shapes_of
from raynpu.importers.neox import convert
from raynpu.tasks import section_types
from tests.support.runs import ROOT
from tests.unit.models.causal_lm.test_model import make_task

SMALL = {"num-layers": 2, "hidden-size": 32, "num-attention-heads": 2, "seq-length": 16, "train-iters": 200}


def plan_of(layer):
    data = {"data": {"train": "builtin://python-docs", "tokenizer": "bytes"}}
    return make_plan(load_config([layer, data], section_types))


@pytest.fixture
def converted(tmp_path):
    def run(keys, devices=4, overrides=None):
        (tmp_path / "neox.yml").write_text(json.dumps(SMALL | keys))
        return dict(flatten(convert([str(tmp_path / "neox.yml")], devices, overrides or {}).config))

    return run


def test_pythia_70m_is_the_published_model(shared_data, pythia_70m):
    conversion = convert([str(shared_data / "configs/neox/pythia/70M.yml")], 32, {})
    plan = plan_of(conversion.config)
    published = transformers.AutoConfig.from_pretrained(pythia_70m)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(published)
    assert plan.shapes == shapes_of(reference) and plan.parameters == reference.num_parameters() == 70_426_624
    for name in ("num_attention_heads", "rope_parameters", "use_parallel_residual", "layer_norm_eps"):
        assert getattr(plan.task.model_config, name) == getattr(published, name)
    config = plan.config
    assert (config.train.batch_size, config.schedule.warmup_steps, config.schedule.min_lr_ratio) == (1024, 1430, 0.1)
    assert (config.engine.label, config.engine.precision, config.engine.initial_loss_scale) == ("ZeRO-1", "fp16", 4096)
    assert (config.optimizer.name, config.checkpoint.keep, config.checkpoint.at[0]) == ("adamw", None, 1)
    assert all(word in " ".join(conversion.notes) for word in ("tanh", "overlap_comm", "order of samples"))


@pytest.mark.parametrize(
    ("files", "parameters"),
    [
        (["125M.yml"], 162_322_944),
        (["pythia/1-4B.yml"], 1_414_647_808),
        # Llama 2's 6,738,415,616, with NeoX's default vocabulary and feed-forward biases.
        (["llama2/7B.yml"], 6_738_415_616 + 2 * 4096 * (50257 - 32000) + 32 * (2 * 11008 + 4096)),
    ],
)
def test_the_other_real_files_convert(shared_data, files, parameters):
    conversion = convert([str(shared_data / "configs/neox" / name) for name in files], 8, {})
    assert plan_of(conversion.config).parameters == parameters


def test_files_merge_as_in_neox(shared_data):
    model, setup = (str(shared_data / "configs/neox" / name) for name in ("125M.yml", "local_setup.yml"))
    data = convert([model, setup], 8, {}).config["data"]
    assert (data["train"], data["split"]) == ("data/enwik8/enwik8_text_document", "969,30,1")
    assert data["tokenizer"] == "data/gpt2-vocab.json"
    with pytest.raises(InputError, match="does not set num_layers"):
        convert([setup], 8, {})
    with pytest.raises(InputError, match=r"is set in .* and again"):
        convert([model, model], 8, {})


def test_what_is_left_out_takes_neox_s_defaults(converted):
    lists = {"train_data_paths": ["a", "b"], "train_data_weights": [1, 3], "valid_data_paths": ["c"]}
    config = converted(lists | {"train_micro_batch_size_per_gpu": 3, "pipe_parallel_size": 2})
    assert [config[name] for name in ("model.family", "engine.name", "schedule.name")] == ["gpt2", "ddp", "linear"]
    assert (config["train.batch_size"], config["schedule.warmup_steps"], config["run.seed"]) == (6, 2, 1234)
    assert config["data.train"] == [{"path": "a", "weight": 1}, {"path": "b", "weight": 3}]
    assert plan_of(config | {"data.val": None}).task.model_config.tie_word_embeddings


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"hiden_dropout": 0}, "hiden_dropout is not a GPT-NeoX key.*Did you mean hidden_dropout"),
        ({"warmup": "long"}, "neox.yml: warmup should be a valid number"),
        ({"model_parallel_size": 3}, "not a multiple of .*model_parallel_size=3"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "device should be 'cpu' or 'none'"),
        ({"attention_config": [[["mamba"], 2]]}, "mamba layers"),
        ({"moe_num_experts": 4}, "dense transformers"),
        ({"pos_emb": "alibi"}, "pos_emb=alibi"),
        ({"pos_emb": "rotary", "norm": "rmsnorm"}, "norm=rmsnorm has no counterpart"),
        ({"optimizer": {"type": "lion"}}, "no optimizer.type=lion"),
        ({"load": "elsewhere"}, "convert_neox_to_hf"),
        ({"global_num_gpus": 8}, "contradicts --devices 4"),
    ],
)
def test_a_refusal_gives_its_reason(converted, keys, said):
    with pytest.raises(InputError, match=said):
        converted(keys)


def test_model_parallelism_and_offload_are_mapped(converted):
    batch = {"train_micro_batch_size_per_gpu": 3, "zero_optimization": {"stage": 1, "cpu_offload": True}}
    plain = converted(batch)
    split = converted(batch | {"model_parallel_size": 2})
    assert (plain["engine.name"], plain["engine.offload_optimizer"], plain["train.batch_size"]) == (
        "deepspeed",
        True,
        12,
    )
    assert (split["engine.name"], split["engine.tensor_parallel"], split["train.batch_size"]) == ("fsdp", 2, 6)


def test_an_ambiguous_precision_must_be_chosen(converted):
    both = {"fp16": {"enabled": True, "type": "bfloat16"}}
    with pytest.raises(InputError, match="both fp16 and bf16"):
        converted(both)
    assert converted(both, overrides={"engine.precision": "bf16"})["engine.precision"] == "bf16"


@pytest.mark.parametrize(
    ("family", "inner", "output"),
    [("gpt_neox", "dense_h_to_4h", "attention.dense"), ("llama", "up_proj", "o_proj"), ("gpt2", "c_fc", "attn.c_proj")],
)
@pytest.mark.parametrize(
    ("schemes", "deviations"),
    [
        (("small_init", "wang_init"), (math.sqrt(2 / 320), 2 / 2 / 8)),
        (("normal", "scaled_normal"), (0.02, 0.01)),
        (("xavier_uniform", "scaled_orthogonal"), (math.sqrt(2 / 320), 1 / 8)),
    ],
)
def test_a_scheme_gives_its_deviation(family, inner, output, schemes, deviations):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2}
    torch.manual_seed(0)
    task = make_task({"model": {"family": family, "config": sizes, "init": schemes[0], "output_init": schemes[1]}})
    weights = task.build_model().state_dict()
    found = [next(w for name, w in weights.items() if name.endswith(f"{end}.weight")).std() for end in (inner, output)]
    assert found == pytest.approx(deviations, rel=0.05)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("pythia-70m", 70_426_624),
        ("pythia-410m", 405_334_016),
        ("pythia-6.9b", 6_857_302_016),
        ("llama-7b", 6_738_415_616),
    ],
)
def test_a_recipe_has_its_size_and_fits_its_devices(name, parameters):
    summary = plan_of(ROOT / f"configs/pretrain/{name}.yaml").summary()
    assert summary["parameters"] == parameters and summary["memory_mb"]["total"] < 0.75 * 64 * 1024


def test_pipe_parallel_size_becomes_a_pipeline_in_place_of_zero(converted):
    settings = {"pos_emb": "rotary", "pipe_parallel_size": 2, "zero_optimization": {"stage": 1}}
    config = converted(settings | {"data_path": "a", "train_micro_batch_size_per_gpu": 3})
    assert (config["engine.name"], config["engine.pipeline_parallel"], config["train.batch_size"]) == ("fsdp", 2, 6)
    assert "engine.zero_stage" not in config
