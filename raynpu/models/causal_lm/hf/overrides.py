"""Lets `model.config` override the config of a SOURCE, whichever spelling each uses.

transformers takes old and new names for a setting, and silently keeps one if both are given. So the SOURCE's config is
restated in the user's spelling before the two are merged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from raynpu.config.layers import Tree, merge
from raynpu.errors import InputError
from raynpu.models.causal_lm.families import build_config, class_of, field_for, old_rope_names

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def restated(model: Tree, user: object) -> Tree:
    """Returns the SOURCE's `model` section in the user's spelling, ready for the user's to be merged over it."""
    if not isinstance(user, dict) or not isinstance(user.get("config"), dict):
        return model
    if user.get("family", family := model.get("family", "gpt_neox")) != family:
        return model
    base = model.get("config", {})
    extra = model.get("extra_config", {})
    # A resumed run's overrides are in its own config already.
    changes = {name: value for name, value in user["config"].items() if _merged(base, {name: value}) != base}
    if not changes:
        return model
    config_class = class_of(family)

    def build(values: Tree) -> PreTrainedConfig:
        return build_config(config_class, {field_for(config_class, n): v for n, v in (extra | values).items()})

    taken = {field_for(config_class, name) for name in changes}
    kept = {
        name: value for name, value in base.items() if name in changes or field_for(config_class, name) not in taken
    }
    kept = _with_rope_as(user["config"], changes, kept, config_class, build)
    for name in changes:
        _check_effect(name, _merged(kept, user["config"]), base, build)
    # transformers applies such an override to the generation settings too.
    generation = {name: changes.get(name, value) for name, value in model.get("generation", {}).items()}
    return model | {"config": kept, "generation": generation}


def old_rope_keys(config_class: type[PreTrainedConfig]) -> set[str]:
    """Returns the keys that `rope_parameters` has taken the place of."""
    return {*old_rope_names(config_class).values(), "rope_scaling", _local_theta(config_class)}


def old_rope_spelling(rope: Tree, config_class: type[PreTrainedConfig]) -> Tree:
    """Returns `rope_parameters` under the older keys. Those cannot express everything, so callers check the result."""
    names = old_rope_names(config_class)
    main = rope.get("full_attention") or rope
    old = {name: main[entry] for entry, name in names.items() if entry in main}
    if "sliding_attention" in rope and (local := rope["sliding_attention"] or {}) != main:
        old[_local_theta(config_class)] = local.get("rope_theta")
    scaling = {name: value for name, value in main.items() if name not in names}
    return old | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}


def _local_theta(config_class: type[PreTrainedConfig]) -> str:
    """Returns the older name for the rotary base of sliding-window layers. Most families use Gemma 3's."""
    return "local_rope_theta" if config_class.model_type == "modernbert-decoder" else "rope_local_base_freq"


def _merged(base: Tree, changes: Tree) -> Tree:
    return dict(merge({"config": base}, {"config": changes})["config"])


def _with_rope_as(
    user: Tree,
    changes: Tree,
    base: Tree,
    config_class: type[PreTrainedConfig],
    build: Callable[[Tree], PreTrainedConfig],
) -> Tree:
    """Returns `base` with its rotary settings in the spelling, old or new, that the user's overrides have."""
    old_names = old_rope_keys(config_class)
    if not changes.keys() & {*old_names, "rope_parameters"}:
        return base
    rope = getattr(build(base), "rope_parameters", None)
    if not rope:
        return base
    others = {name: value for name, value in base.items() if name not in {*old_names, "rope_parameters"}}
    if not (used := sorted(user.keys() & old_names)):
        return others | {"rope_parameters": _without_replaced(rope, user["rope_parameters"])}
    old = old_rope_spelling(rope, config_class)
    scaling = old.pop("rope_scaling")
    scaled = {"rope_scaling": scaling} if scaling else {}
    if "rope_parameters" in user or build(others | old | scaled).rope_parameters != rope:
        raise InputError(
            f"model.config.{used[0]} is an older name, which does not go with these rotary settings: {rope}.\n"
            "Set model.config.rope_parameters instead."
        )
    return others | old | ({} if "rope_scaling" in user else scaled)


def _without_replaced(rope: Tree, user: object) -> Tree:
    """Drops the SOURCE's rotary scaling if the user names a scaling, which must inherit none of its factors."""
    if not isinstance(user, dict):
        return rope
    if user.keys() & {"rope_type", "type"} and "rope_type" in rope:
        return {name: value for name, value in rope.items() if name in ("rope_theta", "partial_rotary_factor")}
    is_by_layer = "rope_type" not in rope
    if is_by_layer and (stray := user.keys() - rope.keys()):
        raise InputError(f"model.config.rope_parameters.{min(stray)} must be given under one of {', '.join(rope)}.")
    return {name: _without_replaced(v, user.get(name)) if isinstance(v, dict) else v for name, v in rope.items()}


def _check_effect(name: str, merged: Tree, base: Tree, build: Callable[[Tree], PreTrainedConfig]) -> None:
    """Refuses an override that only steers a list of layer types, where the SOURCE states that list."""
    without = {key: value for key, value in merged.items() if key != name} | {k: base[k] for k in {name} & base.keys()}
    for listed in (key for key in base if key.endswith("_types") and merged.get(key) == base[key] and base[key]):
        try:
            derived = [getattr(build(values | {listed: None}), listed) for values in (merged, without)]
        except InputError:
            continue
        if derived[0] != derived[1] and derived[0] != base[listed]:
            raise InputError(
                f"model.config.{name} would have no effect, since the model states its {listed}.\n"
                f"Set model.config.{listed}=null too, to have them worked out again."
            )
