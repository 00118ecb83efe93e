"""Exports the final model to `<run>/model`. That folder has the weights of the result's step, or is absent."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from raynpu import rules
from raynpu.data.text.tokenizing.tokenizer import BY_FAMILY, read_files
from raynpu.data.text.tokenizing.tokenizer_files import loads_same_tokenizer
from raynpu.driver.kept_files import model_files
from raynpu.driver.reference import recorded_reference
from raynpu.driver.untrained import untrained_for_export
from raynpu.formats import DESCRIPTION_VERSION
from raynpu.redaction import redact_all
from raynpu.run.folder import RunFolder
from raynpu.run.side_files import read_side_file
from raynpu.run.whole_folder import entry_files_last
from raynpu.sources.source import DESCRIPTION, Source, reusable_config
from raynpu.sources.tokenizer_checks import is_tokenizer_unknown, tokenizer_of
from raynpu.storage import Location
from raynpu.tasks.base import Task, has_reference

if TYPE_CHECKING:
    from raynpu.models.causal_lm.spec import CausalLmSpec

_SET_ASIDE = "model-step-"


def write_model(task: Task, source: Source, folder: Path, dtype: torch.dtype = torch.float32) -> Mapping[str, Tensor]:
    """Writes a folder that the model's own library loads and that is also a SOURCE. Returns the weights."""
    weights = source.weights(task)
    untrained = untrained_for_export(task, source)
    if untrained is None:
        task.model_spec.export(weights, folder, dtype)
    else:
        cast("CausalLmSpec", task.model_spec).export(weights, folder, dtype, untrained)
    config = reusable_config(task.config.plain())
    if task.model_spec.lora:
        # The weights are merged, so whatever opens them must add no adapter.
        config["model"]["lora"] = None
    if tokenizer_of(task):
        # The folder itself has the untrained parts, or is meant to lack them.
        config["model"] = {
            key: value for key, value in config["model"].items() if key not in ("untrained", "text_only")
        }
    description = {"format_version": DESCRIPTION_VERSION, "step": source.step, "config": redact_all(config)}
    if has_reference(task) and (reference := recorded_reference(source)):
        # Only its place and checksums, with which `raynpu evaluate` finds it.
        description["reference"] = reference.without_credentials().model_dump(mode="json")
    if tokenizer := tokenizer_of(task):
        from raynpu.models.causal_lm.hf.config_files import keep_source_keys

        keep_source_keys(folder, model_files(source))
        if is_tokenizer_unknown(config):
            # A tokenizer of bytes would turn the model's tokens into gibberish.
            for name in read_files(str(folder)):
                (folder / name).unlink()
        description[BY_FAMILY] = not tokenizer.is_bytes and loads_same_tokenizer(folder, tokenizer)
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2))
    return weights


def is_current(run: RunFolder, step: int) -> bool:
    """Returns whether the model of this step has been exported completely."""
    # MLflow logs the model when it reads the event, so a job that died just before the event must export again.
    exported = run.events_named("model_exported")
    return rules.model_is_current([_step_of(run.location / "model"), exported[-1]["step"] if exported else None], step)


def set_aside(run: Location) -> None:
    """Renames the exported model when training continues. It stays available until a newer export replaces it."""
    model = run / "model"
    if model.is_folder() and model.sizes():
        target = run / f"{_SET_ASIDE}{_step_of(model) or 0:08d}"
        while target.exists() and target.sizes():
            target = run / f"{target.name}_"
        model.rename(target)


def write(task: Task, run: Location, checkpoint: Location, step: int) -> Mapping[str, Tensor]:
    """Exports a checkpoint to `<run>/model`, and returns the weights."""
    set_aside(run)
    with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
        weights = write_model(task, Source({}, checkpoint, step=step), Path(folder))
        written = Location.parse(folder)
        names = entry_files_last(written.sizes())
        # An object store cannot rename, so there the files are written in place.
        draft = run / (".model" if run.is_local else "model")
        try:
            draft.delete()
            for name in names:
                (written / name).copy_to(draft / name)
        except BaseException:
            with suppress(OSError):
                draft.delete()
            raise
    if run.is_local:
        draft.rename(run / "model")
    _remove_older(run, step, names)
    return weights


def _remove_older(run: Location, step: int, names: list[str]) -> None:
    """Deletes from the models that were set aside the files that the new one replaces. The user's files stay."""
    for entry in run.sizes():
        number = entry.removeprefix(_SET_ASIDE).rstrip("_")
        if entry.startswith(_SET_ASIDE) and number.isdecimal() and int(number) <= step:
            for name in names:
                (run / entry / name).delete()
            if not (run / entry).sizes():
                (run / entry).delete()


def _step_of(model: Location) -> int | None:
    return read_side_file(model / DESCRIPTION).get("step")
