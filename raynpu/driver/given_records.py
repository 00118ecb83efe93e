"""Saves records that Python code gives as `data.train` or `data.val`, so that every rank and a resume can read them."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import date, time
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from raynpu.accelerators.kinds import without_torch_npu
from raynpu.config.layers import Layer, collect, section_of
from raynpu.config.paths import cache_folder
from raynpu.data.text.chat.tools import without_nulls
from raynpu.data.text.schema import DataConfig
from raynpu.driver import remote
from raynpu.driver.configuring import job_config
from raynpu.errors import InputError
from raynpu.storage import Location
from raynpu.tasks import section_types

# A mapping with a `path` is a corpus, unless it also has something to train on.
_CONTENT = frozenset({"text", "content", "messages", "conversations", "instruction", "prompt", "query", "chosen"})
_PROSE = re.compile(r"[\s\u3002\uff0c]")
_PATH = re.compile(r"\A(/|~|\.\.?/|\w+://).*\Z|\A.*\.(txt|jsonl?|ndjson|parquet|gz|zstd?|bz2|bin|idx)\Z")
# Takes records and the key that holds them, and returns what is to stand in their place.
_Replace = Callable[[Any, str], object]


def with_records_in_files(layers: list[Layer], is_for_ranks: bool = False) -> list[Layer]:
    """Returns the layers with the path of a JSON Lines file in place of each list or data set of records.

    With `is_for_ranks` the files go into `run.storage`, which every node sees, and else into this node's cache. They
    are named by their content, so the same records give the same config.
    """
    found: list[str] = []

    def note(records: object, key: str) -> str:
        found.append(key)
        return key

    plain = [_replaced(layer, note) for layer in layers]
    if not found:
        return layers
    job = job_config(plain, [])
    with without_torch_npu():
        if not issubclass(section_types(job.task)[1], DataConfig):
            return layers
    if is_for_ranks and job.cluster.launcher == "ray" and remote.is_job_server(job.cluster.address):
        raise records_cannot_travel(found[0])
    storage = Location.parse(job.run.storage)
    folder = Path(storage.path, ".data") if is_for_ranks and storage.is_local else cache_folder() / "records"
    text_field = str(section_of(collect(plain).tree, "data").get("text_field", "text"))
    return [_replaced(layer, partial(_save, folder=folder, text_field=text_field)) for layer in layers]


def refuse_records(layers: list[Layer]) -> None:
    """Raises if a layer holds records, which a submitted job could not read."""

    def refuse(records: object, key: str) -> None:
        raise records_cannot_travel(key)

    for layer in layers:
        _replaced(layer, refuse)


def records_cannot_travel(key: str) -> InputError:
    return InputError(
        f"{key} holds records, and a submitted job cannot see this process. Save them as JSON Lines or Parquet where "
        "the cluster reads them, or in `working_dir`, and name that file."
    )


def _replaced(layer: Layer, replace: _Replace) -> Layer:
    if not isinstance(layer, Mapping):
        return layer
    result = dict(layer)
    for split in ("train", "val"):
        key = f"data.{split}"
        if key in result:
            result[key] = _corpora(result[key], key, replace)
        if isinstance(data := result.get("data"), Mapping) and split in data:
            result["data"] = {**data, split: _corpora(data[split], key, replace)}
    return result


def _corpora(value: object, key: str, replace: _Replace) -> object:
    """Replaces the value if it is records, or else the records among its corpora."""
    if _are_records(value):
        return replace(value, key)
    if isinstance(value, list | tuple):
        return [_corpus(each, key, replace) for each in value]
    return value


def _corpus(value: object, key: str, replace: _Replace) -> object:
    if _are_records(value):
        return replace(value, key)
    if isinstance(value, Mapping) and _are_records(value.get("path")):
        return {**value, "path": replace(value["path"], key)}
    return value


def _are_records(value: object) -> bool:
    if _libraries_of(value) & {"datasets", "pandas"}:
        return True
    if not isinstance(value, list | tuple) or not value:
        return False
    if all(isinstance(each, str) for each in value):
        return 2 * sum(map(_is_document, value)) > len(value)
    first = value[0]
    return isinstance(first, Mapping) and ("path" not in first or not _CONTENT.isdisjoint(first))


def _is_document(text: str) -> bool:
    return bool(_PROSE.search(text)) and not _PATH.search(text) and not os.path.exists(text)


def _libraries_of(value: object) -> set[str]:
    """Returns the packages that define the value's class and its bases, which raynpu thus need not import."""
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__}


def _save(records: Any, key: str, folder: Path, text_field: str) -> str:
    digest = xxhash.xxh3_128()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, "records.jsonl")
            with draft.open("wb") as file:
                for line in _lines(_rows(records, key), key, text_field):
                    digest.update(line)
                    file.write(line)
                file.flush()
                os.fsync(file.fileno())
            target = folder / digest.hexdigest() / draft.name
            target.parent.mkdir(exist_ok=True)
            # A job that is reading the same records would take a new file for a changed one.
            if not target.exists():
                draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot save the records of {key} in {folder}: {error.strerror}.") from None
    return str(target.absolute())


def _rows(records: Any, key: str) -> Iterable[object]:
    if isinstance(records, list | tuple):
        return records
    if isinstance(records, Mapping):
        raise InputError(f"{key} is a dict of data sets. Give one of them: {', '.join(map(str, records))}.")
    if not hasattr(records, "__len__"):
        raise InputError(f"{key} is a streamed data set, which may never end. Load it whole, or give a list of rows.")
    if "pandas" in _libraries_of(records):
        return records.to_dict("records") if records.ndim == 2 else records.tolist()
    # A table gives each object every field that any of its kind has.
    return map(without_nulls, records)


def _lines(rows: Iterable[object], key: str, text_field: str) -> Iterator[bytes]:
    for number, row in enumerate(rows, 1):
        try:
            line = json.dumps({text_field: row} if isinstance(row, str) else row, ensure_ascii=False, default=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"Record {number} of {key} cannot be written as JSON: {error}.") from None
        # Half of a surrogate pair becomes its JSON escape, and is refused with its line when it is read.
        yield line.encode(errors="backslashreplace") + b"\n"


def _plain(value: object) -> object:
    """Converts the arrays and dates that a table may hold."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
