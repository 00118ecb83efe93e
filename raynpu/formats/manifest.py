"""Migrates a checkpoint's manifest to version 4.

1   Each piece of a tensor is listed as [file, start, stop].
2   An entry may be [file, start, stop, count, stride], which stands for `count` pieces.
3   `base` names a LoRA run's base model, and `progress.balances_experts` says whether a mixture is balanced.
4   Every entry has five numbers. The config has version 2, where balancing is a setting.
"""

from collections.abc import Mapping
from typing import Any

from raynpu.formats import MANIFEST_VERSION, refuse_newer
from raynpu.formats.config import Purpose, built_in_base, migrate_stored

# The families whose routers version 3 began to balance.
_BALANCED_FAMILIES = ("qwen3_moe", "mixtral", "deepseek_v3")


def migrate_manifest(content: dict[str, Any], name: object, purpose: Purpose = "resume") -> dict[str, Any]:
    """Returns the JSON of the manifest `name` in today's form. Its `format_version` stays the one that is stored."""
    refuse_newer(name, content["format_version"], MANIFEST_VERSION)
    if content["format_version"] == MANIFEST_VERSION:
        return content
    config = migrate_stored(content["config"], purpose)
    # A stored config has what `auto` settled on, which is not known here, and so cannot be compared.
    if purpose == "resume" and config.get("data", {}).get("training_nodata") == "auto":
        config["data"] = {key: value for key, value in config["data"].items() if key != "training_nodata"}
    if purpose == "resume" and _is_unbalanced_mixture(config, content):
        config["model"] = config["model"] | {"balance_experts": False}
    tensors = {key: _with_counts(tensor) for key, tensor in content["tensors"].items()}
    return content | {"config": config, "tensors": tensors}


def why_conversations_differ(identity: Mapping[str, object], template_key: str) -> str | None:
    """Explains other tokens from the same chat files, where the manifest is from before templates were digested."""
    if template_key in identity:
        return None
    return "the release that began the run left out their reasoning or another field, or wrote their tools otherwise"


def _is_unbalanced_mixture(config: dict[str, Any], content: dict[str, Any]) -> bool:
    names = [*content["tensors"], *(content.get("base") or {}).get("tensors", ())]
    is_mixture = built_in_base(config) == "lm" and any(".experts." in name for name in names)
    progress = content["progress"]
    # Version 3 balanced three families only, and counted no other's loads. Before the first update it has none.
    is_counted = progress.get("expert_loads") or config.get("model", {}).get("family") in _BALANCED_FAMILIES
    return is_mixture and not (progress.get("balances_experts") and is_counted)


def _with_counts(tensor: dict[str, Any]) -> dict[str, Any]:
    return tensor | {"pieces": [[*piece, 1, 1] if len(piece) == 3 else piece for piece in tensor["pieces"]]}
