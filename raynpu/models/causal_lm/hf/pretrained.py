"""Reads models from Hugging Face names and folders. It reads only safetensors, and runs no code from the source."""

from __future__ import annotations

import copy
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError

from raynpu.config.layers import Tree
from raynpu.data import hub
from raynpu.distributed.meta_init import RowWeights
from raynpu.errors import InputError
from raynpu.models.causal_lm import families, transformers_private
from raynpu.models.causal_lm.hf.config_files import CONFIG, GENERATION
from raynpu.models.causal_lm.hf.quantized import quantization_of
from raynpu.models.causal_lm.hf.stored_keys import Stack, stored_keys
from raynpu.models.causal_lm.hf.untrained import text_model_keys
from raynpu.models.causal_lm.hf.weight_files import FLOATS, NoWeights, WeightFiles, no_weights, stated_config
from raynpu.models.causal_lm.hf.wrapper import TEXT_CONFIG, TIED, Wrapper, wrapper_of
from raynpu.models.whole_numbers import with_floats

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
# These describe the files and not the model, and an export has its own.
_FILE_METADATA = ("model_type", "architectures", "transformers_version", "dtype", "torch_dtype", *families.FOREIGN)


def config_layer(source: str) -> Tree:
    """Returns the config layer, with the `model` section and the tokenizer, that describes the model at `source`.

    Of a wrapper, it describes the text model.
    """
    folder = hub.fetch(source, [CONFIG, GENERATION])
    try:
        stated = stated_config(source)
        if stated.get("auto_map") and stated.get("model_type") not in transformers.CONFIG_MAPPING:
            raise InputError(
                f"{source} brings its own code, which raynpu runs only as a `task:` that you write and name."
            )
        wrapper = wrapper_of(stated)
        model = _text_model_section(source, wrapper) if wrapper else _model_section(stated, _config_of(folder, stated))
        generation = _generation_settings(folder, stated)
    except InputError:
        raise
    except Exception as error:  # Its validators raise errors of their own kinds.
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"{source} is no run, checkpoint, or Hugging Face model that opens: {reason}") from None
    quantization_of(stated, source)
    if os.path.isdir(source):
        # Reading a header refuses a quantized tensor without scales. Whoever needs the weights reports other faults.
        with suppress(NoWeights):
            stored = WeightFiles(source)
            for key in stored.keys:
                stored.header(key)
    layer = {"task": "lm", "model": model | {"generation": generation}}
    if hub.is_name(source) or any(os.path.exists(os.path.join(source, name)) for name in _TOKENIZER_FILES):
        layer["data"] = {"tokenizer": source}
    return layer


def _config_of(folder: str, stated: Tree) -> PreTrainedConfig:
    if stated.get("model_type") in transformers.CONFIG_MAPPING:
        families.class_of(stated["model_type"])
    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except StrictDataclassError:
        config_class = families.class_of(stated["model_type"])
        return config_class.from_dict(with_floats(config_class, copy.deepcopy(stated)))


def _text_model_section(source: str, wrapper: Wrapper) -> Tree:
    """Returns the `model` section for a wrapper's text model."""
    wrapper.check()
    settings = wrapper.text_settings()
    # The two configs may disagree, as in Mistral Small 3.1. An output layer that is stored is then the one that counts.
    if wrapper.ties_embeddings != bool(getattr(wrapper.text_config, TIED, False)):
        head = wrapper.model.get_output_embeddings().weight
        names = {name for name, weight in wrapper.model.named_parameters(remove_duplicate=False) if weight is head}
        stored = {wrapper.outer_name(each.name) for each in wrapper.text_keys(WeightFiles(source).keys)}
        settings[TIED] = not names <= stored
    return _model_section(settings, wrapper.text_config)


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
    stored = WeightFiles(source)
    wrapper = wrapper_of(stated_config(source))
    renamed = text_model_keys(stored, wrapper, meta_model)
    headers = {each.key: stored.header(each.key) for each in renamed}
    try:
        keys = stored_keys(renamed, meta_model)
        if keys is None:
            return _converted(stored, list(headers), wrapper, meta_model)
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        raise no_weights(source, error) from None
    needed = meta_model.state_dict()
    stored_shapes = {key: header.shape for key, header in headers.items()}
    shapes = {name: stored_shapes[first] for name, (first, *_) in keys.whole.items()}
    for name, stack in keys.stacks.items():
        if name in shapes:
            raise _misfit(source, f"{name} is stored both whole and expert by expert", meta_model)
        if misfit := stack.misfit(name, needed[name].shape, stored_shapes):
            raise _misfit(source, misfit, meta_model)
        shapes[name] = list(needed[name].shape)
    _check_fit(source, shapes, meta_model)
    for name, (key, *_) in keys.whole.items():
        if needed[name].is_floating_point() and headers[key].dtype not in FLOATS:
            raise stored.not_floats(key, headers[key].dtype)

    def read(name: str, rows: range | None) -> torch.Tensor:
        if name in keys.stacks:
            return _load_experts(stored, keys.stacks[name], shapes[name], rows)
        first, *others = keys.whole[name]
        tensor = stored.load(first, rows)
        for other in others:
            if headers[other].shape != shapes[name] or not torch.equal(stored.load(other, rows), tensor):
                raise _not_tied(source, first, other)
        return tensor.float() if needed[name].is_floating_point() else tensor.to(needed[name].dtype)

    return RowWeights(shapes, read)


