"""An export's config.json and generation_config.json, spelt as its source's are, and so that transformers 4 reads them.

transformers 5 has renamed some settings. A reader of the older names would take its defaults for them without a word.
"""

import json
from pathlib import Path
from typing import Any

import transformers

from raynpu.errors import InputError
from raynpu.models.causal_lm import families
from raynpu.models.causal_lm.hf.overrides import old_rope_keys, old_rope_spelling
from raynpu.models.whole_numbers import with_floats

CONFIG = "config.json"
GENERATION = "generation_config.json"
_DTYPE_KEYS = ("dtype", "torch_dtype")
_NOT_SETTINGS = ("model_type", "architectures", "transformers_version", *_DTYPE_KEYS)
# The hybrids whose kinds of layers have been renamed, with the setting that lists those.
_LAYER_LISTS = {"granitemoehybrid": "layer_types", "zamba": "layers_block_type", "zamba2": "layers_block_type"}
_OLD_LAYER_TYPES = {"linear_attention": "mamba", "full_attention": "attention"}


def add_older_names(folder: Path, config_class: Any) -> None:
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


def _write(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")


def _meaning(values: dict[str, Any], config_class: Any) -> dict[str, Any] | None:
    """Returns every setting as transformers works it out from these values, or None if it refuses them."""
    settings = {name: value for name, value in values.items() if name not in _NOT_SETTINGS}
    try:
        meaning = families.build_config(config_class, settings).to_dict()
    except InputError:
        return None
    # An older name that transformers has folded into `rope_parameters` may stay behind as an attribute.
    folded = old_rope_keys(config_class) if meaning.get("rope_parameters") else set()
    return {name: value for name, value in meaning.items() if name not in folded and name[0] != "_"}


def _with_older_names(values: dict[str, Any], config_class: Any) -> dict[str, Any]:
    meaning = _meaning(values, config_class)
    for respell in (_with_declared_names, _with_old_rope, _with_old_layer_types, _without_infinite_defaults):
        # Only what changes nothing for transformers 5.
        if _meaning(respelt := respell(values, config_class), config_class) == meaning:
            values = respelt
    return values


def _with_declared_names(values: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """Such as Qwen3-MoE's `num_experts`, which transformers 5 saves as `num_local_experts`."""
    declared = {families.field_for(config_class, name): value for name, value in values.items()}
    return values | {name: value for name, value in declared.items() if name not in values}


def _with_old_rope(values: dict[str, Any], config_class: Any) -> dict[str, Any]:
    rope = old_rope_spelling(values["rope_parameters"], config_class) if values.get("rope_parameters") else {}
    return values | {name: value for name, value in rope.items() if name not in values}


def _with_old_layer_types(values: dict[str, Any], config_class: Any) -> dict[str, Any]:
    if not (name := _LAYER_LISTS.get(config_class.model_type)) or not values.get(name):
        return values
    return values | {name: [_OLD_LAYER_TYPES.get(kind, kind) for kind in values[name]]}


def _without_infinite_defaults(values: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """transformers 5 writes infinity as an object, which 4 takes for the value."""
    return {name: value for name, value in values.items() if '"__float__"' not in json.dumps(value)}


def _merged_config(stated: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    family = written.get("model_type")
    if stated.get("model_type") != family or family not in transformers.CONFIG_MAPPING:
        return written
    config_class = transformers.CONFIG_MAPPING[family]
    merged = with_floats(config_class, {name: value for name, value in stated.items() if name not in families.FOREIGN})
    before = _meaning(merged, config_class) or {}
    after = _meaning(written, config_class) or {}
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
        if after and after.items() <= (_meaning(candidate, config_class) or {}).items():
            return candidate
    return written


def _merged_generation(stated: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    before, after = (transformers.GenerationConfig.from_dict(dict(values)).to_dict() for values in (stated, written))
    changed = [name for name in after if before.get(name) != after[name] and name[0] != "_"]
    return stated | {name: after[name] for name in changed if name != "transformers_version"}
