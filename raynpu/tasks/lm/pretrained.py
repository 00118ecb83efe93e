"""Models from Hugging Face names and folders. Only safetensors are read, and no code that comes with them is run."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import cached_file
from transformers.utils.hub import get_checkpoint_shard_files

from raynpu.distributed.unfilled import LazyWeights
from raynpu.errors import InputError

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


def config_layer(source: str) -> dict[str, Any]:
    """The `model` section and the tokenizer that describe the model at `source`."""
    try:
        stated, _ = transformers.PreTrainedConfig.get_config_dict(source)
        if stated.get("auto_map") and stated.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{source} brings its own code, which raynpu runs only as a `task:` that you write and name."
            )
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{source} is no run, checkpoint, or Hugging Face model that opens: {reason}") from None
    general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    own = [field.name for field in dataclasses.fields(config) if field.name not in general]
    values = config.to_dict()
    layer = {"task": "lm", "model": {"family": config.model_type, "config": {n: values[n] for n in own if n in values}}}
    if not os.path.isdir(source) or any(os.path.exists(os.path.join(source, name)) for name in _TOKENIZER_FILES):
        layer["data"] = {"tokenizer": source}
    return layer


def weights(source: str, outline: Any) -> Mapping[str, torch.Tensor]:
    """The weights at `source`, by the names in `outline`, which they must fit."""
    try:
        files = _weight_files(source)
        shapes, places = {}, {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    shapes[key], places[key] = opened.get_slice(key).get_shape(), file
        keys = _stored_keys(list(shapes), outline)
        if keys is None:
            return _converted(source, outline)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{source} has no safetensors weights that open, and raynpu loads no pickle: {reason}"
        ) from None
    _check_fit(source, {name: shapes[key] for name, key in keys.items()}, outline)

    needed = outline.state_dict()

    def read(name: str) -> torch.Tensor:
        # Opened for each tensor, since the pages of a mapped file count as memory until it is closed.
        with safe_open(places[keys[name]], "pt") as opened:
            return opened.get_tensor(keys[name]).to(needed[name].dtype, copy=True)

    return LazyWeights(keys, read)


def _weight_files(source: str) -> list[str]:
    # Asked for safetensors that are not there, transformers would have the Hub convert the pickle.
    quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    if single := cached_file(source, "model.safetensors", **quietly):
        return [single]
    if index := cached_file(source, "model.safetensors.index.json", **quietly):
        return list(get_checkpoint_shard_files(source, index)[0])
    raise OSError("none was found. Where you trust the model, load it with transformers and `save_pretrained`.")


def _stored_keys(stored: list[str], outline: Any) -> dict[str, str] | None:
    """The key on disk of each name in memory, or None if transformers rebuilds some tensors as it loads them."""
    steps, needed = get_model_conversion_mapping(outline), outline.state_dict(keep_vars=True)
    renamings, converters = ([s for s in steps if isinstance(s, kind)] for kind in (WeightRenaming, WeightConverter))
    first_names = {id(tensor): name for name, tensor in reversed(needed.items())}
    keys: dict[str, str] = {}
    for key in stored:
        name, converter = rename_source_key(key, renamings, converters, outline.base_model_prefix, needed)
        if converter is not None:
            return None
        if name in needed:
            # A tied weight may be stored under any of its names.
            first = first_names[id(needed[name])]
            if name == first or first not in keys:
                keys[first] = key
        elif key.endswith(".weight"):
            # Other extras are masks and tables that older releases stored.
            keys[name] = key
    return keys


def _converted(source: str, outline: Any) -> dict[str, torch.Tensor]:
    logging.getLogger("raynpu").warning("transformers rearranges the weights of %s, so they are loaded whole.", source)
    transformers.utils.logging.disable_progress_bar()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    given = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    _check_fit(source, {name: list(tensor.shape) for name, tensor in given.items()}, outline)
    return given


def _check_fit(source: str, given: dict[str, list[int]], outline: Any) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in outline.state_dict().items()}
    for name in sorted(given.keys() | dict(outline.named_parameters()).keys()):
        if (there := given.get(name, "absent")) != (here := shapes.get(name, "absent")):
            raise InputError(f"{source} does not fit this model: {name} is {there} there and {here} here.")
