"""Subclasses of the language-model task, and classes that are registered with transformers."""

import copy
import functools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import raynpu
from raynpu import InputError
from raynpu.commands.generate import ChatOptions, generate_texts
from raynpu.config.layers import as_overrides
from raynpu.config.loading import load_config
from raynpu.driver.plan import make_plan
from raynpu.kernels import plain
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm import initialization
from raynpu.models.causal_lm.checks.patches import patched_code
from raynpu.models.causal_lm.generation import Sampling
from raynpu.tasks import create_task, section_types
from tests.support.lm.tiny import FAMILIES, save_model
from tests.support.runs import ENGINES, ROOT, TINY_LM, largest_difference, run_raynpu, with_kernels
from tests.unit.models.causal_lm.test_model import SWAPPED

LLAMA = {"task": "lm", **TINY_LM, "model.family": "llama", "optimizer.lr": 0.01}
TOKENS = torch.arange(10, 34).view(2, 12)


def own(name):
    return {"task": f"tests.support.own:{name}"}


def task_of(*layers):
    return create_task(load_config([LLAMA, *layers], section_types))


def test_a_subclass_keeps_the_recipes_sections_also_in_a_submitted_job():
    for layers in ([LLAMA, own("Bigram")], as_overrides([LLAMA, own("Bigram")])):
        config = load_config(layers, section_types)
        assert (config.task, config.model.family, config.data.seq_len) == ("tests.support.own:Bigram", "llama", 16)
    assert load_config([LLAMA, own("Augmented")], section_types).model == {}


def test_only_the_weights_that_build_model_touches_are_made_before_sharding():
    task = task_of(own("ChangedLlama"))
    model, initial = task.model_spec.start()
    real = {name for name, parameter in model.named_parameters() if not parameter.is_meta}
    assert real == {name for name in initial if ".mlp." in name} | {"model.layers.1.self_attn.o_proj.weight"}
    # Called by hand, `build_model` works on real tensors throughout.
    assert largest_difference(dict(initial), dict(task.build_model().named_parameters())) == 0
    assert not initial["model.layers.1.self_attn.o_proj.weight"].any()


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero3", marks=pytest.mark.thorough)])
def test_the_changed_model_trains_and_its_export_is_not_taken_for_the_stock_one(train, engine):
    options = [LLAMA, own("ChangedLlama"), "engine.activation_checkpointing=true"]
    run = train(*options, ENGINES[engine], workers=2)
    plain_run = train(*options, "engine.fused_ops=false", name="one")
    assert largest_difference(run.curve(), plain_run.curve()) < 1e-5
    exported = run.folder / "model"
    assert load_file(exported / "model.safetensors")["model.layers.0.mlp.scale"].item() not in (3.0, 0.0)
    with pytest.raises(ValueError, match="raynpu_changed_llama"):
        AutoModelForCausalLM.from_pretrained(exported)
    with pytest.raises(InputError, match=r"Add task=tests.support.own:ChangedLlama"):
        train.evaluate(exported)
    scored = train.evaluate(exported, own("ChangedLlama")).metrics["val/loss"]
    assert scored == pytest.approx(run.result["metrics"]["val/loss"], abs=1e-5)
    assert generate_texts(str(run.folder), [own("ChangedLlama")], ["The"], Sampling(3), ChatOptions())[0].tokens == 3


def set_attribute(path, value):
    def change(model):
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, value)

    return change


CHANGES = {
    "an activation": set_attribute("model.layers.0.mlp.act_fn", torch.nn.Tanh()),
    "a block's forward": set_attribute("model.layers.0.mlp.forward", lambda values: values.sin()),
    "a linear layer's forward": set_attribute("model.layers.0.mlp.up_proj.forward", lambda v: v.repeat(1, 1, 4)),
    "a norm's class": set_attribute("model.norm", type("OwnRMSNorm", (torch.nn.Tanh,), {"variance_epsilon": 1})()),
    "a setting": set_attribute("model.layers.0.self_attn.scaling", 9.0),
    "a table that is not saved": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "the logits": lambda model: model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.tanh()),
    "a tie": lambda model: setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
}


