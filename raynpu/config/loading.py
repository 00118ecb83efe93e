"""Loads a checked config from the user's files, mappings and overrides."""

import os
from collections.abc import Callable, Iterable

from raynpu.config.combinations import check_combinations
from raynpu.config.deepspeed_json import DeepSpeedFile
from raynpu.config.layers import Layer, collect, flatten, merge
from raynpu.config.schema import Config
from raynpu.config.settings import GivenKeys
from raynpu.config.validation import validate
from raynpu.errors import InputError

SectionTypes = Callable[[str], tuple[type, type]]


def load_config(
    layers: Iterable[Layer],
    section_types: SectionTypes | None = None,
    defaults: Iterable[Layer] = (),
    partial: bool = False,
    is_stored: bool = False,
) -> Config:
    """Merges and validates a config.

    Args:
        layers: The user's settings. A DeepSpeed file that they name fills what they leave unset.
        section_types: Returns a task's types of `model` and `data`. Without it, those two sections are not checked.
        defaults: The settings under both the layers and the DeepSpeed file.
        partial: Whether a SOURCE's config is still to become the base, so that settings need not go together yet.
        is_stored: Whether `defaults` are a run's own settings, which yield only to what the DeepSpeed file states.
    """
    user = collect(layers)
    draft = collect(defaults)
    deepspeed_file = dict(flatten(user.tree)).get("engine.deepspeed_config")
    filled = {}
    if deepspeed_file and isinstance(deepspeed_file, str):
        filled = DeepSpeedFile(os.path.expanduser(deepspeed_file)).settings(
            user.tree, draft.tree if is_stored else None
        )
    draft.add(filled)
    draft.extend(user)
    draft.add(filled)
    # The common sections come first, since importing the task takes seconds.
    config = validate(draft)
    if not partial:
        check_combinations(config)
    if section_types is None:
        return config
    types = section_types(config.task)
    for replaced in reversed(draft.replaced_tasks):
        if replaced["task"] == "dpo" and not _inherits_sections(types, "dpo", section_types):
            # Its sections extend those of `lm`, so the layers before it may still apply.
            continue
        if not _inherits_sections(types, replaced["task"], section_types):
            break
        draft.tree = merge(replaced | {"task": config.task}, draft.tree)
    given = frozenset(key for tree in (user.tree, filled) for key, _ in flatten(tree))
    return validate(draft, *types).with_given(GivenKeys(given, over_stored=is_stored))


def _inherits_sections(types: tuple[type, type], earlier_task: object, section_types: SectionTypes) -> bool:
    """Returns whether a task's `model` and `data` types extend an earlier layer's task's, as a subclass's would."""
    try:
        earlier_types = section_types(str(earlier_task))
    except InputError:
        return False
    return all(
        isinstance(own, type) and isinstance(earlier, type) and issubclass(own, earlier)
        for own, earlier in zip(types, earlier_types, strict=True)
    )
