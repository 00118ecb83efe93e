"""Merges files, mappings and `key=value` overrides into one unchecked tree."""

import copy
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic import BaseModel

from raynpu.config.optimization import CustomOptimizerConfig, OptimizerConfig, ScheduleConfig
from raynpu.config.schema import Config
from raynpu.config.text import check_size, parse_yaml, read_mapping
from raynpu.errors import InputError
from raynpu.formats.config import Tree, migrate_layer
from raynpu.plugins import import_path, is_import_path
from raynpu.redaction import redact

Layer = str | os.PathLike[str] | Mapping[str, Any] | BaseModel

# Ray's names for labels and resources may hold dots, slashes and colons, as ray.io/accelerator-type does.
_RAY_NAME = re.compile(r"(cluster)\.(labels|resources)\.([\w./:-]+)")
_OVERRIDE = re.compile(rf"({_RAY_NAME.pattern}|[\w-]+(?:\.[\w-]+)*)=.*", re.DOTALL)
_CLASS_KEYS = ("task", "optimizer.name", "callbacks", "callbacks.name", "log.trackers", "log.trackers.name")
# Keys that are alternatives: setting one drops the others of earlier layers.
_ALTERNATIVES = [
    ("train", {"steps", "epochs", "tokens"}),
    ("data", {"val", "split", "val_fraction"}),
    ("schedule", {"warmup_steps", "warmup_epochs", "warmup_ratio"}),
    ("eval", {"every", "every_epochs"}),
    ("checkpoint", {"every", "every_epochs"}),
]


@dataclass
class Draft:
    """The merged layers, before validation."""

    tree: Tree = field(default_factory=dict)
    # What was typed for each override, so that `run.name=007` can stay text.
    typed: dict[str, str] = field(default_factory=dict)
    # The `task`, `model` and `data` that each change of task has dropped. A subclass of that task gets them back.
    replaced_tasks: list[Tree] = field(default_factory=list)

    def add(self, later: Tree) -> None:
        if _changes(self.tree, later, "task"):
            self.replaced_tasks.append({key: self.tree[key] for key in ("task", "model", "data") if key in self.tree})
        self.tree = merge(self.tree, later)

    def extend(self, later: "Draft") -> None:
        for tree in [*later.replaced_tasks, later.tree]:
            self.add(tree)
        self.typed |= later.typed


def is_override(layer: Layer) -> bool:
    return isinstance(layer, str) and bool(_OVERRIDE.fullmatch(layer)) and not os.path.isfile(layer)


def collect(layers: Iterable[Layer]) -> Draft:
    """Merges the files and mappings from left to right, and then applies the overrides."""
    draft = Draft()
    for layer in sorted(layers, key=is_override):
        if is_override(layer):
            name, text = str(layer).split("=", 1)
            draft.typed[name] = text
            draft.add(migrate_layer(nest({name: _override_value(name, text)})))
        else:
            draft.add(migrate_layer(_read(layer)))
    return draft


def merge(earlier: Tree, later: Tree) -> Tree:
    """Returns `later` merged over `earlier`, without the earlier keys that a later choice makes obsolete."""
    return _overlay(_without_old_choices(earlier, later), later)


def section_of(tree: Tree, name: str) -> Tree:
    """Returns that section of an unchecked tree, or an empty one where it is missing or no mapping."""
    return tree[name] if isinstance(tree.get(name), dict) else {}


def nest(flat: Mapping[str, Any]) -> Tree:
    """Turns dotted keys into a tree: `{"a.b": 1}` becomes `{"a": {"b": 1}}`."""
    tree: Tree = {}
    for name, value in flat.items():
        of_ray = _RAY_NAME.fullmatch(str(name))
        for part in reversed(of_ray.groups() if of_ray else str(name).split(".")):
            value = {part: value}
        check_size(value, str(name)[:80])
        tree = _overlay(tree, value)
    return tree


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each leaf of a tree with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def as_overrides(layers: Iterable[Layer]) -> list[str]:
    """Returns the same settings as `key=value` arguments, for another process."""
    draft = collect(layers)
    overrides = []
    for tree in [*draft.replaced_tasks, draft.tree]:
        typed = draft.typed if tree is draft.tree else {}
        # The task comes first, since a change of task drops the `model` and `data` before it.
        for key, value in sorted(flatten(tree), key=lambda item: item[0] != "task"):
            overrides.append(f"{key}={typed.get(key) or json.dumps(value, ensure_ascii=False, default=str)}")
    return overrides


