"""Maps the keys of a Hugging Face weights file to the tensors in memory, by transformers' conversion mapping."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from transformers import Concatenate, MergeModulelist, PreTrainedModel, WeightConverter

from raynpu.models.causal_lm import transformers_private
from raynpu.models.causal_lm.transformers_private import RenamedKey


@dataclass
class Stack:
    """A tensor whose first axis is the experts. Each is stored in equal parts, such as gate and up, joined by rows."""

    # transformers' pattern for the keys of each part, where `*` stands for the expert's number.
    patterns: list[str]
    # The keys found for each expert and pattern. A sound file has one key for each.
    found: dict[tuple[int, str], list[str]] = field(default_factory=dict)

    def keys_of(self, expert: int) -> list[str]:
        return [self.found[expert, pattern][0] for pattern in self.patterns]

    def misfit(self, name: str, shape: Sequence[int], stored_shapes: Mapping[str, list[int]]) -> str | None:
        """Returns why the stored experts do not make a tensor of that shape, or None."""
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
    """The stored keys of each tensor, by its name in memory."""

    # A tied weight may be stored under any of its names, or under several.
    whole: dict[str, list[str]] = field(default_factory=dict)
    stacks: dict[str, Stack] = field(default_factory=dict)


def stored_keys(renamed: Iterable[RenamedKey], meta_model: PreTrainedModel) -> StoredKeys | None:
    """Matches the stored keys to the model. Returns None if loading does more than rename and stack experts."""
    needed = meta_model.state_dict(keep_vars=True)
    first_names = {id(tensor): name for name, tensor in reversed(needed.items())}
    keys = StoredKeys()
    for key, name, converter, pattern in renamed:
        if converter is not None and not _only_stacks(converter):
            return None
        if name not in needed:
            # Other extras are masks and tables that older releases stored.
            if key.endswith(".weight"):
                keys.whole[name] = [key]
        elif converter is None or pattern is None:
            keys.whole.setdefault(first_names[id(needed[name])], []).append(key)
        else:
            expert = [int(part) for part in key.split(".") if part.isdecimal()][-1]
            stack = keys.stacks.setdefault(name, Stack(converter.source_patterns))
            stack.found.setdefault((expert, pattern), []).append(key)
    return keys


def stacks_to_store(meta_model: PreTrainedModel) -> dict[str, Stack]:
    """Returns the tensors that `save_pretrained` would store expert by expert, with the keys that it would use."""
    converters = list(filter(_only_stacks, transformers_private.weight_converters(meta_model)))
    tensors = meta_model.state_dict()
    stacked = {name: tensors[name].to("meta") for name in transformers_private.converted_names(tensors, converters)}
    stored = transformers_private.to_stored_form(meta_model, stacked) if stacked else {}
    keys = stored_keys(transformers_private.rename_stored_keys(stored, meta_model), meta_model)
    return keys.stacks if keys else {}


def stored_together(names: Collection[str], meta_model: PreTrainedModel) -> list[tuple[str, ...]]:
    """Groups the names of tensors that `save_pretrained` joins into one, such as query, key and value."""
    stored_as = transformers_private.converted_names(names, transformers_private.weight_converters(meta_model))
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(stored_as.get(name, name), []).append(name)
    return [tuple(group) for group in groups.values()]


def _only_stacks(converter: WeightConverter) -> bool:
    """Whether the converter only stacks the experts and concatenates their parts, such as gate and up."""
    operations = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    joins = [(Concatenate, 1)] if len(converter.source_patterns) > 1 else []
    return operations == [(MergeModulelist, 0), *joins] and len(converter.target_patterns) == 1
