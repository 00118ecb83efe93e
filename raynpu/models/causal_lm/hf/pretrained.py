"""Reads models from Hugging Face names and folders. It reads only safetensors, and runs no code from the source."""

from __future__ import annotations

import copy
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError, safe_open

from raynpu.config.layers import Tree
from raynpu.data import hub
from raynpu.distributed.meta_init import RowWeights
from raynpu.errors import InputError
from raynpu.models.causal_lm import families, transformers_private
from raynpu.models.causal_lm.hf.config_files import CONFIG, GENERATION
from raynpu.models.causal_lm.hf.stored_keys import Stack, stored_keys
from raynpu.models.whole_numbers import with_floats

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# These describe the files and not the model, and an export has its own.
_FILE_METADATA = ("model_type", "architectures", "transformers_version", "dtype", "torch_dtype", *families.FOREIGN)
_FLOATS = ("F16", "BF16", "F32", "F64")
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_DEQUANTIZE = "Start from the model's unquantized release, or dequantize it with transformers and `save_pretrained`."


def config_layer(source: str) -> Tree:
    """Returns the config layer, with the `model` section and the tokenizer, that describes the model at `source`."""
    folder = hub.fetch(source, [CONFIG, GENERATION])
    try:
        stated, _ = transformers.PreTrainedConfig.get_config_dict(folder)
        if stated.get("auto_map") and stated.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{source} brings its own code, which raynpu runs only as a `task:` that you write and name."
            )
        if stated.get("model_type") in transformers.CONFIG_MAPPING:
            families.class_of(stated["model_type"])
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except StrictDataclassError:
            config_class = families.class_of(stated["model_type"])
            config = config_class.from_dict(with_floats(config_class, copy.deepcopy(stated)))
        generation = _generation_settings(folder, stated)
    except InputError:
        raise
    except Exception as error:  # Its validators raise errors of their own kinds.
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{source} is no run, checkpoint, or Hugging Face model that opens: {reason}") from None
    if stated.get("quantization_config") or stated.get("compression_config"):
        raise InputError(f"{source} is quantized: its config has a quantization_config. {_DEQUANTIZE}")
    if os.path.isdir(source):
        with suppress(OSError, SafetensorError, ValueError, KeyError):
            _headers(source)
    layer = {"task": "lm", "model": _model_section(stated, config) | {"generation": generation}}
    if hub.is_name(source) or any(os.path.exists(os.path.join(source, name)) for name in _TOKENIZER_FILES):
        layer["data"] = {"tokenizer": source}
    return layer


def _model_section(stated: Tree, config: PreTrainedConfig) -> Tree:
    """Returns the `model` section for a config.json.

    It keeps the values as written, so that whatever transformers derives from them is derived here too.
    """
    config_class = families.class_of(config.model_type)
    values = {name: value for name, value in stated.items() if name not in _FILE_METADATA and not name.startswith("_")}
    given = {families.field_for(config_class, name) for name in values}
    for name in families.defaulted(config_class):
        if (field := families.field_for(config_class, name)) not in given:
            values[field] = vars(config)[config_class.attribute_map.get(name, name)]
    values = transformers_private.encode_special_floats(config_class, values)
    extra = {name: values.pop(name) for name in families.unknown_keys(config_class, list(values))}
    return {"family": config.model_type, "config": values, "extra_config": extra}


def _generation_settings(folder: str, stated: Tree) -> Tree:
    if os.path.isfile(os.path.join(folder, GENERATION)):
        settings = transformers.GenerationConfig.from_pretrained(folder)
    else:
        # Older models have them in config.json.
        settings = transformers.GenerationConfig.from_model_config(dict(stated))
    values = json.loads(settings.to_json_string())
    return {name: value for name, value in values.items() if name != "transformers_version" and name[0] != "_"}


def weights(source: str, meta_model: PreTrainedModel) -> Mapping[str, torch.Tensor]:
    """Returns the weights at `source` under their names in `meta_model`, and refuses weights that do not fit it."""
    try:
        headers = _headers(source)
        keys = stored_keys(headers, meta_model)
        if keys is None:
            return _converted(source, meta_model)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{source} has no safetensors weights that open, and raynpu loads no pickle: {reason}"
        ) from None
    needed = meta_model.state_dict()
    stored_shapes = {key: header.shape for key, header in headers.items()}
    shapes = {name: stored_shapes[stored[0]] for name, stored in keys.whole.items()}
    for name, stack in keys.stacks.items():
        if name in shapes:
            raise _misfit(source, f"{name} is stored both whole and expert by expert", meta_model)
        if misfit := stack.misfit(name, needed[name].shape, stored_shapes):
            raise _misfit(source, misfit, meta_model)
        shapes[name] = list(needed[name].shape)
    _check_fit(source, shapes, meta_model)
    for name, (key, *_) in keys.whole.items():
        if needed[name].is_floating_point() and headers[key].dtype not in _FLOATS:
            raise _quantized(source, key, headers[key].dtype)

    def read(name: str, rows: range | None) -> torch.Tensor:
        if name in keys.stacks:
            return _load_experts(headers, keys.stacks[name], shapes[name], rows)
        first, *others = keys.whole[name]
        tensor = _load(headers, first, rows)
        for other in others:
            if headers[other].shape != shapes[name] or not torch.equal(_load(headers, other, rows), tensor):
                raise _not_tied(source, first, other)
        return tensor.float() if needed[name].is_floating_point() else tensor.to(needed[name].dtype)

    return RowWeights(shapes, read)


