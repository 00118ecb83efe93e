"""From what the user gave to a checked config."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from raynpu.config.combinations import check_combinations
from raynpu.config.deepspeed_json import DeepSpeedFile
from raynpu.config.layers import Draft, Layer, collect, flatten, merge
from raynpu.config.schema import Config
from raynpu.config.validation import validate

SectionTypes = Callable[[str], tuple[Any, Any]]


def load_config(
    layers: Iterable[Layer],
    section_types: SectionTypes | None = None,
    defaults: Iterable[Layer] = (),
    partial: bool = False,
) -> Config[Any, Any]:
    """`defaults` yield to a DeepSpeed file, and that fills what `layers` leave unset.

    A `partial` config is still to get a SOURCE's as its base, so its settings need not go together yet.
    """
    user = collect(layers)
    tree = collect(defaults).tree
    deepspeed_file = dict(flatten(user.tree)).get("engine.deepspeed_config")
    if deepspeed_file and isinstance(deepspeed_file, str):
        filled = DeepSpeedFile(os.path.expanduser(deepspeed_file)).settings(user.tree)
        tree = merge(merge(merge(tree, filled), user.tree), filled)
    else:
        tree = merge(tree, user.tree)
    draft = Draft(tree, user.typed)
    # The common sections come first, since importing the task takes seconds.
    config = validate(draft)
    if not partial:
        check_combinations(config)
    return validate(draft, *section_types(config.task)) if section_types else config
