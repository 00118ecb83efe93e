"""Adjusts an export's config.json and generation_config.json to its source's spelling, and for transformers 4.

transformers 5 has renamed some settings. A reader of the older names would silently use its defaults for them.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import transformers

from raynpu.config.layers import Tree
from raynpu.errors import InputError
from raynpu.models.causal_lm import families
from raynpu.models.causal_lm.hf.overrides import old_rope_keys, old_rope_spelling
from raynpu.models.causal_lm.hf.wrapper import TEXT_CONFIG, TIED, Wrapper, without_foreign_keys
from raynpu.models.whole_numbers import with_floats

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

CONFIG = "config.json"
GENERATION = "generation_config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_SETTINGS = ("model_type", "architectures", "transformers_version", *_DTYPE_KEYS)
# The hybrids whose kinds of layers have been renamed, with the setting that lists those.
_LAYER_LISTS = {"granitemoehybrid": "layer_types", "zamba": "layers_block_type", "zamba2": "layers_block_type"}
_OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def add_older_names(folder: Path, config_class: type[PreTrainedConfig]) -> None:
    """Adds to a config.json that transformers 5 has written the names that transformers 4 reads."""
    written = json.loads((folder / CONFIG).read_bytes())
    _write(folder / CONFIG, _with_older_names(written, config_class))


def keep_source_keys(folder: Path, source_files: dict[str, bytes]) -> None:
    """Puts the source's two files in place of those in the folder, with the values that the run has changed."""
    for name, merge in ((CONFIG, _merged_config), (GENERATION, _merged_generation)):
        if name in source_files and (folder / name).exists():
            stated = json.loads(source_files[name])
            merged = merge(stated, json.loads((folder / name).read_bytes()))
            if json.dumps(merged) == json.dumps(stated):
                (folder / name).write_bytes(source_files[name])
            else:
                _write(folder / name, merged)


def wrap_config(folder: Path, wrapper: Wrapper) -> None:
    """Replaces the text model's config.json by the wrapper's, with the values that the run has changed."""
    written = json.loads((folder / CONFIG).read_bytes())
    before = wrapper.text_settings()
    after = _merged_config(before, written)
    changed = {name: value for name, value in after.items() if name not in before or before[name] != value}
    changed.pop("architectures", None)
    outer = without_foreign_keys(wrapper.stated)
    # Some wrappers repeat a setting of their text model, such as the size of the vocabulary.
    outer |= {name: value for name, value in changed.items() if name in outer and outer[name] == before.get(name)}
    text = outer.get(TEXT_CONFIG) or before
    outer[TEXT_CONFIG] = {name: value for name, value in text.items() if name in after} | changed
    outer |= dict.fromkeys([key for key in _DTYPE_KEYS if key in outer] or ["dtype"], written["dtype"])
    meant = _resolved_settings(written, type(wrapper.text_config)) or {}
    if TIED in meant and (TIED in outer or wrapper.ties_embeddings != meant[TIED]):
        outer[TIED] = meant[TIED]
    read_back = _resolved_settings(Wrapper(outer).text_settings(), type(wrapper.text_config)) or {}
    if overruled := [name for name, value in meant.items() if read_back.get(name) != value]:
        raise InputError(
            f"A {wrapper.family} would not have the run's model.config.{overruled[0]}, so the export would be another "
            "model. Set model.text_only=true to export the text model alone."
        )
    _write(folder / CONFIG, outer)


def _write(file: Path, values: Tree) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")


def _resolved_settings(values: Tree, config_class: type[PreTrainedConfig]) -> Tree | None:
    """Returns every setting as transformers works it out from these values, or None if it refuses them."""
    settings = {name: value for name, value in values.items() if name not in _NOT_SETTINGS}
    try:
        meaning = families.build_config(config_class, settings).to_dict()
    except InputError:
        return None
    # An older name that transformers has folded into `rope_parameters` may stay behind as an attribute.
    folded = old_rope_keys(config_class) if meaning.get("rope_parameters") else set()
    return {name: value for name, value in meaning.items() if name not in folded and name[0] != "_"}


def _with_older_names(values: Tree, config_class: type[PreTrainedConfig]) -> Tree:
    """Returns the values with transformers 4's spellings, where those change nothing for transformers 5."""
    meaning = _resolved_settings(values, config_class)
    for respell in (_with_declared_names, _with_old_rope, _with_old_layer_types, _without_infinite_defaults):
        if _resolved_settings(respelt := respell(values, config_class), config_class) == meaning:
            values = respelt
    return values


def _with_declared_names(values: Tree, config_class: type[PreTrainedConfig]) -> Tree:
    """Adds each setting's declared name, such as Qwen3-MoE's `num_experts` beside the saved `num_local_experts`."""
    declared = {families.field_for(config_class, name): value for name, value in values.items()}
    return values | {name: value for name, value in declared.items() if name not in values}


def _with_old_rope(values: Tree, config_class: type[PreTrainedConfig]) -> Tree:
    rope = old_rope_spelling(values["rope_parameters"], config_class) if values.get("rope_parameters") else {}
    return values | {name: value for name, value in rope.items() if name not in values}


def _with_old_layer_types(values: Tree, config_class: type[PreTrainedConfig]) -> Tree:
    if not (name := _LAYER_LISTS.get(config_class.model_type)) or not values.get(name):
        return values
    return values | {name: [_OLD_LAYER_TYPES.get(kind, kind) for kind in values[name]]}


def _without_infinite_defaults(values: Tree, config_class: type[PreTrainedConfig]) -> Tree:
    """Drops infinite values. transformers 5 writes infinity as a JSON object, which 4 would take literally."""
    return {name: value for name, value in values.items() if '"__float__"' not in json.dumps(value)}


def _merged_config(stated: Tree, written: Tree) -> Tree:
    """Returns the source's config with the run's changes, or the written one if that merge would mean another model."""
    family = written.get("model_type")
    # A wrapper's config has been merged already.
    if stated.get("model_type") != family or family not in transformers.CONFIG_MAPPING or families.is_wrapper(family):
        return written
    config_class = transformers.CONFIG_MAPPING[family]
    merged = with_floats(config_class, {name: value for name, value in stated.items() if name not in families.FOREIGN})
    before = _resolved_settings(merged, config_class) or {}
    after = _resolved_settings(written, config_class) or {}
    for name in (name for name in after if name not in before or before[name] != after[name]):
        if name == "rope_parameters":
            names = {*old_rope_keys(config_class), name}
        else:
            field = families.field_for(config_class, name)
            names = {other for other in [*merged, *written] if families.field_for(config_class, other) == field}
        merged = {key: value for key, value in merged.items() if key not in names or key in written}
        merged |= {key: written[key] for key in sorted(names) if key in written}
    merged |= dict.fromkeys([key for key in _DTYPE_KEYS if key in stated] or ["dtype"], written["dtype"])
    merged["architectures"] = written["architectures"]
    merged = _with_older_names(merged, config_class)
    as_stated = {name: value for name, value in merged.items() if name != "rope_parameters" or name in stated}
    for candidate in (as_stated, merged):
        # A source may have keys that the run lacks, and that no model reads.
        if after and after.items() <= (_resolved_settings(candidate, config_class) or {}).items():
            return candidate
    return written


def _merged_generation(stated: Tree, written: Tree) -> Tree:
    before, after = (transformers.GenerationConfig.from_dict(dict(values)).to_dict() for values in (stated, written))
    changed = [name for name in after if before.get(name) != after[name] and name[0] != "_"]
    return stated | {name: after[name] for name in changed if name != "transformers_version"}
