"""Renames a saved peft adapter's layers from those of a text model to those of the wrapper that it was published in."""

import json
from pathlib import Path

import safetensors.torch
from torch import nn

from raynpu.models.causal_lm.hf.wrapper import Wrapper

# A `PeftModel` holds the model under this name.
_PREFIX = "base_model.model."


def rename_for_wrapper(folder: Path, wrapper: Wrapper, text_model: nn.Module) -> None:
    """Rewrites the adapter in `folder`, so that peft loads it over the wrapper's class."""
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    renamed = {_PREFIX + wrapper.outer_name(key.removeprefix(_PREFIX)): tensor for key, tensor in tensors.items()}
    safetensors.torch.save_file(renamed, file, {"format": "pt"})
    names = [*dict(text_model.named_modules()), *dict(text_model.named_parameters(remove_duplicate=False))]

    def whole_names(ending: str) -> list[str]:
        # peft matches the ends of names, and a vision tower has a `q_proj` too.
        return [wrapper.outer_name(name) for name in names if name == ending or name.endswith(f".{ending}")]

    settings = json.loads((folder / "adapter_config.json").read_bytes())
    for key in ("target_modules", "target_parameters", "modules_to_save"):
        if settings.get(key):
            settings[key] = sorted(name for ending in settings[key] for name in whole_names(ending))
    for key in ("rank_pattern", "alpha_pattern", "trainable_token_indices"):
        if isinstance(settings.get(key), dict):
            settings[key] = {name: value for ending, value in settings[key].items() for name in whole_names(ending)}
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2, sort_keys=True))
