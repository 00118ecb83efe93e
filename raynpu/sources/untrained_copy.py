"""`<run>/untrained`: a run's copy of the parts of a published model that do not train, for its exports.

The source may move or be deleted, and no checkpoint holds those parts. `model.untrained` in each checkpoint's config is
the checksum of the copy's record, so a checkpoint that has lost its copy, or lies beside another one, is noticed.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated

import safetensors.torch
import xxhash
from pydantic import BaseModel, NonNegativeInt, StringConstraints, ValidationError
from torch import Tensor

from raynpu.checkpoint.manifest import read_manifest
from raynpu.distributed.meta_init import LazyWeights
from raynpu.errors import InputError
from raynpu.formats import refuse_newer
from raynpu.models.causal_lm.hf.untrained import Untrained
from raynpu.models.causal_lm.spec import CausalLmSpec
from raynpu.sources.source import Source
from raynpu.storage import Location
from raynpu.tasks.base import Task

_FOLDER = "untrained"
_RECORD = "untrained.json"
_VERSION = 1
_SHARD_BYTES = 1 << 28
_FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.(json|safetensors)$")]


class LostParts(InputError):
    """A run's copy of the untrained parts is missing or damaged."""


class _Record(BaseModel):
    format_version: int = _VERSION
    checksums: dict[_FileName, str] = {}
    # The file and the size in bytes of each tensor, by its key.
    tensors: dict[str, tuple[_FileName, NonNegativeInt]] = {}
    text_keys: list[str] = []


def untrained_of(source: Source, task: Task) -> Untrained | None:
    """Returns the untrained parts of a published model or of a run that descends from one, or None if it has none.

    Raises:
        LostParts: A run's copy is missing or damaged.
    """
    if source.checkpoint is None:
        spec = task.model_spec
        return spec.untrained_parts(str(source.pretrained)) if isinstance(spec, CausalLmSpec) else None
    checksum = read_manifest(source.checkpoint).config["model"].get("untrained")
    return _read(source.checkpoint.parent.parent / _FOLDER, checksum) if checksum else None


def keep_untrained(untrained: Untrained, run: Location) -> str:
    """Writes the copy into the run's folder. Returns the value of `model.untrained`."""
    folder = run / _FOLDER
    record = _Record(text_keys=untrained.text_keys)

    def write(name: str, content: bytes) -> None:
        (folder / name).write([content])
        record.checksums[name] = xxhash.xxh3_64_hexdigest(content)

    for name, content in untrained.files.items():
        write(name, content)
    for index, keys in enumerate(_in_shards(untrained)):
        name = f"tensors-{index:05d}.safetensors"
        write(name, safetensors.torch.save({key: untrained.tensors[key] for key in keys}))
        record.tensors |= {key: (name, untrained.sizes[key]) for key in keys}
    text = record.model_dump_json().encode()
    (folder / _RECORD).write([text])
    return xxhash.xxh3_64_hexdigest(text)


def _in_shards(untrained: Untrained) -> Iterator[list[str]]:
    keys: list[str] = []
    size = 0
    for key, bytes_of_key in untrained.sizes.items():
        if keys and size + bytes_of_key > _SHARD_BYTES:
            yield keys
            keys = []
            size = 0
        keys.append(key)
        size += bytes_of_key
    if keys:
        yield keys


def _read(folder: Location, checksum: str) -> Untrained:
    try:
        record = _Record.model_validate_json(_verified(folder / _RECORD, checksum))
    except ValidationError:
        raise _lost(folder / _RECORD, "is damaged") from None
    refuse_newer(folder / _RECORD, record.format_version, _VERSION)

    @lru_cache(maxsize=1)
    def shard(name: str) -> dict[str, Tensor]:
        return safetensors.torch.load(_verified(folder / name, record.checksums.get(name)))

    small = [name for name in record.checksums if name.endswith(".json")]
    return Untrained(
        tensors=LazyWeights(record.tensors, lambda key: shard(record.tensors[key][0])[key]),
        sizes={key: size for key, (_, size) in record.tensors.items()},
        files={name: _verified(folder / name, record.checksums[name]) for name in small},
        text_keys=record.text_keys,
    )


def _verified(file: Location, checksum: str | None) -> bytes:
    if not file.exists():
        raise _lost(file, "is missing")
    if xxhash.xxh3_64_hexdigest(content := file.read()) != checksum:
        raise _lost(file, "is damaged, or is another run's")
    return content


def _lost(file: Location, problem: str) -> LostParts:
    return LostParts(
        f"{file} {problem}. That folder holds the parts of the published model that did not train, such as its "
        "vision tower. Put it back from the run, or from any run that began from the same model.\n"
        "Or set model.text_only=true to go on with the trained text model alone."
    )
