"""Writes a folder that transformers loads, holding one file's worth of weights at a time."""

import copy
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from raynpu.config.text import read_json_object
from raynpu.data.text.chat.template import ChatTemplate
from raynpu.models.export_dtype import in_dtype

FILE_BYTES = 1 << 28
# Before the model type of a changed model, which AutoModel would otherwise load as the stock one without a word.
_CHANGED = "raynpu_changed_"


def save(meta_model: Any, weights: Mapping[str, Tensor], folder: Path, dtype: torch.dtype, is_changed: bool) -> None:
    """The weights of a changed model keep the names that they have in memory."""
    # A tied weight is stored once, under its first name.
    tied = dict(meta_model.named_parameters(remove_duplicate=False)).keys() - dict(meta_model.named_parameters()).keys()
    tensors = {name: tensor for name, tensor in meta_model.state_dict().items() if name not in tied}
    # transformers loads these in fp32 whatever the model's type, such as a router's bias.
    wide = getattr(meta_model, "_keep_in_fp32_modules_strict", None) or ()
    dtypes = {name: torch.float32 if any(part in name for part in wide) else dtype for name in tensors}
    sizes = {name: tensor.numel() * dtypes[name].itemsize for name, tensor in tensors.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=FILE_BYTES
    )
    files: dict[str, str] = {}
    for file, names in split.filename_to_tensors.items():
        # The names and layouts on disk are not always those in memory.
        stored = {name: in_dtype(name, weights[name], dtypes[name]) for name in names}
        stored = stored if is_changed else revert_weight_conversion(meta_model, stored)
        safetensors.torch.save_file({n: t.contiguous() for n, t in stored.items()}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(stored, file)
        del stored
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = copy.deepcopy(meta_model.config)
    config.architectures = [type(meta_model).__name__]
    for part in [config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))]:
        part.dtype = dtype
    config.save_pretrained(folder)
    if is_changed:
        stated = read_json_object(str(folder / "config.json"))
        stated["model_type"] = _CHANGED + stated.get("model_type", "")
        (folder / "config.json").write_text(json.dumps(stated, indent=2))
    if meta_model.can_generate():
        # `save_pretrained` refuses settings that published models have, such as a temperature without sampling.
        meta_model.generation_config.to_json_file(folder / "generation_config.json")


def add_stop_tokens(folder: Path, template: ChatTemplate) -> None:
    """A base model stops at the end of a text only, and would talk on past the end of its turn."""
    if not (tokens := template.stop_tokens):
        logging.getLogger("raynpu").warning(
            "The chat template ends a turn with %r, which is several tokens, so transformers will not stop there. "
            "Pass it to `generate` in stop_strings, or end turns with one of the tokenizer's special tokens.",
            template.answer_endings[0],
        )
    if (file := folder / "generation_config.json").exists():
        settings = read_json_object(str(file))
        known = settings.get("eos_token_id", [])
        known = known if isinstance(known, list) else [known]
        if added := sorted(set(tokens) - set(known)):
            file.write_text(json.dumps(settings | {"eos_token_id": [*known, *added]}, indent=2))


def is_of_changed_model(source: str) -> bool:
    file = Path(source, "config.json")
    return file.is_file() and str(read_json_object(str(file)).get("model_type")).startswith(_CHANGED)
