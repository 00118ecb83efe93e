"""Which keys of a Hugging Face file make each tensor in memory, by transformers' conversion mapping."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass
class Stack:
    """A tensor whose first axis is the experts. Each is stored in equal parts, such as gate and up, joined by rows."""

    # transformers' pattern for the keys of each part, where `*` stands for the expert's number.
    patterns: list[str]
    # By expert and pattern. A sound file has one key for each.
    found: dict[tuple[int, str], list[str]] = field(default_factory=dict)

    def keys_of(self, expert: int) -> list[str]:
        return [self.found[expert, pattern][0] for pattern in self.patterns]

    def misfit(self, name: str, shape: Sequence[int], stored_shapes: Mapping[str, list[int]]) -> str | None:
        """Why the stored experts do not make a tensor of that shape, or None."""
        experts = shape[0]
        part_shape = [shape[1] // len(self.patterns), *shape[2:]]
        for (expert, _), (key, *others) in self.found.items():
            if others:
                return f"one expert is stored twice, as {key} and {others[0]}"
            if expert >= experts:
                return f"{key} is there, and {name} has {experts} experts here"
            if stored_shapes[key] != part_shape:
                return f"{key} is {stored_shapes[key]} there and {part_shape} here"
        for expert in range(experts):
            for pattern in self.patterns:
                if (expert, pattern) not in self.found:
                    ending = pattern.replace("*", str(expert)).replace("\\", "").lstrip(".")
                    return f"{name} lacks expert {expert} there, since its layer has no {ending}"
        return None


@dataclass
class StoredKeys:
    # A tied weight may be stored under any of its names, or under several.
    whole: dict[str, list[str]] = field(default_factory=dict)
    stacks: dict[str, Stack] = field(default_factory=dict)


def stored_keys(stored: Iterable[str], meta_model: Any) -> StoredKeys | None:
    """By the names in memory. None if transformers does more than rename tensors and stack experts as it loads them."""
    steps = get_model_conversion_mapping(meta_model)
    needed = meta_model.state_dict(keep_vars=True)
    renamings, converters = ([s for s in steps if isinstance(s, kind)] for kind in (WeightRenaming, WeightConverter))
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    first_names = {id(tensor): name for name, tensor in reversed(needed.items())}
    ignored = meta_model._keys_to_ignore_on_load_unexpected or ()
    keys = StoredKeys()
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, meta_model.base_model_prefix, needed)
        if name not in needed and key in needed:
            name = key
            pattern = None
        # Such as DeepSeek-V3's layer for multi-token prediction.
        if name not in needed and any(re.search(unused, name) for unused in ignored):
            continue
        if pattern is not None and not _only_stacks(converter_of[pattern]):
            return None
        if name not in needed:
            # Other extras are masks and tables that older releases stored.
            if key.endswith(".weight"):
                keys.whole[name] = [key]
        elif pattern is None:
            keys.whole.setdefault(first_names[id(needed[name])], []).append(key)
        else:
            expert = [int(part) for part in key.split(".") if part.isdecimal()][-1]
            stack = keys.stacks.setdefault(name, Stack(converter_of[pattern].source_patterns))
            stack.found.setdefault((expert, pattern), []).append(key)
    return keys


def stacks_to_store(meta_model: Any) -> dict[str, Stack]:
    """The tensors that `save_pretrained` would store expert by expert, with the keys that it would give them."""
    steps = get_model_conversion_mapping(meta_model, add_legacy=False)
    reverses = [step.reverse_transform() for step in steps if isinstance(step, WeightConverter) and _only_stacks(step)]
    stacked = {
        name: tensor.to("meta")
        for name, tensor in meta_model.state_dict().items()
        if any(reverse.rename_source_key(name)[1] for reverse in reverses)
    }
    keys = stored_keys(revert_weight_conversion(meta_model, stacked), meta_model) if stacked else None
    return keys.stacks if keys else {}


def stored_together(names: Iterable[str], meta_model: Any) -> list[tuple[str, ...]]:
    """The names in groups. `save_pretrained` joins those of a group, such as query, key and value, into one tensor."""
    steps = reversed(get_model_conversion_mapping(meta_model, add_legacy=False))
    reverses = [step.reverse_transform() for step in steps if isinstance(step, WeightConverter)]
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(rename_source_key(name, [], reverses)[0], []).append(name)
    return [tuple(group) for group in groups.values()]


def _only_stacks(converter: WeightConverter) -> bool:
    operations = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    joins = [(Concatenate, 1)] if len(converter.source_patterns) > 1 else []
    return operations == [(MergeModulelist, 0), *joins] and len(converter.target_patterns) == 1
