"""Models from Hugging Face names and folders. Only safetensors are read, and no code that comes with them is run."""

import dataclasses
import os
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils import cached_file

from raynpu.errors import InputError

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")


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


def weights(source: str) -> dict[str, torch.Tensor]:
    transformers.utils.logging.disable_progress_bar()
    try:
        # Asked for safetensors that are not there, transformers would have the Hub convert the pickle.
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        if not any(cached_file(source, name, **quietly) for name in _WEIGHT_FILES):
            raise OSError("none was found. Where you trust the model, load it with transformers and `save_pretrained`.")
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except (OSError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{source} has no safetensors weights that open, and raynpu loads no pickle: {reason}"
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return dict(model.state_dict())
