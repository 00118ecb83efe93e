"""A mixture of experts comes from, and goes to, transformers' files one expert at a time."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from raynpu import InputError
from raynpu.checkpoint import shards as shard_files
from raynpu.commands.export import export
from raynpu.distributed.meta_init import LazyWeights
from raynpu.distributed.tensor_shard import TensorShard
from raynpu.models.causal_lm.hf import export as lm_export
from raynpu.models.causal_lm.hf.weight_files import WeightFiles
from raynpu.sources.source import open_task
from raynpu.training.resuming import load_weights
from tests.support.lm.tiny import save_model
from tests.support.runs import ENGINES

# More than ten, since expert 10 sorts before expert 2 as text.
EXPERTS = 12
FAMILIES = {"qwen3_moe": "num_experts", "mixtral": "num_local_experts", "deepseek_v3": "n_routed_experts"}
GATE_UP, DOWN = (f"model.layers.1.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj"))
UP = "model.layers.1.mlp.experts.{}.up_proj.weight"
UNTRAINED = {
    "data": {"train": "builtin://python-docs", "seq_len": 16},
    "train": {"steps": 1, "batch_size": 3},
    "eval.max_samples": 3,
    "optimizer.lr": 0,
}


def saved(folder, family, dtype=torch.float32, **options):
    """Saves a tiny model with transformers, in files so small that a layer's experts are spread over several."""
    model = save_model(folder / "first", family, **{FAMILIES[family]: EXPERTS}).to(dtype)
    model.save_pretrained(folder / "model", **{"max_shard_size": "20KB"} | options)
    return folder / "model"


def spec_of(folder):
    return open_task(str(folder), ["data.seq_len=16"])[1].model_spec