def changed_by(change):
    class Changed(raynpu.LanguageModelTask):
        def build_model(self):
            model = super().build_model()
            change(model)
            return model

    return Changed(load_config([LLAMA, "model.config.initializer_range=0.2"], section_types))


@pytest.mark.usefixtures("onednn")
@pytest.mark.parametrize("change", CHANGES)
def test_kernels_and_the_export_respect_a_change(change, tmp_path):
    task = changed_by(CHANGES[change])
    model = task.build_model()
    batch = task.collate(list(TOKENS.numpy()))
    logits = copy.deepcopy(model)(input_ids=batch["inputs"]).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")
    task.model_spec.export(model.state_dict(), tmp_path)
    with with_kernels(task, model, SWAPPED) as applied:
        assert task.loss(model, batch)["tokens"].item() == pytest.approx(expected.item(), rel=1e-6)
    assert {"rms_norm", "rotary", "swiglu"} <= set(applied)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "raynpu_changed_llama"


def test_tensor_parallelism_takes_a_change_outside_the_layers_only(train):
    layout = {"engine": {"name": "fsdp", "tensor_parallel": 2}}
    with pytest.raises(InputError, match=r"has changed model\.layers\.0\.mlp"):
        train(LLAMA, own("ChangedLlama"), layout, workers=2)
    divided = train(LLAMA, own("AddsAGain"), layout, workers=2)
    whole = train(LLAMA, own("AddsAGain"), name="one")
    assert largest_difference(divided.curve(), whole.curve()) < 1e-5


def test_attention_of_ones_own_that_is_not_causal_is_refused():
    def open_up(model):
        model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states.flip(1), None)

    with pytest.raises(InputError, match=r"sees later tokens.*is_causal=True"):
        changed_by(open_up).model_spec.check_model()


@pytest.mark.thorough
def test_build_model_changes_the_weights_that_the_run_starts_from(train):
    stock = train(LLAMA, name="stock")
    theirs = stock.weights()
    for index, source in enumerate([stock.folder, stock.folder / "model"]):
        options = [TINY_LM, {"train.init_from": str(source), "optimizer.lr": 0.0}]
        run = train(*options, own("ChangedLlama"), ENGINES["fsdp"], name=f"next-{index}", workers=2)
        ours = run.weights()
        first_block = theirs["model.layers.0.mlp.up_proj.weight"]
        assert ours["model.layers.0.mlp.inner.up_proj.weight"].equal(first_block)
        assert ours["model.layers.1.mlp.up_proj.weight"].equal(first_block)
        assert ours["lm_head.weight"].equal(theirs["lm_head.weight"])
        assert not ours["model.layers.1.self_attn.o_proj.weight"].any()
    with pytest.raises(InputError, match="does not fit"):
        train(TINY_LM, own("AddsAGain"), {"train.init_from": str(run.folder)}, name="other")
    with pytest.raises(InputError, match="does not fit"):
        train.evaluate(stock.folder / "model", own("AddsAGain"))


def test_a_teacher_has_the_pretrained_weights_and_stays_in_evaluation_mode(train):
    stock = train(LLAMA, name="stock")
    options = [TINY_LM, own("Distilled"), {"train.init_from": str(stock.folder)}]
    assert largest_difference(train(*options).tensors(prefix="model/teacher."), stock.weights()) == 0
    with pytest.raises(InputError, match=r"self\.teacher\. Make that a frozen submodule"):
        train(*options, "model.extra_config.outside=true", name="outside")


def test_a_resized_vocabulary_exports_as_usual_and_a_registered_attention_does_not(tmp_path):
    def model_type(change):
        task = changed_by(change)
        task.model_spec.export(task.build_model().state_dict(), tmp_path)
        return json.loads((tmp_path / "config.json").read_text())["model_type"]

    assert model_type(lambda model: model.resize_token_embeddings(300, mean_resizing=False)) == "llama"
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.out_features == 300
    AttentionInterface.register("values_only", lambda module, query, key, value, *_, **__: (value, None))
    assert model_type(lambda model: model.set_attn_implementation("values_only")) == "raynpu_changed_llama"