def _read(layer: Layer) -> Tree:
    if isinstance(layer, BaseModel):
        return layer.model_dump(mode="json")
    if isinstance(layer, Mapping):
        tree = _with_import_paths(nest(layer))
    elif not os.path.exists(layer) and not re.search(r"/|\.(ya?ml|json)$", str(layer)):
        raise InputError(f"{redact(str(layer))} is neither a config file nor a key=value override.")
    else:
        tree = nest(read_mapping(os.fspath(layer)))
    # A section whose lines are all commented out reads as null.
    return {name: value for name, value in tree.items() if value is not None or name not in Config.model_fields}


def _with_import_paths(value: Any, key: str = "") -> Any:
    """Replaces each class by its import path. From Python, either may be given."""
    if isinstance(value, type) and key in _CLASS_KEYS:
        return import_path(value)
    if isinstance(value, dict):
        return {name: _with_import_paths(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple) and key in _CLASS_KEYS:
        return [_with_import_paths(item, key) for item in value]
    return value


def _override_value(name: str, text: str) -> object:
    """Parses an override's text as YAML if it looks like a collection, a quoted string, a number, a boolean or null."""
    if text.startswith(("[", "{", "'", '"')) and text.endswith(("]", "}", "'", '"')):
        return parse_yaml(text, f"The value of {name}")
    if re.fullmatch(r"[-+.\d][-+\w.]*|null|true|false|~|", text, re.IGNORECASE):
        try:
            value = parse_yaml(text, name)
        except InputError:
            return text
        if value is None or isinstance(value, int | float):
            return value
    return text


def _overlay(earlier: Tree, later: Tree) -> Tree:
    merged = dict(earlier)
    for name, value in later.items():
        both_trees = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = _overlay(merged[name], value) if both_trees else value
    return merged


def _changes(old: Tree, new: Tree, name: str) -> bool:
    return name in old and name in new and old[name] != new[name]


def _without_old_choices(earlier: Tree, later: Tree) -> Tree:
    """Drops the keys of `earlier` that belong to a task, family, optimizer or schedule that `later` replaces.

    It also drops a key whose alternative `later` sets, such as `train.steps` for `train.epochs`.
    """
    kept = copy.deepcopy(earlier)

    if _changes(kept, later, "task"):
        kept = {name: value for name, value in kept.items() if name not in ("model", "data")}
    if _changes(section_of(kept, "model"), section_of(later, "model"), "family"):
        for name in ("config", "extra_config"):
            kept["model"].pop(name, None)
    for name in ("optimizer", "schedule"):
        default = {"name": Config.model_fields[name].default.name}
        old = section_of(kept, name)
        new = section_of(later, name)
        if _changes(default | old, new, "name"):
            for stale in _fields_of(name, (default | old)["name"]) - _fields_of(name, new["name"]):
                old.pop(stale, None)
            old.pop("arguments", None)
    for name, alternatives in _ALTERNATIVES:
        # An interval of null means "never", whereas any other null only unsets its key.
        is_never = "every" in alternatives and "every" in section_of(later, name)
        if is_never or any(section_of(later, name).get(alternative) is not None for alternative in alternatives):
            for alternative in alternatives - section_of(later, name).keys():
                section_of(kept, name).pop(alternative, None)
    return kept


def _fields_of(section: str, choice: object) -> set[str]:
    """Returns the keys that the optimizer or schedule named `choice` accepts."""
    if section == "optimizer" and is_import_path(str(choice)):
        return set(CustomOptimizerConfig.model_fields)
    for option in get_args(OptimizerConfig if section == "optimizer" else ScheduleConfig):
        if choice in get_args(option.model_fields["name"].annotation):
            return set(option.model_fields)
    return set()
