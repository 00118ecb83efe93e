"""Writes a segmentation model for use without raynpu."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from raynpu.models.export_dtype import cast_model_for_export
from raynpu.models.segmenter.architectures import SIZE_MULTIPLE, library_model, logits_of
from raynpu.models.segmenter.schema import ModelConfig


def save_for_library(
    model: nn.Module, config: ModelConfig, bands: int, classes: int, folder: Path, dtype: torch.dtype
) -> None:
    """Writes a folder for `smp.from_pretrained`."""
    plain = library_model(config, bands, classes, pretrained=False)
    plain.load_state_dict(weights_for_inference(model))
    cast_model_for_export(plain, dtype)
    plain.save_pretrained(folder)
    # Its model card states a licence, which is the user's to choose.
    (folder / "README.md").unlink(missing_ok=True)


def save_graph(model: nn.Module, bands: int, size: tuple[int, int], folder: Path, dtype: torch.dtype) -> None:
    """Writes the weights and a `torch.export` graph for `size` and `dtype`, for a model that smp cannot build."""
    cast_model_for_export(model, dtype)
    safetensors.torch.save_file(weights_for_inference(model), folder / "model.safetensors")
    # raynpu's BatchNorm computes in fp32 whatever its input, and needs its statistics so.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.float()
    # Some encoders work their padding out from the size, in a way that a graph cannot leave open.
    example = torch.zeros(2, bands, *(-(-side // SIZE_MULTIPLE) * SIZE_MULTIPLE for side in size), dtype=dtype)
    graph = torch.export.export(Logits(model), (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    graph.example_inputs = None
    torch.export.save(graph, folder / "model.pt2")


def weights_for_inference(model: nn.Module) -> dict[str, Tensor]:
    """Returns a copy of the state dict without the auxiliary head."""
    # Copies, since safetensors refuses tied weights.
    weights = model.state_dict().items()
    return {name: value.contiguous().clone() for name, value in weights if not name.startswith("aux_head.")}


class Logits(nn.Module):
    """Wraps a model so that it returns only its main logits, at the images' size."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model, images)[0]