def test_a_patch_of_transformers_that_the_workers_lack_is_refused(train, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", functools.wraps(LlamaMLP.forward)(lambda mlp, values: values))
    assert task_of().model_spec.mlflow_loader is None
    with pytest.raises(InputError, match=r"LlamaMLP\.forward is replaced in the process that started the run"):
        train(LLAMA, workers=2)


@pytest.mark.thorough
def test_no_family_of_transformers_counts_as_patched():
    for family in FAMILIES:
        model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
        assert patched_code(SimpleNamespace(modules=lambda cls=model_class: [cls.__new__(cls)])) == [], family


def test_a_callbacks_hook_on_the_output_layer_gets_the_logits(train):
    halves = {"code": "run.model.lm_head.register_forward_hook(lambda *call: call[2] / 2)", "step": 2}
    options = [LLAMA, {"callbacks": [{"name": "tests.support.own:Script", "arguments": halves}]}]
    assert (
        largest_difference(train(*options).curve(), train(*options, "engine.fused_ops=false", name="b").curve()) < 1e-5
    )


def test_what_sharding_would_drop_is_refused(train):
    with pytest.raises(InputError, match=r"layerdrop=0\.5 .* engine\.name=ddp"):
        train(TINY_LM, "model.family=opt", "model.config.layerdrop=0.5", ENGINES["zero2"], workers=2)
    with pytest.raises(InputError, match=r"leaves lm_head\.weight without values"):
        changed_by(
            lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(model.model.embed_tokens.weight))
        ).model_spec.start()
    task = changed_by(lambda model: setattr(model.lm_head.weight, "lr_scale", 0))
    assert task.model_spec.trial_model().lm_head.weight.lr_scale == 0


def test_from_pretrained_inside_build_model_trains_and_exports_as_usual(train, tmp_path):
    theirs = save_model(tmp_path / "base", "qwen2", tie_word_embeddings=True).bfloat16()
    theirs.save_pretrained(tmp_path / "base")
    options = [TINY_LM, own("FromFolder"), {"model.extra_config.folder": str(tmp_path / "base"), "optimizer.lr": 0.0}]
    assert make_plan(train.config(*options)).parameters == theirs.num_parameters()
    run = train(*options, ENGINES["fsdp"], workers=2)
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    assert largest_difference(exported.state_dict(), theirs.float().state_dict()) == 0


def test_a_module_that_is_not_from_transformers_trains(train):
    run = train(LLAMA, own("TiedAndRandom"), "run.seed=1", workers=2)
    assert run.weights().keys() == {"wte.weight"}
    scored = train.evaluate(run.folder / "model", own("TiedAndRandom")).metrics["val/loss"]
    assert scored == pytest.approx(run.result["metrics"]["val/loss"], abs=1e-5)


REGISTERS = """
import torch, transformers

class GainConfig(transformers.LlamaConfig):
    model_type = "gain_llama"

    def __init__(self, gain=1.0, **options):
        super().__init__(**options)
        self.gain = gain

class GainLlama(transformers.LlamaForCausalLM):
    config_class = GainConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.gain = torch.nn.Parameter(torch.full([1], config.gain))
        self.model.norm.register_forward_hook(lambda norm, _, output: output * norm.gain)
        torch.nn.init.zeros_(self.model.layers[1].mlp.down_proj.weight)

transformers.AutoConfig.register("gain_llama", GainConfig, exist_ok=True)
transformers.AutoModelForCausalLM.register(GainConfig, GainLlama, exist_ok=True)
"""


