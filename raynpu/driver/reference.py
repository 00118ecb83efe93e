"""Chooses the reference model of a task that has one, keeps it with the run, and finds it again."""

from __future__ import annotations

import json
import os
from contextlib import suppress

import xxhash
from pydantic import ValidationError

from raynpu.checkpoint.manifest import Base, read_manifest
from raynpu.checkpoint.reference import FOLDER, TABLE_SUFFIX, Reference, read_reference, write_reference
from raynpu.config.phases import phases_of
from raynpu.errors import InputError
from raynpu.redaction import redact
from raynpu.sources.base_copy import keep_base, own_copy
from raynpu.sources.base_model import pin_base
from raynpu.sources.shapes import shapes_of
from raynpu.sources.source import DESCRIPTION, Source, open_source
from raynpu.sources.tokenizer_checks import check_tokenizer
from raynpu.storage import Location
from raynpu.tasks import BUILT_IN
from raynpu.tasks.base import Task, has_reference

# Fields of a transformers config that do not change what its weights compute.
_INERT_FIELDS = ("token_id", "drop", "cache", "dtype", "max_position_embeddings", "router_aux_loss_coef")


def check_reference(task: Task) -> None:
    """Refuses a training job whose reference values could not be computed, or would belong to other samples."""
    config = task.config
    if not has_reference(task):
        if config.train.reference:
            raise InputError(f"task={config.task} has no reference model, so it takes no train.reference.")
        return
    if not (config.train.init_from or config.train.branch_from or config.train.reference):
        raise InputError(f"task={config.task} compares a model with a trained one. Name that as train.init_from.")
    phases = range(len(phases_of(config)))
    if task.data_spec.augment or any(task.data_spec.phase_samples(index) is not None for index in phases):
        raise InputError(
            f"task={config.task} has `reference_values`, which are computed once for each sample. That rules out "
            "augmentation, and phases with other data."
        )


def keep_reference(
    task: Task, run: Location, is_new: bool, first: Source | None, lora_base: Base | None
) -> Reference | None:
    """Returns the reference model of a training job, and records it in the run.

    `is_new` says that the run had no checkpoint when the job began, and `first` is then its `train.init_from`.
    """
    if not has_reference(task):
        return None
    train = task.config.train
    earlier = None if is_new else read_reference(run)
    if earlier is None and (is_new or not train.reference):
        earlier = _from_parent(task, run)
    if train.reference and (earlier is None or earlier.named != redact(train.reference)):
        reference = _named_reference(task, train.reference)
        if earlier and earlier.model.digest != reference.model.digest:
            raise InputError(
                f"train.reference={redact(train.reference)} has other weights than the run's reference model, which "
                f"was {earlier.model}. Undo the change, or choose a new run.name."
            )
        reference = reference.model_copy(update={"identity": (earlier or reference).identity})
    elif earlier:
        if earlier.named and not (train.reference or train.branch_from):
            raise InputError(f"train.reference was {earlier.named} and is now null. A run keeps its reference model.")
        reference = _located(earlier, run)
    elif first:
        model = lora_base or pin_base(task.model_spec, first.is_of_stock, **first.for_workers)
        reference = Reference(model=model, identity=_identity(task, model), is_lora_base=lora_base is not None)
    else:
        raise InputError(f"{run / FOLDER} is gone. Name the model that the run started from as train.reference.")
    if reference.is_lora_base:
        reference = reference.model_copy(update={"model": lora_base or reference.model})
    else:
        reference = reference.model_copy(update={"model": _kept(reference.model, run / FOLDER, task)})
    write_reference(run, reference)
    return reference


def reference_for_scoring(task: Task, source: Source) -> tuple[Reference, Location] | None:
    """Returns the reference model with which to evaluate a source, and the run folder that may have its tables."""
    if not has_reference(task):
        if task.config.train.reference:
            check_reference(task)
        return None
    run = _run_of(source)
    if named := task.config.train.reference:
        return _named_reference(task, named), run
    if (reference := recorded_reference(source)) is None:
        raise InputError(
            f"task={task.config.task} compares a model with a reference model, and {source} names none. Set "
            "train.reference to a SOURCE."
        )
    return reference, run