def weights_as_named(source: str, meta_model: PreTrainedModel) -> Mapping[str, torch.Tensor]:
    """Does what `weights` does for the export of a changed model, whose keys are already the names in memory."""
    stored = WeightFiles(source)
    shapes = {name: stored.header(name).shape for name in stored.keys}
    _check_fit(source, shapes, meta_model)

    def read(name: str, rows: range | None) -> torch.Tensor:
        tensor = stored.load(name, rows)
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    return RowWeights(shapes, read)


def _load_experts(stored: WeightFiles, stack: Stack, shape: list[int], experts: range | None) -> torch.Tensor:
    """Reads the given experts, or all for None, into one fp32 tensor."""
    experts = range(shape[0]) if experts is None else experts
    stacked = torch.empty(len(experts), *shape[1:], dtype=torch.float32)
    for place, expert in enumerate(experts):
        stacked[place] = torch.cat([stored.load(key).float() for key in stack.keys_of(expert)])
    return stacked


def _not_tied(source: str, one: str, other: str) -> InputError:
    return InputError(
        f"{source} has different values for {one} and {other}. Set model.config.tie_word_embeddings=false."
    )


def _converted(
    stored: WeightFiles, keys: list[str], wrapper: Wrapper | None, meta_model: PreTrainedModel
) -> dict[str, torch.Tensor]:
    """Loads the whole model with transformers, for a family whose tensors it rearranges. `keys` are those needed."""
    source = stored.source
    logging.getLogger("raynpu").warning("transformers rearranges the weights of %s, so they are loaded whole.", source)
    transformers.utils.logging.disable_progress_bar()
    model, report = type(wrapper.model if wrapper else meta_model).from_pretrained(
        None,
        config=copy.deepcopy(wrapper.config if wrapper else meta_model.config),
        state_dict={key: stored.load(key) for key in (stored.keys if wrapper else keys)},
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    given = {name: tensor for name, tensor in model.state_dict().items() if name not in report["missing_keys"]}
    shapes = {name: list(tensor.shape) for name, tensor in given.items()}
    shapes |= {name: list(there) for name, there, _ in report["mismatched_keys"]}
    shapes |= {name: [] for name in report["unexpected_keys"] if name.endswith(".weight")}
    # The name in `meta_model` of each tensor that is meant for it.
    names = {name: inner for name in shapes if (inner := wrapper.text_name(name) if wrapper else name)}
    _check_fit(source, {inner: shapes[name] for name, inner in names.items()}, meta_model)
    separate = {names[name] for name, _ in model.named_parameters() if name in names}
    if untied := separate - dict(meta_model.named_parameters()).keys():
        raise _not_tied(source, min(untied), "the embeddings")
    return {inner: given[name] for name, inner in names.items()}


def _check_fit(source: str, given: dict[str, list[int]], meta_model: PreTrainedModel) -> None:
    shapes = {name: list(tensor.shape) for name, tensor in meta_model.state_dict().items()}
    for name in sorted(given.keys() | dict(meta_model.named_parameters()).keys()):
        if (there := given.get(name, "absent")) != (here := shapes.get(name, "absent")):
            raise _misfit(source, f"{name} is {there or 'present'} there and {here} here", meta_model)


def _misfit(source: str, reason: str, meta_model: PreTrainedModel) -> InputError:
    return InputError(f"{source} does not fit this model: {reason}.{_overridden(source, meta_model.config)}")


def _overridden(source: str, config: PreTrainedConfig) -> str:
    """Returns a sentence that names the settings that differ from the source's config, or an empty string."""
    whole = stated_config(source)
    stated = whole.get(TEXT_CONFIG) or whole
    used = config.to_dict()
    changed = [
        n for n in stated.keys() & used.keys() if n not in _FILE_METADATA and stated[n] != used[n] and n[0] != "_"
    ]
    return (
        f" These differ from its config: {', '.join(f'model.config.{n}' for n in sorted(changed))}." if changed else ""
    )