def weights_as_named(source: str, meta_model: PreTrainedModel) -> Mapping[str, torch.Tensor]:
    """Does what `weights` does for the export of a changed model, whose keys are already the names in memory."""
    try:
        headers = _headers(source)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise InputError(f"{source} has no safetensors weights that open: {error}") from None
    shapes = {name: header.shape for name, header in headers.items()}
    _check_fit(source, shapes, meta_model)

    def read(name: str, rows: range | None) -> torch.Tensor:
        tensor = _load(headers, name, rows)
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    return RowWeights(shapes, read)


def _load(headers: dict[str, _Header], key: str, rows: range | None = None) -> torch.Tensor:
    # Opened for each tensor, since the pages of a mapped file count as memory until it is closed.
    with safe_open(headers[key].file, "pt") as opened:
        return (opened.get_tensor(key) if rows is None else opened.get_slice(key)[rows.start : rows.stop]).clone()


def _load_experts(headers: dict[str, _Header], stack: Stack, shape: list[int], experts: range | None) -> torch.Tensor:
    """Reads the given experts, or all for None, into one fp32 tensor."""
    experts = range(shape[0]) if experts is None else experts
    stacked = torch.empty(len(experts), *shape[1:], dtype=torch.float32)
    for place, expert in enumerate(experts):
        stacked[place] = torch.cat([_load(headers, key).float() for key in stack.keys_of(expert)])
    return stacked


class _Header(NamedTuple):
    file: str
    shape: list[int]
    dtype: str


def _headers(source: str) -> dict[str, _Header]:
    """Returns the file, shape and dtype of each stored tensor, and refuses a quantized model."""
    headers = {}
    for file in _weight_files(source):
        with safe_open(file, "pt") as opened:
            for key in opened.keys():  # noqa: SIM118
                headers[key] = _Header(file, opened.get_slice(key).get_shape(), opened.get_slice(key).get_dtype())
    for key, header in headers.items():
        if header.dtype not in _FLOATS and (header.dtype[0] == "F" or key.endswith(("weight", "_proj", "_blocks"))):
            raise _quantized(source, key, header.dtype)
    return headers


def _quantized(source: str, key: str, dtype: str) -> InputError:
    return InputError(f"{source} is quantized: {key} is stored as {dtype}. {_DEQUANTIZE}")


def _not_tied(source: str, one: str, other: str) -> InputError:
    return InputError(
        f"{source} has different values for {one} and {other}. Set model.config.tie_word_embeddings=false."
    )


def _weight_files(source: str) -> list[str]:
    folder = hub.fetch(source, [_SINGLE_FILE, _INDEX])
    if os.path.isfile(single := os.path.join(folder, _SINGLE_FILE)):
        return [single]
    if os.path.isfile(index := os.path.join(folder, _INDEX)):
        names = sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
        hub.fetch(source, names, needs_all=True)
        return [os.path.join(folder, name) for name in names]
    raise OSError("none was found. Where you trust the model, load it with transformers and `save_pretrained`.")


def _converted(source: str, meta_model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Loads the whole model with transformers, for a family whose tensors it rearranges."""
    logging.getLogger("raynpu").warning("transformers rearranges the weights of %s, so they are loaded whole.", source)
    transformers.utils.logging.disable_progress_bar()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        hub.fetch(source, [CONFIG]),
        config=copy.deepcopy(meta_model.config),
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    given = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    shapes = {name: list(tensor.shape) for name, tensor in given.items()}
    shapes |= {name: list(there) for name, there, _ in report["mismatched_keys"]}
    _check_fit(
        source, shapes | {name: [] for name in report["unexpected_keys"] if name.endswith(".weight")}, meta_model
    )
    if untied := dict(model.named_parameters()).keys() - dict(meta_model.named_parameters()).keys():
        raise _not_tied(source, min(untied), "the embeddings")
    return given


def _check_fit(source: str, given: dict[str, list[int]], meta_model: PreTrainedModel) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in meta_model.state_dict().items()}
    for name in sorted(given.keys() | dict(meta_model.named_parameters()).keys()):
        if (there := given.get(name, "absent")) != (here := shapes.get(name, "absent")):
            raise _misfit(source, f"{name} is {there or 'present'} there and {here} here", meta_model)


def _misfit(source: str, reason: str, meta_model: PreTrainedModel) -> InputError:
    return InputError(f"{source} does not fit this model: {reason}.{_overridden(source, meta_model.config)}")


def _overridden(source: str, config: PreTrainedConfig) -> str:
    """Returns a sentence that names the settings that differ from the source's config, or an empty string."""
    stated, _ = transformers.PreTrainedConfig.get_config_dict(hub.fetch(source, [CONFIG]))
    used = config.to_dict()
    changed = [
        n for n in stated.keys() & used.keys() if n not in _FILE_METADATA and stated[n] != used[n] and n[0] != "_"
    ]
    return (
        f" These differ from its config: {', '.join(f'model.config.{n}' for n in sorted(changed))}." if changed else ""
    )
