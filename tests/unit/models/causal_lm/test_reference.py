"""transformers is the reference for every model that comes in or goes out."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from raynpu import InputError
from raynpu.api import training_config
from raynpu.commands.export import export
from raynpu.commands.generate import ChatOptions, generate_texts
from raynpu.commands.prepare import prepare
from raynpu.data.text.token_files import megatron
from raynpu.driver.plan import make_plan
from raynpu.kernels import plain as kernels
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.checks.causality import check_causal
from raynpu.models.causal_lm.generation import Sampling
from raynpu.sources.source import open_task
from raynpu.tasks.lm.task import LanguageModelTask
from tests.support.lm.tiny import FAMILIES, TEXT, bpe, edit_json, save_model, save_tokenizer, tiny_config
from tests.support.runs import TINY_LM, with_kernels

BRIEF = {"data": {"train": "builtin://python-docs", "seq_len": 16}, "train": {"steps": 1, "batch_size": 2}}
BRIEF["eval.max_samples"] = 2
LINES = TEXT.splitlines()[:3]
TOKENS = torch.arange(40)[None] * 7 % 256


def write_lines(path):
    path.write_text("".join(json.dumps({"text": line}) + "\n" for line in LINES))
    return str(path)


def logits_here(source, *overrides):
    opened, task = open_task(str(source), ["data.seq_len=16", *overrides])
    return task.model_spec.restore(opened.weights(task))(TOKENS).logits


def test_the_config_tokenizer_and_generation_settings_travel_whole(train, tmp_path):
    base = tmp_path / "base"
    save_model(base, "llama", vocab_size=300, trained_by="a team", id2label={0: "only"})
    templates = {"default": "{{ bos_token }}{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    save_tokenizer(base, "<s> $A", chat_template=templates, model_max_length=77, padding_side="left")
    # Published models have settings that transformers would not save.
    edit_json(base / "generation_config.json", eos_token_id=[2, 0], temperature=0.6, repetition_penalty=1.1)

    def facts(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        config = AutoConfig.from_pretrained(folder).to_dict()
        names = ("chat_template", "special_tokens_map", "model_max_length", "padding_side")
        generation = GenerationConfig.from_pretrained(folder).to_dict()
        return (
            [getattr(tokenizer, name) for name in names] + [tokenizer(TEXT[:99]).input_ids],
            [{name: value for name, value in one.items() if name[0] != "_"} for one in (config, generation)],
        )

    expected = facts(base)
    train(BRIEF, f"train.init_from={base}")
    shutil.rmtree(base)
    run = train(BRIEF, f"train.init_from={base}", "train.steps=2")
    export(str(run.checkpoint(1)), str(tmp_path / "out"), [], None)
    second = train(BRIEF, f"train.init_from={tmp_path / 'out'}", name="second")
    assert [facts(folder) for folder in (run.folder / "model", tmp_path / "out", second.folder / "model")] == [
        expected
    ] * 3


@pytest.mark.parametrize("template", [None, "<s> $A", "<s> $A </s>"])
@pytest.mark.thorough
def test_training_and_prepare_add_the_special_tokens_that_transformers_adds(tmp_path, template):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", template)
    (tmp_path / "long.txt").write_text(TEXT * 120)
    ended = [ids if ids[-1] == 2 else [*ids, 2] for ids in tokenizer(LINES).input_ids]
    cases = {
        write_lines(tmp_path / "lines.jsonl"): [token for ids in ended for token in ids],
        str(tmp_path / "long.txt"): tokenizer(TEXT * 120).input_ids,
    }
    for name in (tmp_path / "tokenizer", tmp_path / "tokenizer/tokenizer.json"):
        for corpus, expected in cases.items():
            data = {"train": corpus, "val": corpus, "tokenizer": str(name)}
            task = LanguageModelTask(training_config([TINY_LM, {"data": data}]))
            prepare([corpus, "cluster.launcher=local"], str(name), str(tmp_path / "out"))
            assert task.dataset("train").tokens.tolist() == expected == task.dataset("val").tokens.tolist()
            assert megatron.open_pair(str(tmp_path / "out")).tokens.tolist() == expected
    bare = LanguageModelTask(training_config([TINY_LM, {"data": data}, "data.special_tokens=false"]))
    assert bare.dataset("train").tokens.tolist() == tokenizer(TEXT * 120, add_special_tokens=False).input_ids


def test_lambada_and_generate_see_the_bos(train, tmp_path):
    model = save_model(tmp_path, "gemma3_text", vocab_size=300, tie_word_embeddings=False, initializer_range=0.3)
    tokenizer = save_tokenizer(tmp_path, "<s> $A")
    losses = []
    for line in LINES:
        ids = torch.tensor(tokenizer(line).input_ids)
        count = len(tokenizer(line[line.rindex(" ") :], add_special_tokens=False).input_ids)
        logits = model(ids[None]).logits[0, -count - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[-count:], reduction="none").tolist()
    options = [f"data.val={write_lines(tmp_path / 'val.jsonl')}", "eval.benchmark=lambada", "data.seq_len=64"]
    assert train.evaluate(tmp_path, *options).metrics["val/loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    greedy = model.generate(**tokenizer("Order", return_tensors="pt"), max_new_tokens=9, do_sample=False)[0]
    edit_json(tmp_path / "generation_config.json", eos_token_id=[2, int(greedy[-3])])
    stopped = AutoModelForCausalLM.from_pretrained(tmp_path).generate(greedy[None, :-9], max_new_tokens=9)[0]
    ((text, added),) = generate_texts(
        str(tmp_path), ["cluster.device=cpu", "data.seq_len=8"], ["Order"], Sampling(9, 0), ChatOptions()
    )
    assert text == tokenizer.decode(stopped, skip_special_tokens=True) and added <= 7


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt_neox"])
def test_an_export_tokenizes_as_its_run_did_or_the_run_is_refused(train, tmp_path, family):
    bpe().save(str(tmp_path / "own.json"))
    (tmp_path / "val.txt").write_text(TEXT[:500])
    data = {"tokenizer": str(tmp_path / "own.json"), "val": str(tmp_path / "val.txt")}
    options = [TINY_LM, {"model.family": family, "data": data, "eval.max_samples": None}]
    if family == "qwen2":
        with pytest.raises(InputError, match="splits text by that family's own rules"):
            train(*options)
        assert not train.run().folder.exists()
        return
    run = train(*options)
    model = run.folder / "model"
    expected = bpe().encode(TEXT[:500]).ids
    assert AutoTokenizer.from_pretrained(model)(TEXT[:500]).input_ids == expected
    scored = train.evaluate(model).metrics
    assert scored["val/tokens"] == len(expected) - 1
    assert scored["val/loss"] == pytest.approx(run.result["metrics"]["val/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_moe", {"num_experts": 32, "head_dim": 48, "num_key_value_heads": 1}),
        ("deepseek_v3", {"n_routed_experts": 32, "q_lora_rank": None, "aux_loss_alpha": 0.001}),
    ],
)
def test_a_mixture_of_experts_trains_under_zero_3_with_the_loss_of_transformers(train, tmp_path, family, fields):
    save_model(tmp_path / "base", family, **fields)
    (tmp_path / "val.txt").write_text("Nine char")
    options = {"data": {"val": str(tmp_path / "val.txt"), "seq_len": 8}, "train.steps": 3}
    engine = {"engine": {"name": "deepspeed", "zero_stage": 3}}
    run = train(BRIEF, options, engine, f"train.init_from={tmp_path / 'base'}", workers=2)
    ids = torch.tensor([list(b"Nine char")])
    expected = AutoModelForCausalLM.from_pretrained(run.folder / "model")(ids, labels=ids).loss.item()
    assert run.result["metrics"]["val/loss"] == pytest.approx(expected, abs=1e-5)


def plan_of(family, config, *layers):
    return make_plan(training_config([BRIEF, {"model": {"family": family, "config": config}}, *layers]))


def test_published_sizes_can_be_stated_and_their_operations_are_counted():
    qwen = {"vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": False}
    moe = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    moe |= {"num_experts": 128, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
    assert plan_of("qwen3_moe", qwen | moe).parameters == 30_532_122_624
    dense = {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8}
    plan = plan_of("qwen3", qwen | dense | {"intermediate_size": 25600}, "data.seq_len=32768", "train.batch_size=128")
    assert plan.summary()["flops_per_step"] == pytest.approx(1.67e18, rel=0.005)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3", {"head_dim": 48, "num_key_value_heads": 1}),
        ("minicpm3", {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16, "kv_lora_rank": 8}),
    ],
)
def test_operations_are_counted_as_torch_counts_them_for_heads_of_any_width(family, fields):
    plan = plan_of(family, TINY_LM["model.config"] | fields, "data.seq_len=64")
    model = plan.task.build_model()
    model.config._attn_implementation = "eager"
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 64, dtype=torch.long)).logits.sum().backward()
    assert plan.cost.flops == pytest.approx(counter.get_total_flops(), rel=0.001)


def rope(kind="default", theta=500.0, **others):
    return {"rope_type": kind, "rope_theta": theta, **others}


LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}
SCALED = {"rope_parameters": rope("llama3", **LLAMA_3)}
OLD_SCALED = {"rope_parameters": ..., "rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **LLAMA_3}}
GEMMA = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA["rope_parameters"] = {"full_attention": rope("linear", factor=2.0), "sliding_attention": rope(theta=20.0)}
OLD_QWEN = {"layer_types": ..., "sliding_window": 4, "use_sliding_window": False}
WINDOWS = {"use_sliding_window": True, "max_window_layers": 0}


@pytest.mark.parametrize(
    ("family", "stated", "override", "meant"),
    [
        *(
            ("llama", stated, override, {"rope_parameters": meant})
            for stated in (SCALED, OLD_SCALED)
            for override, meant in [
                ({"rope_theta": 10000}, rope("llama3", 10000, **LLAMA_3)),
                ({"rope_parameters": {"rope_theta": 7}}, rope("llama3", 7, **LLAMA_3)),
                ({"rope_scaling": {"type": "linear", "factor": 2.0}}, rope("linear", factor=2.0)),
                ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, rope("yarn", factor=2.0)),
                ({"rope_scaling": None}, rope()),
            ]
        ),
        ("gpt_neox", {}, {"rotary_pct": 0.5}, {"rope_parameters": rope(theta=1e4, partial_rotary_factor=0.5)}),
        ("gpt_neox", {}, {"rotary_emb_base": 9}, {"rope_parameters": rope(theta=9, partial_rotary_factor=0.25)}),
        ("phi", {}, {"partial_rotary_factor": 0.25}, {"rope_parameters": rope(theta=1e4, partial_rotary_factor=0.25)}),
        (
            "gemma3_text",
            GEMMA,
            {"rope_theta": 3},
            {"rope_parameters": GEMMA["rope_parameters"] | {"full_attention": rope("linear", 3, factor=2.0)}},
        ),
        ("gpt2", {}, {"num_attention_heads": 4}, {"n_head": 4}),
        ("qwen2", OLD_QWEN, WINDOWS, WINDOWS),
        ("mixtral", {}, {"num_experts_per_tok": 1}, {"num_experts_per_tok": 1}),
    ],
)
def test_an_override_has_its_effect_in_either_spelling(tmp_path, family, stated, override, meant):
    save_model(tmp_path, family)
    edit_json(tmp_path / "config.json", **stated)
    before = logits_here(tmp_path)
    ours = logits_here(tmp_path, {"model.config": override})
    edit_json(tmp_path / "config.json", **meant | {"rope_theta": ..., "rope_scaling": ...})
    assert (ours - AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits).abs().max() < 1e-5
    assert (ours - before).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("family", "override", "said"),
    [
        ("qwen2", WINDOWS | {"sliding_window": 4}, "use_sliding_window would have no effect"),
        ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "rope_theta is an older name"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 6}}, "rope_theta must be given under"),
        ("llama", {"tie_word_embeddings": True}, "Set model.config.tie_word_embeddings=false"),
        ("mixtral", {"tie_word_embeddings": True}, "Set model.config.tie_word_embeddings=false"),
        ("mixtral", {"num_local_experts": 3}, "differ from its config: model.config.num_local_experts"),
        ("llama", {"rope_thetta": 5}, "Unknown key model.config.rope_thetta"),
    ],
)
def test_an_override_that_cannot_have_its_effect_is_refused_by_name(tmp_path, family, override, said):
    save_model(tmp_path, family)
    with pytest.raises(InputError, match=said):
        logits_here(tmp_path, {"model.config": override})


def test_an_edit_to_an_exports_config_counts_as_it_does_in_transformers(train):
    model = train(TINY_LM, "model.family=llama").folder / "model"
    edit_json(model / "config.json", rms_norm_eps=0.1)
    assert (logits_here(model) - AutoModelForCausalLM.from_pretrained(model)(TOKENS).logits).abs().max() < 1e-5


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.uint8, None])
def test_a_quantized_model_is_refused(tmp_path, family, dtype):
    save_model(tmp_path, family)
    if dtype:
        weights = load_file(tmp_path / "model.safetensors")
        name = "model.layers.1.self_attn.o_proj.weight"
        save_file(weights | {name: weights[name].to(dtype)}, tmp_path / "model.safetensors")
    else:
        edit_json(tmp_path / "config.json", quantization_config={"quant_method": "gptq"})
    with pytest.raises(InputError, match="is quantized"):
        training_config([BRIEF, f"train.init_from={tmp_path}"])


def test_a_stored_config_cannot_have_transformers_fetch_code():
    with pytest.raises(InputError, match="attn_implementation is not supported"):
        plan_of("llama", {}, {"model.extra_config": {"attn_implementation": "someone/kernel"}})


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        *((family, {}) for family in ("bert", "roberta", "electra")),
        ("bert", {"hidden_size": 1024, "num_hidden_layers": 24}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
    ],
)
def test_a_model_that_sees_later_tokens_is_refused(family, fields):
    with pytest.raises(InputError, match=r"sees later tokens\. Set model\.config\."):
        plan_of(family, fields)


@pytest.mark.thorough
def test_the_settings_alone_tell_which_encoders_see_later_tokens(monkeypatch):
    """A large model is not tried, so its settings must be enough."""
    monkeypatch.setattr("raynpu.models.causal_lm.checks.causality._MOST_PARAMETERS_TO_TRY", 0)
    switches = [
        (f, name)
        for f in FAMILIES
        for name in ("is_decoder", "causal")
        if hasattr(transformers.CONFIG_MAPPING[f], name)
    ]
    assert len(switches) > 20
    for family, name in (pair for pair in switches if not pair[0].startswith(("musicgen", "reformer"))):
        model = AutoModelForCausalLM.from_config(tiny_config(family, **{name: False})).eval()
        one, other = (model(torch.tensor([[5, 6, 7, last]]), use_cache=False).logits[0, 0] for last in (8, 9))
        try:
            check_causal(model, None, 16, 256)
        except InputError:
            assert not one.equal(other), family
        else:
            assert torch.allclose(one, other, atol=1e-6), family


def test_a_family_that_looks_ahead_without_saying_so_is_found_out(monkeypatch):
    from transformers.models.mistral.modeling_mistral import MistralMLP

    usual = MistralMLP.forward
    monkeypatch.setattr(MistralMLP, "forward", lambda mlp, values: usual(mlp, values.roll(-1, 1)))
    with pytest.raises(InputError, match="sees later tokens"):
        plan_of("mistral", {})


@pytest.mark.slow
@pytest.mark.thorough
def test_it_trains_in_a_process_that_has_loaded_a_model(tmp_path):
    save_model(tmp_path, "llama")
    script = """
import json, sys, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
import raynpu
raynpu.train(json.loads(sys.argv[2]), "cluster.launcher=local", "mlflow.enabled=false")
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path, json.dumps(TINY_LM)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("family", "applied"),
    [
        ("llama", ["rms_norm", "rotary", "swiglu", "cross_entropy"]),
        ("gpt_neox", ["rotary", "cross_entropy"]),
        ("qwen3", ["rms_norm", "rotary", "swiglu", "cross_entropy"]),
        ("olmo2", ["cross_entropy"]),
    ],
)
def test_only_the_kernels_that_run_are_listed(family, applied):
    called = set()

    def spy(name):
        return lambda *arguments: called.add(name) or getattr(kernels, name)(*arguments)

    task = plan_of(family, {}).task
    offered = Kernels(**{name: spy(name) for name in ("rms_norm", "rotary", "swiglu", "geglu", "cross_entropy")})
    model = task.build_model()
    with with_kernels(task, model, offered) as listed:
        task.loss(model, task.collate([task.dataset("train")[0]]))
    assert listed == applied and called == set(applied)