def test_a_class_that_is_registered_in_a_cell_trains_with_its_own_first_weights(train, monkeypatch):
    exec(REGISTERS, names := {"__name__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "GainLlama", names["GainLlama"], raising=False)
    options = [TINY_LM, {"model": {"family": "gain_llama", "config": {"gain": 2.5}}}]
    monkeypatch.setattr(initialization, "_GROUP_ELEMENTS", 5000)
    model, initial = create_task(train.config(*options)).model_spec.start()
    assert all(parameter.is_meta for parameter in model.parameters()) and initial["model.norm.gain"] == 2.5
    assert not initial["model.layers.1.mlp.down_proj.weight"].any()
    assert initial["model.layers.0.mlp.down_proj.weight"].std().item() == pytest.approx(0.02, rel=0.1)
    run = train(*options, ENGINES["fsdp"], workers=2)
    assert largest_difference(run.curve(), train(*options, name="one").curve()) < 1e-5
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    assert type(exported) is names["GainLlama"] and largest_difference(exported.state_dict(), run.weights()) == 0


PACKED = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6], [*range(12)]])
PADDED = (torch.arange(12) >= torch.tensor([[4], [0]])).long()
CALLS = {
    "a padding mask": {"attention_mask": PADDED},
    "packed positions": {"position_ids": PACKED},
    "a whole mask": {"attention_mask": torch.ones(12, 12).tril().triu(-2).bool().expand(2, 1, 12, 12)},
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_neox", "gpt2"])
def test_a_mask_or_positions_are_honoured(family, call):
    task = task_of({"model": {"family": family, "config": {**TINY_LM["model.config"], "initializer_range": 0.2}}})
    model = task.build_model().eval()
    reference = copy.deepcopy(model)
    seen = []
    spied = Kernels(causal_attention=lambda *arguments: seen.append(1) or plain.causal_attention(*arguments))
    with with_kernels(task, model, spied):
        for arguments, calls in (({}, 2), (CALLS[call], 2), ({}, 4)):
            ours, theirs = (each(TOKENS, use_cache=False, **arguments).logits for each in (model, reference))
            torch.testing.assert_close(ours[:, 4:], theirs[:, 4:])
            assert len(seen) == calls
    assert not torch.allclose(reference(TOKENS, use_cache=False, **CALLS[call]).logits[:, 5:], theirs[:, 5:])


def test_a_window_holds_with_a_cache():
    task = task_of({"model": {"family": "mistral", "config": {"sliding_window": 4, "initializer_range": 0.2}}})
    # With weights this large, fp32's rounding alone would show.
    model = task.build_model().double().eval()
    expected = model(TOKENS).logits.float()
    with with_kernels(task, model, Kernels()):
        first = model(TOKENS[:, :9], use_cache=True)
        later = [model(part, cache=first.cache).logits for part in TOKENS[:, 9:].split(2, 1)]
    torch.testing.assert_close(torch.cat([first.logits, *later], 1).float(), expected)


def test_without_fused_ops_only_torchs_and_transformers_operators_run(train):
    def operators(name, *layers):
        # Adam would turn the rounding of a gradient near 0 into a whole step.
        descent = {"optimizer": {"name": "sgd", "lr": 0.5}}
        run = train(LLAMA, descent, "profile.steps=[2, 2]", "model.config.vocab_size=5000", *layers, name=name)
        (trace,) = (run.folder / "artifacts/profile").rglob("*.json")
        return run, {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}

    tuned, of_tuned = operators("tuned")
    run, of_plain = operators("plain", "engine.fused_ops=false")
    ours = {"SummedLoss", "_Attention", "_Linear"}
    assert of_tuned & ours >= {"SummedLoss", "_Attention"} and not of_plain & ours
    assert run.events("worker_started")[0]["fused_ops"] == [] and largest_difference(run.curve(), tuned.curve()) < 1e-5


@pytest.mark.slow
@pytest.mark.thorough
def test_a_pretrained_timm_model_in_build_model_prints_no_warnings(tmp_path):
    import timm
    from safetensors.torch import save_file

    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "resnet.safetensors")
    (tmp_path / "mine.py").write_text(
        "import timm, torch\nfrom tests.support.own import Augmented\n"
        "class Mine(Augmented):\n    def build_model(self):\n"
        "        overlay = {'file': 'resnet.safetensors'}\n"
        "        return timm.create_model('test_resnet', pretrained=True, pretrained_cfg_overlay=overlay)\n"
    )
    done = run_raynpu("plan", "task=mine:Mine", cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
