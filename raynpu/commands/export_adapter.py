"""Exports a LoRA run as an adapter that peft loads, for `raynpu export --adapter`."""

import logging
import re
from pathlib import Path

import torch

from raynpu.checkpoint.base_model import differing
from raynpu.checkpoint.manifest import Base, read_manifest
from raynpu.config.layers import flatten
from raynpu.driver.untrained import wrapper_of_base
from raynpu.errors import InputError
from raynpu.models.causal_lm.hf.adapter_names import rename_for_wrapper
from raynpu.models.causal_lm.hf.export import add_tokenizer
from raynpu.models.lora.export import save_adapter
from raynpu.models.lora.weights import plain_name
from raynpu.sources.base_model import adapted_weights
from raynpu.sources.source import Source, open_source
from raynpu.sources.tokenizer_checks import tokenizer_of
from raynpu.tasks import BUILT_IN
from raynpu.tasks.base import Task

# Settings that leave the logits of a trained model as they are.
_TRAINING_ONLY = re.compile(r"drop|jitter|loss_coef|initializer|use_cache|output_|_token_id|^max_position_embeddings")


def write_adapter(task: Task, source: Source, folder: Path, dtype: torch.dtype) -> None:
    spec = task.model_spec
    base = source.lora_base(task)
    if base is None or source.checkpoint is None or spec.lora is None:
        raise InputError(f"--adapter needs a run or a checkpoint with model.lora, and {source} is none.")
    _check_settings(task, base)
    manifest = read_manifest(source.checkpoint)
    weights = adapted_weights(source.checkpoint, manifest, base, spec)
    changed = differing(weights, {name: plain_name(name) for name in manifest.weights()}, base)
    save_adapter(spec.meta_model, spec.lora, weights, changed, str(base), folder, dtype)
    if wrapper := wrapper_of_base(task, source, base):
        rename_for_wrapper(folder, wrapper, spec.meta_model)
    if tokenizer := tokenizer_of(task):
        add_tokenizer(folder, tokenizer, is_chat=task.config.data.format == "chat")
    for caveat in _caveats(task, base):
        logging.getLogger("raynpu").warning("About the exported adapter: %s", caveat)


def _caveats(task: Task, base: Base) -> list[str]:
    """Returns the reasons why the base model, as transformers loads it, may not be what the adapter trained on."""
    caveats = []
    if task.config.task not in BUILT_IN:
        caveats.append(f"it belongs on the model that `build_model` of task={task.config.task} makes of the base.")
    if base.pretrained is None:
        return [*caveats, f"transformers cannot open its base. Run: raynpu export {base} DIR"]
    return caveats


def _check_settings(task: Task, base: Base) -> None:
    """Raises InputError if the run changed its base model's config in a way that changes the logits.

    peft loads the base model with that model's own config, and an adapter has no place for such changes.
    """
    if base.pretrained is None:
        return
    stated = dict(flatten(open_source(base.pretrained, task.config).config["model"].get("config", {})))
    used = [(name, value) for name, value in flatten(task.config.model.config) if not _TRAINING_ONLY.search(name)]
    if overridden := [f"model.config.{name}={value}" for name, value in used if stated.get(name) != value]:
        raise InputError(
            f"The run changed its base with {', '.join(overridden)}, which peft would not do. Export without --adapter."
        )
