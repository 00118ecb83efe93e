"""Writes the folder that `peft.PeftModel.from_pretrained` loads over the base model."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from raynpu.data import hub
from raynpu.errors import InputError
from raynpu.models.export_dtype import cast_for_export
from raynpu.models.lora.layers import peft_config
from raynpu.models.lora.schema import LoraConfig
from raynpu.models.lora.weights import adapted_layers, is_adapter, plain_name

# A `PeftModel` holds the model under this name.
_PREFIX = "base_model.model."


def save_adapter(
    plain_model: nn.Module,
    options: LoraConfig,
    weights: Mapping[str, Tensor],
    changed: list[str],
    base: str,
    folder: Path,
    dtype: torch.dtype,
) -> None:
    """Writes a peft adapter. `weights` are all of the adapted model's; `changed` names those unlike the base's."""
    layers = adapted_layers(weights)
    tensors = {name.replace(".default.weight", ".weight"): weights[name] for name in weights if is_adapter(name)}
    state = plain_model.state_dict(keep_vars=True)
    # A tied weight is stored under one name, and peft keeps a copy in each module that has it.
    stored_as = {id(state[plain_name(name)]): name for name in weights if plain_name(name) in state}
    differing = {id(state[plain_name(name)]) for name in changed if not is_adapter(name)}
    modules = sorted({name.rpartition(".")[0] for name, tensor in state.items() if id(tensor) in differing})
    for module in modules:
        if not module or any(f"{layer}.".startswith(f"{module}.") for layer in layers):
            raise InputError(
                f"Weights of {module or 'the model'} differ from the base's, and a peft adapter cannot hold a module "
                "both whole and with adapters. Export without --adapter."
            )
        for name in plain_model.get_submodule(module).state_dict(prefix=f"{module}."):
            tensors[name] = weights[stored_as[id(state[name])]]
    stored = {_PREFIX + name: cast_for_export(name, tensor, dtype).contiguous() for name, tensor in tensors.items()}
    facts: dict[str, object] = {"task_type": "CAUSAL_LM", "inference_mode": True}
    facts["base_model_name_or_path"] = hub.without_commit(base)
    facts["revision"] = base.partition("@")[2] if hub.is_pinned(base) else None
    peft_config(plain_model, layers, options, modules_to_save=modules or None, **facts).save_pretrained(str(folder))
    safetensors.torch.save_file(stored, folder / "adapter_model.safetensors", {"format": "pt"})
