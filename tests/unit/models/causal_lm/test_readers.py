"""An export keeps its source's files and keys, and transformers 4.57 reads it as transformers 5 does."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import AddedToken
from transformers import Qwen2Tokenizer

from raynpu import InputError
from raynpu.commands.export import export
from raynpu.sources.source import open_task
from tests.support.download_models import cached_model
from tests.support.lm import older_reader
from tests.support.lm.published import edit_tensors, save_published, stored_tensors
from tests.support.lm.tiny import TEXT, bpe, edit_json, save_model
from tests.support.runs import ROOT, TINY_LM

OLDER = ROOT / ".venv/transformers-4"
BRIEF = {"data": {"train": "builtin://python-docs", "seq_len": 16}, "train": {"steps": 1, "batch_size": 1}}
BRIEF |= {"eval.enabled": False, "optimizer": {"name": "sgd", "lr": 1e-3}, "schedule.warmup_steps": 0}
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3["original_max_position_embeddings"] = 8


def publish(folder, family):
    """Writes a tiny model with the files and keys that its family's have on the Hub."""
    save_model(folder, family, vocab_size=320, tie_word_embeddings=family == "qwen3")
    old = {"rope_theta": 500, "rope_scaling": LLAMA_3 if family == "llama" else None, "torch_dtype": "float32"}
    edit_json(folder / "config.json", **old, rope_parameters=..., layer_types=..., dtype=..., pad_token_id=...)
    edit_json(folder / "config.json", transformers_version="4.43.1")
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6, "eos_token_id": [2, 0]}')
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE, "clean_up_tokenization_spaces": False}
    if family == "llama":
        bpe("<s> $A").save(str(folder / "tokenizer.json"))
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    else:
        backend = Qwen2Tokenizer().train_new_from_iterator([TEXT], 300, show_progress=False).backend_tokenizer
        backend.add_special_tokens([AddedToken("</s>", normalized=False)])
        backend.save(str(folder / "tokenizer.json"))
        backend.model.save(str(folder))
        settings |= {"tokenizer_class": "Qwen2Tokenizer", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def small_files(folder):
    paths = [path for path in folder.iterdir() if path.suffix != ".safetensors" and path.name != "raynpu.json"]
    return {path.name: path.read_bytes() for path in paths}


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.thorough
def test_an_export_has_its_sources_files_even_when_that_is_gone(train, tmp_path, family):
    expected = small_files(base := publish(tmp_path / "base", family))
    run = train(BRIEF, f"train.init_from={base}")
    shutil.rmtree(base)
    export(str(run.folder), str(tmp_path / "out"), [], None)
    second = train(BRIEF, f"train.init_from={run.folder}", name="second")
    for folder in (run.folder / "model", tmp_path / "out", second.folder / "model"):
        assert small_files(folder) == expected


def test_an_export_changes_only_the_keys_that_were_changed(tmp_path):
    base = publish(tmp_path / "base", "llama")
    changes = [{"model.config": {"rope_theta": 900, "rms_norm_eps": 0.1}}, "model.generation.temperature=0.9"]
    export(str(base), str(tmp_path / "out"), [*changes, "data.seq_len=8", "data.chat_template=simple"], None, "bf16")
    before, after = (
        {name: json.loads(content) for name, content in small_files(folder).items()}
        for folder in (base, tmp_path / "out")
    )
    assert "### " in after["tokenizer_config.json"]["chat_template"]
    after["tokenizer_config.json"]["chat_template"] = TEMPLATE
    before["config.json"] |= {"rope_theta": 900, "rms_norm_eps": 0.1, "torch_dtype": "bfloat16"}
    before["generation_config.json"]["temperature"] = 0.9
    assert after == before


def test_an_adapter_is_refused_where_its_base_would_be_loaded_otherwise(train, tmp_path):
    base = publish(tmp_path / "base", "llama")
    run = train(BRIEF, f"train.init_from={base}", "model.lora.rank=2", "model.config.rope_theta=900")
    with pytest.raises(InputError, match=r"rope_theta=900.*without --adapter"):
        export(str(run.folder), str(tmp_path / "out"), [], None, adapter=True)


@pytest.mark.thorough
def test_transformers_4_gives_the_tokens_and_logits_of_the_run(train, tmp_path):
    if not OLDER.is_dir():
        pytest.skip("transformers 4 is not installed beside this one; run `make references`")
    smol = cached_model("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    sources = {family: publish(tmp_path / f"{family}-base", family) for family in ("qwen2", "qwen3", "llama")}
    sources["gemma3"] = save_published(tmp_path / "gemma3-base", "gemma3")
    # transformers 5 saves the tower under other keys than it was published with.
    for key, tensor in stored_tensors(sources["gemma3"]).items():
        if key.startswith("vision_tower."):
            edit_tensors(sources["gemma3"], {key: None, key.replace(".", ".vision_model.", 1): tensor})
    runs = {name: train(BRIEF, f"train.init_from={base}", name=name) for name, base in sources.items()}
    runs["smol"] = train(BRIEF, f"train.init_from={smol}", name="smol")
    bpe("<s> $A").save(str(tmp_path / "own.json"))
    from_scratch = {
        "gpt_neox": {"rotary_emb_base": 50, "rotary_pct": 0.5},
        "llama": {"rope_parameters": LLAMA_3 | {"rope_theta": 50}},
        "gemma3_text": {"rope_theta": 50, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8},
        "qwen3_moe": {"rope_theta": 50, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    }
    for family, fields in from_scratch.items():
        model = {"family": family, "config": TINY_LM["model.config"] | fields | {"initializer_range": 0.1}}
        data = {"tokenizer": str(tmp_path / "own.json"), "seq_len": 64}
        runs[f"new_{family}"] = train(BRIEF, {"model": model, "data": data}, name=f"new_{family}")
    folders = [run.folder / "model" for run in runs.values()]
    command = [sys.executable, older_reader.__file__, *folders]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OLDER)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, run in runs.items():
        source, task = open_task(str(run.folder), [])
        tokens = task.tokenizer.encode_prompt(older_reader.TEXT)
        with torch.no_grad():
            expected = task.model_spec.restore(source.weights(task))(torch.tensor([tokens[:60]])).logits
        facts, logits = older_reader.read(run.folder / "model")
        assert facts["tokens"] == tokens and not facts["missing"], name
        assert json.loads((run.folder / "model.json").read_text()) == facts, name
        for found in (logits, torch.load(run.folder / "model.pt")):
            assert (found - expected).abs().max() < 1e-4 * expected.abs().max(), name
    kept = small_files(runs["smol"].folder / "model")
    for name, content in small_files(Path(smol)).items():
        assert kept[name] == (content.replace(b"bfloat16", b"float32") if name == "config.json" else content), name
    rules = [open_task(str(source), [])[1].tokenizer.identity for source in (smol, runs["smol"].folder, folders[4])]
    assert len(set(rules)) == 1
