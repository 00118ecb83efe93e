"""Migrates the small files of a run folder, an export and a sweep."""

import json
import os
import shlex
from collections.abc import Callable
from typing import Any

from raynpu.errors import InputError
from raynpu.formats import CONFIG_VERSION, DESCRIPTION_VERSION, refuse_newer
from raynpu.formats.config import Purpose, Tree, migrate_stored


def migrate_run_config(config: Tree, config_of_checkpoint: Callable[[], Tree | None]) -> Tree:
    """Returns a run's `config.yaml` in today's form, given a way to read the config of its newest checkpoint."""
    if config.get("version") == CONFIG_VERSION:
        return config
    config = migrate_stored(config)
    # Under version 1 only the checkpoint said whether a mixture's experts were balanced.
    if (config_of_checkpoint() or {}).get("model", {}).get("balance_experts") is False:
        config["model"] = config["model"] | {"balance_experts": False}
    return config


def migrate_description(description: dict[str, Any], path: str | os.PathLike[str], purpose: Purpose) -> dict[str, Any]:
    """Returns an export's `raynpu.json` in today's form. Raises `InputError` if it is newer, or has no config."""
    if not isinstance(version := description.get("format_version"), int):
        raise InputError(f"{path} is damaged: it has no format_version.")
    refuse_newer(path, version, DESCRIPTION_VERSION)
    config = description.get("config")
    if not isinstance(config, dict) or "task" not in config:
        raise InputError(f"{path} is damaged: it holds no config.")
    return description | {"config": migrate_stored(config, purpose)}


def migrate_result(result: dict[str, Any], read_config: Callable[[], Tree]) -> dict[str, Any]:
    """Returns a run's `result.json` with the run's length, which 3e1f755 kept in the config alone."""
    if result.get("steps"):
        return result
    train = read_config().get("train")
    steps = train.get("steps") if isinstance(train, dict) else None
    return result | {"steps": steps if isinstance(steps, int) else None}


def check_sweep_defaults(record: dict[str, Any], begun: list[Tree], waiting: list[Tree]) -> None:
    """Refuses to give a sweep's waiting trials other defaults than its earlier release gave those that have begun.

    `record` is sweep.json, which had no `settings` at 8229ec9. The lists hold each trial's flattened settings.
    """
    if "settings" in record or not begun or not waiting:
        return
    # A run that has begun names its own copy of the tokenizer.
    may_differ = ("data.tokenizer", *(key for trial in record["trials"] for key in trial))
    overrides = [
        shlex.quote(f"{key}={json.dumps(value)}")
        for key, value in begun[0].items()
        if not key.startswith(may_differ)
        and all(trial.get(key) == value for trial in begun)
        and all(trial.get(key, value) != value for trial in waiting)
    ]
    if overrides:
        raise InputError(
            "An earlier release began this sweep with other defaults, so its trials would not be comparable. "
            f"Add {' '.join(overrides)} to go on with it."
        )
