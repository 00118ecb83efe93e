"""`raynpu export --dtype`, for each kind of model."""

import json

import pytest
import segmentation_models_pytorch as smp
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from raynpu import InputError
from raynpu.api import training_config
from raynpu.cli.models import export as export_command
from raynpu.commands.export import export
from raynpu.tasks import create_task
from tests.support.lm.tiny import save_model


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_a_language_model_loads_in_that_type(tmp_path, name, dtype):
    model = save_model(tmp_path / "in", "llama", max_position_embeddings=256)
    export_command(str(tmp_path / "in"), str(tmp_path / "out"), dtype=name)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == str(dtype).removeprefix("torch.")
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {dtype}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.to(dtype).state_dict(), rtol=0, atol=0)


def test_what_cannot_be_written_is_refused(tmp_path):
    model = save_model(tmp_path / "in", "llama", max_position_embeddings=256)
    model.model.norm.weight.data[0] = 1e5
    model.save_pretrained(tmp_path / "in")
    with pytest.raises(InputError, match=r"model\.norm\.weight holds 100000, .* Use bf16"):
        export(str(tmp_path / "in"), str(tmp_path / "out"), [], None, "fp16")
    with pytest.raises(InputError, match="--adapter needs a run"):
        export(str(tmp_path / "in"), str(tmp_path / "out"), [], None, adapter=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("arch", ["toy", "unet", pytest.param("fcn", marks=pytest.mark.thorough)])
def test_other_models_are_narrowed_too(tmp_path, arch):
    segmenter = {"task": "segmentation", "model": {"arch": arch, "encoder": "resnet18", "pretrained": False}}
    segmenter["data"] = {"root": str(tmp_path), "classes": 3, "crop_size": 64}
    task = create_task(training_config([{"task": "tests.toy:ToyTask"} if arch == "toy" else segmenter]))
    weights = task.build_model().state_dict()
    task.model_spec.export(weights, tmp_path, torch.bfloat16)
    stored = {name: value for name, value in load_file(tmp_path / "model.safetensors").items() if value.ndim}
    assert stored and all(torch.equal(value, weights[name].bfloat16()) for name, value in stored.items())
    assert {value.dtype for value in stored.values()} == {torch.bfloat16}
    if arch == "unet":
        assert smp.from_pretrained(str(tmp_path)).eval()(torch.zeros(1, 3, 64, 64)).isfinite().all()
    if arch == "fcn":
        graph = torch.export.load(tmp_path / "model.pt2").module()
        assert graph(torch.zeros(2, 3, 64, 64, dtype=torch.bfloat16)).isfinite().all()
