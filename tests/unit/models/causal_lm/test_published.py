"""Checkpoints as they are published: inside a wrapper, with `mtp.*` tensors, or in fp8 or mxfp4."""

import json
import shutil

import pytest
import torch
import transformers

from raynpu import InputError
from raynpu.commands.export import export
from raynpu.models.causal_lm.generation import TextContinuations
from raynpu.models.causal_lm.hf import export as hf_export
from raynpu.sources.source import open_task
from tests.support.lm.published import (
    HYBRID,
    VOCABULARY,
    WRAPPERS,
    chat_tuning,
    edit_tensors,
    load_as_published,
    loss_of_chats_alone,
    save_published,
    stored_tensors,
)
from tests.support.lm.tiny import edit_json

TOKENS = torch.arange(10, 30)[None]
RATE = 0.1


def mtp_tensors(*keys):
    return {key: torch.randn(4, 6).bfloat16() for key in keys or ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight")}


def untrained_in(folder):
    words = ("vis", "projector", "mtp", "layers.2.")
    return {key: tensor for key, tensor in stored_tensors(folder).items() if any(word in key for word in words)}


def assert_has_untrained(folder, expected):
    found = untrained_in(folder)
    assert found.keys() == expected.keys() and expected
    assert all(found[key].dtype == tensor.dtype and found[key].equal(tensor) for key, tensor in expected.items())


def logits_here(source, *layers):
    opened, task = open_task(str(source), list(layers))
    return task.model_spec.restore(opened.weights(task))(input_ids=TOKENS, use_cache=False).logits


def assert_same_logits(ours, theirs):
    assert (ours - theirs(input_ids=TOKENS, use_cache=False).logits).abs().max() < 1e-5 * ours.abs().max()


def save_form(folder, form):
    if form == "deepseek_v3":
        edit_json(save_published(folder, form) / "config.json", num_nextn_predict_layers=1)
        edit_tensors(folder, mtp_tensors("model.layers.2.eh_proj.weight"))
        return folder
    save_published(folder, form, **{} if form in WRAPPERS else HYBRID)
    if form.startswith("qwen"):
        edit_tensors(folder, mtp_tensors())
    if form == "qwen3_5_moe":
        # It is published with each layer's experts in two tensors, and transformers saves them one by one.
        stacks = {
            name: each.bfloat16()
            for name, each in load_as_published(folder).state_dict().items()
            if ".experts." in name
        }
        edit_tensors(folder, {key: None for key in stored_tensors(folder) if ".experts." in key} | stacks)
    return folder


FORMS = [*WRAPPERS, "qwen3_5_text", "qwen3_next", "deepseek_v3"]


@pytest.mark.parametrize("form", [pytest.param(f, marks=[] if f == "qwen3_5" else pytest.mark.thorough) for f in FORMS])
def test_chat_trains_as_in_transformers_and_the_export_is_the_original_architecture(form, train, tmp_path):
    source = save_form(tmp_path / "source", form)
    rows = 6 if form == "llama4" else 2
    run = train(chat_tuning(source, RATE), {"train.batch_size": rows, "model.balance_experts": False})
    reference = load_as_published(source)
    loss = loss_of_chats_alone(reference, source)
    loss.backward()
    torch.optim.SGD(reference.parameters(), RATE).step()
    assert run.curve("train/loss/tokens") == {1: pytest.approx(loss.item(), abs=1e-4)}
    folder = run.folder / "model"
    exported = load_as_published(folder, like=source)
    for name, weight in reference.state_dict().items():
        assert (exported.state_dict()[name] - weight).abs().max() < 1e-5, name
    assert_same_logits(logits_here(folder), exported)
    assert_has_untrained(folder, untrained_in(source))
    if form in WRAPPERS:
        assert stored_tensors(folder).keys() == stored_tensors(source).keys()
        assert (folder / "preprocessor_config.json").read_bytes() == (source / "preprocessor_config.json").read_bytes()
        then, now = (json.loads((each / "config.json").read_text()) for each in (source, folder))
        assert {name for name in then if then[name] != now[name]} == {"dtype", "text_config"}
        assert len(TextContinuations(str(folder)).predict(["Order?"])) == 1


@pytest.mark.thorough
def test_the_untrained_parts_outlive_the_source_and_are_never_lost_silently(train, tmp_path, monkeypatch):
    monkeypatch.setattr(hf_export, "FILE_BYTES", 20_000)
    source = save_form(tmp_path / "source", "qwen3_5")
    expected = untrained_in(source)
    job = [chat_tuning(source), "train.batch_size=2"]
    first = train(*job, "model.family=qwen3_5_text", name="first")
    shutil.rmtree(source)
    train("train.epochs=2", name="first")
    second = train(*job, {"train.init_from": str(first.folder)}, name="second")
    branch = train({"train": {"branch_from": str(second.folder), "epochs": 2}}, name="branch")
    third = train(*job, {"train.init_from": str(first.folder / "model")}, name="third")
    for run in (first, second, branch, third):
        assert_has_untrained(run.folder / "model", expected)
    export(str(second.folder), str(tmp_path / "narrow"), ["model.config.rms_norm_eps=0.1"], None, "fp16")
    assert_has_untrained(tmp_path / "narrow", expected)
    assert load_as_published(tmp_path / "narrow").config.text_config.rms_norm_eps == 0.1

    def refuses(problem):
        with pytest.raises(InputError, match=f"(?s){problem}.*model.text_only=true"):
            export(str(second.folder), str(tmp_path / "text"), [], None)

    shard = second.folder / "untrained/tensors-00000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    refuses("is damaged")
    shutil.rmtree(second.folder / "untrained")
    refuses("is missing")
    export(str(second.folder), str(tmp_path / "text"), ["model.text_only=true"], None)
    assert not untrained_in(tmp_path / "text")
    assert_same_logits(logits_here(second.folder), load_as_published(tmp_path / "text"))


@pytest.mark.thorough
def test_a_lora_run_exports_a_merged_wrapper_and_an_adapter_for_the_wrapper(train, tmp_path):
    import peft

    source = save_form(tmp_path / "source", "gemma3")
    run = train(chat_tuning(source, rate=1.0), {"train.batch_size": 2, "model.lora.rank": 2})
    trained = logits_here(run.folder)
    assert (trained - logits_here(source)).abs().max() > 1e-2
    assert_same_logits(trained, load_as_published(run.folder / "model", like=source))
    assert_has_untrained(run.folder / "model", untrained_in(source))
    export(str(run.folder), str(tmp_path / "adapter"), ["model.text_only=true"], None, adapter=True)
    adapted = peft.PeftModel.from_pretrained(load_as_published(source), tmp_path / "adapter")
    assert_same_logits(trained, adapted)
    assert not [name for name, _ in adapted.named_parameters() if "lora" in name and "vision" in name]


def test_a_prediction_layer_for_another_vocabulary_is_pointed_out(tmp_path, caplog):
    source = save_form(tmp_path / "source", "deepseek_v3")
    for rows in (VOCABULARY, VOCABULARY - 8):
        edit_tensors(source, {"model.layers.2.embed_tokens.weight": torch.zeros(rows, 32)})
        export(str(source), str(tmp_path / str(rows)), [], None)
        assert ("layers.2.embed_tokens.weight, which did not train" in caplog.text) == (rows != VOCABULARY)


def test_a_stored_output_layer_counts_where_the_two_configs_disagree_about_tying(tmp_path):
    source = save_published(tmp_path / "source", "mistral3")
    reference = load_as_published(source)
    # Mistral Small 3.1 does not state it, and the wrapper's default is to tie.
    edit_json(source / "config.json", tie_word_embeddings=...)
    export(str(source), str(tmp_path / "export"), [], None)
    assert_same_logits(logits_here(source), reference)
    assert_same_logits(logits_here(source), load_as_published(tmp_path / "export"))


def test_a_wrapper_that_is_not_its_text_model_is_refused(tmp_path):
    source = save_published(tmp_path / "capped", "gemma3", {"final_logit_softcapping": 3.0})
    with pytest.raises(InputError, match="other logits than a gemma3_text"):
        logits_here(source)
    transformers.Qwen3VLConfig().save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="no causal language model for qwen3_vl_text"):
        logits_here(tmp_path / "other")
    with pytest.raises(InputError, match=r"does not fit.*model\.config\.intermediate_size"):
        logits_here(save_published(tmp_path / "source", "gemma3"), "model.config.intermediate_size=8")