def as_transformers_loads(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()


def in_files(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def assert_equal(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    changed = {key: tensor.clone() for key, tensor in (weights | change(weights)).items() if tensor is not None}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def reads(monkeypatch):
    """Records the key and the size of everything that is read from a Hugging Face file."""
    found = []
    load = WeightFiles.load

    def counted(files, key, rows=None):
        tensor = load(files, key, rows)
        found.append((key, tensor.numel()))
        return tensor

    monkeypatch.setattr(WeightFiles, "load", counted)
    return found


def fill(folder, shards):
    engine = SimpleNamespace(weights=lambda: shards, base_weights=list, refresh=lambda: None)
    spec = spec_of(folder)
    engine.model = spec.meta_model
    load_weights(engine, spec, {}, pretrained=str(folder))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_weights_are_those_that_transformers_loads(tmp_path, caplog, family, dtype):
    folder = saved(tmp_path, family, dtype)
    assert_equal(spec_of(folder).pretrained_weights(str(folder)), as_transformers_loads(folder))
    assert "loaded whole" not in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shard_reads_only_the_experts_that_it_covers(tmp_path, reads, family):
    folder = saved(tmp_path, family)
    expected = as_transformers_loads(folder)
    for name, parts in [(GATE_UP, 2), (DOWN, 1)]:
        whole = expected[name]
        size = whole[0].numel()
        width = whole.shape[2]
        cases = [
            (9 * size, (2, *whole.shape[1:]), [9, 10]),
            (3 * size - width, (2, width), [2, 3]),
            (2 * size - 1, (size + 2,), [1, 2, 3]),
            (EXPERTS * size - 5, (5,), [11]),
            (EXPERTS * size, (0, width), []),
        ]
        for start, shape, experts in cases:
            reads.clear()
            fill(folder, [TensorShard(f"model/{name}", tuple(whole.shape), data := torch.zeros(shape), start)])
            assert data.flatten().equal(whole.flatten()[start : start + data.numel()])
            assert [int(re.search(r"experts\.(\d+)", key)[1]) for key, _ in reads] == sorted(experts * parts)


def test_a_stack_that_is_stored_whole_is_read_in_part(tmp_path, reads):
    folder = saved(tmp_path, "qwen3_moe", save_original_format=False)
    whole = in_files(folder)[GATE_UP]
    fill(folder, [TensorShard(f"model/{GATE_UP}", tuple(whole.shape), data := whole[:2] * 0, whole[:5].numel())])
    assert data.equal(whole[5:7]) and reads == [(GATE_UP, data.numel())]


def test_a_shard_of_another_shape_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"down_proj is \[12, 32, 16\] there"):
        fill(saved(tmp_path, "qwen3_moe"), [TensorShard(f"model/{DOWN}", (12, 16, 32), torch.zeros(512))])


def test_the_layer_for_multi_token_prediction_is_left_out_and_no_other(tmp_path):
    def copy_as(layer):
        return lambda weights: {key.replace("layers.1.", f"layers.{layer}."): t for key, t in weights.items()}

    model = save_model(tmp_path, "deepseek_v3")
    edit_weights(tmp_path, copy_as(61))
    edit_weights(tmp_path, lambda _: {"model.layers.61.eh_proj.weight": torch.ones(32, 64)})
    assert_equal(spec_of(tmp_path).pretrained_weights(str(tmp_path)), model.state_dict())
    # The config counts one such layer after its two others.
    edit_weights(tmp_path, copy_as(2))
    assert_equal(spec_of(tmp_path).pretrained_weights(str(tmp_path)), model.state_dict())
    edit_weights(tmp_path, copy_as(3))
    with pytest.raises(InputError, match=r"model\.layers\.3\..* there and absent here"):
        spec_of(tmp_path).pretrained_weights(str(tmp_path))


DAMAGE = {
    "gate_up_proj lacks expert 2 there, since its layer has no mlp.experts.2.up_proj.weight": {UP.format(2): None},
    "experts.4.up_proj.weight is there, and .*gate_up_proj has 4 experts here": {
        UP.format(2): None,
        UP.format(4): torch.ones(16, 32),
    },
    r"experts.3.up_proj.weight is \[32, 16\] there and \[16, 32\] here": {UP.format(3): torch.ones(32, 16)},
    "one expert is stored twice": {UP.format(1).removeprefix("model."): torch.ones(16, 32)},
    "down_proj is stored both whole and expert by expert": {DOWN: torch.ones(4, 32, 16)},
    "down_proj is absent there": {UP.format(n).replace("up_", "down_"): None for n in range(4)},
    "experts.1.up_proj.weight is stored as I8": {UP.format(1): torch.ones(16, 32, dtype=torch.int8)},
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_missing_or_misshapen_expert_is_refused_by_name(tmp_path, said):
    save_model(tmp_path, "qwen3_moe")
    edit_weights(tmp_path, lambda _: DAMAGE[said])
    with pytest.raises(InputError, match=said):
        spec_of(tmp_path).pretrained_weights(str(tmp_path))


def test_a_family_whose_tensors_are_rearranged_otherwise_is_still_loaded_whole(tmp_path, caplog):
    save_model(tmp_path, "param2moe")
    assert_equal(spec_of(tmp_path).pretrained_weights(str(tmp_path)), as_transformers_loads(tmp_path))
    assert "loaded whole" in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_is_what_transformers_saves_and_holds_a_file_at_a_time(tmp_path, monkeypatch, reads, family):
    folder = saved(tmp_path, family)
    out = tmp_path / "out"
    read_by_file = []
    monkeypatch.setattr(lm_export, "FILE_BYTES", 15_000)

    def save(tensors, file, metadata):
        read_by_file.append((sum(size for _, size in reads), sum(tensor.numel() for tensor in tensors.values())))
        reads.clear()
        save_file(tensors, file, metadata)

    monkeypatch.setattr("safetensors.torch.save_file", save)
    export(str(folder), str(out), ["data.seq_len=16"], None)
    assert_equal(in_files(out), in_files(folder))
    assert_equal(as_transformers_loads(out), as_transformers_loads(folder))
    assert all(read == written for read, written in read_by_file)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in in_files(folder).values())
    holding = {file for key, file in index["weight_map"].items() if ".experts." in key}
    assert max(sum(tensor.nbytes for tensor in load_file(out / file).values()) for file in holding) <= 15_000


def test_tensors_that_transformers_stores_as_one_go_into_one_file(tmp_path, monkeypatch):
    save_model(tmp_path / "in", "param2moe")
    monkeypatch.setattr(lm_export, "FILE_BYTES", 5_000)
    export(str(tmp_path / "in"), str(tmp_path / "out"), ["data.seq_len=16"], None)
    assert "model.layers.0.attention.query_key_value.weight" in in_files(tmp_path / "in")
    assert_equal(in_files(tmp_path / "out"), in_files(tmp_path / "in"))


def test_weights_that_come_whole_are_read_once_and_narrowed(tmp_path, monkeypatch):
    folder = saved(tmp_path, "mixtral")
    asked = []
    whole = as_transformers_loads(folder)
    monkeypatch.setattr(lm_export, "FILE_BYTES", 15_000)
    (out := tmp_path / "out").mkdir()
    spec_of(folder).export(LazyWeights(whole, lambda name: asked.append(name) or whole[name]), out, torch.bfloat16)
    assert_equal(in_files(out), {key: tensor.bfloat16() for key, tensor in in_files(folder).items()})
    assert sorted(asked) == sorted(whole)


@pytest.mark.parametrize(
    ("family", "engine"), [("qwen3_moe", "fsdp"), pytest.param("mixtral", "zero3", marks=pytest.mark.thorough)]
)
def test_the_experts_pass_through_a_sharded_run_unchanged(train, tmp_path, monkeypatch, family, engine):
    folder = saved(tmp_path, family)
    sizes = []
    read = shard_files._Reader.read
    run = train(UNTRAINED, ENGINES[engine], f"train.init_from={folder}", workers=2)

    def counted(reader, name, first, count):
        sizes.extend([count] if name == f"model/{GATE_UP}" else [])
        return read(reader, name, first, count)

    monkeypatch.setattr(shard_files._Reader, "read", counted)
    export(str(run.checkpoint()), str(tmp_path / "out"), [], None)
    assert_equal(in_files(tmp_path / "out"), in_files(folder))
    assert sizes == [as_transformers_loads(folder)[GATE_UP][0].numel()] * EXPERTS
