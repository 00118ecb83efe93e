"""Keeps copies of the small files that a run started from, since the originals may change or disappear.

`RUN/tokenizer` holds the tokenizer. `RUN/source` holds the first model's config files, and the commits of Hub names.
"""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from raynpu.checkpoint.store import CheckpointStore
from raynpu.config.schema import Config
from raynpu.data import hub
from raynpu.data.text.tokenizing.tokenizer import TOKENIZER_FILES
from raynpu.run.side_files import read_side_file
from raynpu.sources.source import Source
from raynpu.sources.tokenizer_checks import tokenizer_of
from raynpu.storage import Location

if TYPE_CHECKING:
    from raynpu.tasks.base import Task

_MODEL_FILES = ("config.json", "generation_config.json")
_ORIGIN = "origin.json"


def model_files(source: Source) -> dict[str, bytes]:
    """Returns the config files of the Hugging Face model that the source is, or descends from."""
    if source.checkpoint:
        folder = source.checkpoint.parent.parent / "source"
    else:
        folder = Location.parse(hub.fetch(str(source.pretrained), _MODEL_FILES))
    return {name: (folder / name).read() for name in _MODEL_FILES if (folder / name).exists()}


def first_files(task: Task, source: Source | None) -> dict[str, bytes]:
    """Returns the files for `RUN/source` of a new run, which starts from `source` or from scratch."""
    tokenizer = tokenizer_of(task)
    files = model_files(source) if source and tokenizer else {}
    names = {"model": source and source.pretrained, "tokenizer": tokenizer and tokenizer.name}
    if pinned := {key: name for key, name in names.items() if isinstance(name, str) and hub.is_pinned(name)}:
        files[_ORIGIN] = json.dumps(pinned, indent=2).encode()
    return files


def keep_files(task: Task, first: dict[str, bytes] | None, run: Location) -> None:
    """Brings the run's copies up to date. `first` is None for a run that has begun already."""
    if first is not None:
        _write_anew(run / "source", first, (*_MODEL_FILES, _ORIGIN))
    copy = run / "tokenizer"
    tokenizer = tokenizer_of(task)
    if tokenizer and f"{tokenizer.name}/".startswith(f"{copy.address}/"):
        return
    with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
        task.data_spec.save_with_run(Path(folder))
        saved = Location.parse(folder)
        saved.copy_to(run)
        if tokenizer:
            # An earlier job's files would be read along with these.
            _remove_others(copy, set((saved / "tokenizer").sizes()), ("config.json", *TOKENIZER_FILES))


def with_own_tokenizer(config: Config, run: Location) -> Config:
    """Points `data.tokenizer` at the run's copy, for restarted ranks. The original may have been deleted."""
    if getattr(config.data, "tokenizer", "bytes") == "bytes" or not (run / "tokenizer").exists():
        return config
    data = config.data.model_copy(update={"tokenizer": (run / "tokenizer").address})
    return config.model_copy(update={"data": data})


def with_kept_tokenizer(config: Config) -> Config:
    """On a resume, replaces the tokenizer's Hub name by the run's copy, since the Hub's files may have changed."""
    name = getattr(config.data, "tokenizer", None)
    if not isinstance(name, str) or name == "bytes" or not hub.is_name(name) or not config.run.name:
        return config
    run = Location.parse(config.run.storage) / config.run.name
    first = read_side_file(run / "source" / _ORIGIN).get("tokenizer", "")
    if name not in (first, hub.without_commit(first)) or CheckpointStore(run).newest_manifest() is None:
        return config
    kept = (run / "tokenizer").address if (run / "tokenizer").exists() else first
    return config.model_copy(update={"data": config.data.model_copy(update={"tokenizer": kept})})


def _write_anew(folder: Location, files: dict[str, bytes], known: tuple[str, ...]) -> None:
    for name, content in files.items():
        (folder / name).write([content])
    _remove_others(folder, set(files), known)


def _remove_others(folder: Location, kept: set[str], known: tuple[str, ...]) -> None:
    """Deletes the `known` files that are not in `kept`. Files that raynpu cannot have written stay."""
    if not folder.is_folder():
        return
    for name in folder.sizes().keys() & {pattern.partition("/")[0] for pattern in known} - kept:
        (folder / name).delete()
    if not folder.sizes():
        folder.delete()
