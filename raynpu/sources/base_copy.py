"""`<run>/base`: a LoRA run's copy of a base model from another run, which may replace or delete the original."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from torch import Tensor

from raynpu.checkpoint.index import Run
from raynpu.checkpoint.manifest import MANIFEST, Base, Manifest, Progress
from raynpu.checkpoint.shards import DTYPE_NAMES, write_shard
from raynpu.config.layers import merge
from raynpu.models.spec import ModelSpec
from raynpu.redaction import redact_all
from raynpu.storage import Location
from raynpu.training.base_weights import read_base

_FOLDER = "base"
_SHARD_BYTES = 1 << 30


def own_copy(base: Base, run: Location) -> Base | None:
    """Returns the base as found in that run's folder, or None if it has no copy. The run may have moved."""
    copy = run / _FOLDER / _place_of(base).name
    if not copy.exists():
        return None
    return _at(base, copy, is_checkpoint=(copy / MANIFEST).exists())


def keep_base(base: Base, run: Location, spec: ModelSpec) -> Base:
    """Copies a base from another run's folder into this run's, and returns where to read it from."""
    origin = _place_of(base)
    # A Hub name is not a folder, and needs no copy.
    if not origin.exists():
        return base
    homes = [origin.parent, origin.parent.parent]
    is_kept = f"{origin.path}/".startswith(f"{run.path}/{_FOLDER}/") and origin.netloc == run.netloc
    if is_kept or not any((home / "run.json").exists() for home in homes):
        return base
    copy = run / _FOLDER / origin.name
    copy.delete()
    if _can_link(origin, run):
        for name in origin.sizes():
            (origin / name).link_or_copy(copy / name)
        return _at(base, copy, is_checkpoint=base.checkpoint is not None)
    _write_weights(read_base(base, spec), copy, spec)
    return _at(base, copy, is_checkpoint=True)


def _can_link(origin: Location, run: Location) -> bool:
    return origin.is_local and run.is_local and os.stat(origin.path).st_dev == os.stat(run.path).st_dev


def _place_of(base: Base) -> Location:
    return Location.parse(str(base.checkpoint or base.pretrained))


def _at(base: Base, folder: Location, is_checkpoint: bool) -> Base:
    address = folder.address
    return base.model_copy(
        update={"checkpoint": address if is_checkpoint else None, "pretrained": None if is_checkpoint else address}
    )


def _write_weights(weights: Mapping[str, Tensor], folder: Location, spec: ModelSpec) -> None:
    """Writes a checkpoint with only the weights, since the optimizer state would triple its size."""
    files = []
    tensors = {}
    for index, group in enumerate(_in_groups(weights)):
        flat = {f"model/{name}": tensor.reshape(-1) for name, tensor in group.items()}
        files.append(write_shard(folder / f"weights{index:05d}.safetensors", flat))
        for name, tensor in group.items():
            pieces = [Run(index, 0, tensor.numel())] if tensor.numel() else []
            tensors[f"model/{name}"] = {"shape": tensor.shape, "dtype": DTYPE_NAMES[tensor.dtype], "pieces": pieces}
    config = merge(redact_all(spec.config.plain()), {"model": {"lora": None}})
    facts = {"step": 0, "progress": Progress(), "metrics": None, "score": None, "identity": {}, "layout": {}}
    manifest = Manifest.model_validate({"config": config, "versions": {}, "files": files, "tensors": tensors, **facts})
    (folder / MANIFEST).write([manifest.model_dump_json().encode()])


def _in_groups(weights: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """Yields the weights in fp32, in groups that each fill one shard file."""
    group: dict[str, Tensor] = {}
    for name, tensor in weights.items():
        group[name] = tensor.float() if tensor.is_floating_point() else tensor
        if sum(each.nbytes for each in group.values()) >= _SHARD_BYTES:
            yield group
            group = {}
    if group:
        yield group