def recorded_reference(source: Source) -> Reference | None:
    """Returns the reference model that a run's checkpoint or export was trained with, if any."""
    run = _run_of(source)
    reference = read_reference(run) if source.checkpoint else None
    if source.pretrained and (description := Location.parse(source.pretrained) / DESCRIPTION).exists():
        with suppress(ValidationError):
            reference = Reference.model_validate_json(json.dumps(description.read_json().get("reference")))
    return reference and _located(reference, run)


def _run_of(source: Source) -> Location:
    """Returns the run folder that holds the source, if it is in one."""
    return source.checkpoint.parent.parent if source.checkpoint else Location.parse(str(source.pretrained)).parent


def _located(reference: Reference, run: Location) -> Reference:
    """Points the reference at the run's own copy, if it has one. The run may have moved."""
    copy = own_copy(reference.model, run if reference.is_lora_base else run / FOLDER)
    return reference.model_copy(update={"model": copy or reference.model})


def _from_parent(task: Task, run: Location) -> Reference | None:
    """Gives a new branch its parent's tables, and returns the parent's reference."""
    if not (name := task.config.train.branch_from):
        return None
    parent = open_source(name, task.config, "resume")
    tables = _run_of(parent) / FOLDER
    for entry in tables.sizes():
        if entry.endswith(TABLE_SUFFIX):
            (tables / entry).link_or_copy(run / FOLDER / entry)
    return recorded_reference(parent)


def _named_reference(task: Task, name: str) -> Reference:
    """Opens `train.reference`, and checks that its weights mean the same in this run's model."""
    spec = task.model_spec
    source = open_source(name, task.config)
    setting = f"train.reference={source}"
    check_tokenizer(task, source.config, source)
    if source.checkpoint and read_manifest(source.checkpoint).base is not None:
        raise InputError(f"{setting} holds a LoRA adapter, and no whole model. Name the run's model/ folder.")
    if difference := _other_architecture(task.config.plain()["model"], source.config.get("model", {})):
        raise InputError(f"{setting} has another {difference} than the model that trains, in whose place it runs.")
    stock = spec.stock_model() if source.config.get("task") in BUILT_IN else None
    model = pin_base(spec, stock is not None, **source.for_workers)
    meta_model = spec.meta_model if stock is None else stock
    spec.check_complete(meta_model, model.tensors)
    for weight, shape in shapes_of(meta_model).items():
        if (stored := model.tensors.get(weight)) and stored.shape != shape:
            raise InputError(f"{setting} does not fit this model: {weight} is {list(stored.shape)} there.")
    return Reference(model=model, identity=_identity(task, model), named=redact(name))


def _other_architecture(own: dict[str, object], other: dict[str, object]) -> str | None:
    """Returns a key of two `model` sections by which the same weights would give other results, or None."""
    if own.get("family") != other.get("family"):
        return "model.family"
    own_fields = own.get("config")
    other_fields = other.get("config")
    if not isinstance(own_fields, dict) or not isinstance(other_fields, dict):
        return None
    differing = [name for name in own_fields if own_fields[name] != other_fields.get(name, own_fields[name])]
    return next((f"model.config.{name}" for name in differing if not any(map(name.count, _INERT_FIELDS))), None)


def _identity(task: Task, model: Base) -> str:
    config = task.config
    settings = [model.digest, config.task, config.run.seed, config.plain()["model"]]
    return xxhash.xxh3_64_hexdigest(json.dumps(settings, sort_keys=True).encode())


def _kept(model: Base, folder: Location, task: Task) -> Base:
    """Links a local model's files into `folder`, which takes no space. Another run's model is copied if need be."""
    if folder.is_local:
        os.makedirs(folder.path, exist_ok=True)
    kept = keep_base(model, folder, task.model_spec)
    origin = Location.parse(str(model.pretrained))
    copy = folder / "base" / origin.name
    if kept != model or not (model.pretrained and origin.is_local and copy.is_local and origin.is_folder()):
        return kept
    if origin.path == copy.path:
        return kept
    copy.delete()
    try:
        os.makedirs(copy.path)
        for name, size in origin.sizes().items():
            if size is not None:
                os.link(os.path.realpath((origin / name).path), (copy / name).path)
    except OSError:
        # It is on another filesystem. A copy would be large, and is needed only for samples that are not scored yet.
        copy.delete()
        return model
    return model.model_copy(update={"pretrained": copy.address})