def to_fp8(folder, block):
    """Stores the projections in fp8. Returns the values that they then stand for."""
    changes = {}
    meant = {}
    for key, weight in stored_tensors(folder).items():
        if "proj" in key and weight.ndim > 1 and "vis" not in key:
            rows, columns = weight.shape[-2:]
            grid = (*weight.shape[:-2], -(-rows // block), -(-columns // block)) if block else ()
            scales = (1 + torch.rand(grid)) / 100
            spread = (
                scales.repeat_interleave(block, -2).repeat_interleave(block, -1)[..., :rows, :columns]
                if block
                else scales
            )
            changes |= {key: (weight / spread).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
            meant[key] = changes[key].float() * spread
    edit_tensors(folder, changes)
    settings = {"quant_method": "fp8", "weight_block_size": block and [block, block]}
    edit_json(folder / "config.json", quantization_config=settings)
    return meant


@pytest.mark.parametrize(
    ("form", "block"),
    [("qwen3_5_moe", 20), ("deepseek_v3", 8), ("mistral3", None)],
    ids=["stacks with short last blocks", "expert by expert", "one scale for a tensor"],
)
def test_fp8_is_read_with_its_scales_and_exported_as_floats(form, block, tmp_path):
    source = save_form(tmp_path / "source", form)
    floats = shutil.copytree(source, tmp_path / "floats")
    edit_tensors(floats, to_fp8(source, block))
    ours = logits_here(source)
    assert_same_logits(ours, load_as_published(floats))
    if block == 8:
        dequantized = transformers.FineGrainedFP8Config(weight_block_size=(8, 8), dequantize=True)
        assert_same_logits(ours, load_as_published(source, quantization_config=dequantized))
    export(str(source), str(tmp_path / "export"), [], None)
    assert_same_logits(ours, load_as_published(tmp_path / "export"))
    assert_has_untrained(tmp_path / "export", untrained_in(floats))
    key = next(key for key in stored_tensors(source) if key.endswith("o_proj.weight_scale_inv") and "vis" not in key)
    for scales, said in ((torch.ones(7, 7), "do not fit"), (None, "with no scales")):
        edit_tensors(source, {key: scales})
        with pytest.raises(InputError, match=said):
            logits_here(source)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    source = save_published(tmp_path / "source", "gpt_oss", intermediate_size=64)
    changes = {}
    for key, weight in stored_tensors(source).items():
        if key.endswith("_proj"):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            changes |= {key: None, f"{key}_blocks": blocks}
            changes[f"{key}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    edit_tensors(source, changes)
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    reference = load_as_published(source, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_same_logits(logits_here(source), reference)
    opened, task = open_task(str(source), [])
    name = "model.layers.1.mlp.experts.down_proj"
    assert opened.weights(task).rows(name, range(1, 3)).equal(reference.get_parameter(name)[1:3])
    export(str(source), str(tmp_path / "export"), [], None)
    assert_same_logits(logits_here(source), load_as_published(tmp_path / "export"))
