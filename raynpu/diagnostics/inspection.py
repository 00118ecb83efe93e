"""Summarises any file that raynpu reads."""

import math
from typing import Any

from raynpu.accelerators.npu import files
from raynpu.checkpoint.lookup import find_checkpoint, split_source
from raynpu.checkpoint.manifest import MANIFEST, read_manifest
from raynpu.data.text.token_files import megatron
from raynpu.errors import InputError
from raynpu.storage import Location


def summarize(path: str) -> dict[str, Any]:
    """Returns a JSON summary of a token file, a checkpoint, a rank table, an hccn.conf or npu-smi output."""
    location = split_source(path)[0]
    is_local_file = location.is_local and not location.is_folder()
    if is_local_file and (prefix := megatron.prefix_of(location.path)):
        pair = megatron.open_pair(prefix)
        counts = {"tokens": len(pair.tokens), "sequences": pair.sequences, "documents": pair.documents}
        return {"kind": "tokens", "dtype": pair.tokens.dtype.name, **counts}
    if location.name == MANIFEST:
        return _checkpoint(location.parent)
    if location.is_folder():
        return _checkpoint(find_checkpoint(path))
    if summary := files.summarize(location.path):
        return summary
    raise InputError(f"{location} is not a rank table, hccn.conf, npu-smi output, token file or checkpoint.")


def _checkpoint(folder: Location) -> dict[str, object]:
    manifest = read_manifest(folder)
    base = {"base": str(manifest.base), "base_digest": manifest.base.digest} if manifest.base else {}
    return {
        "kind": "checkpoint",
        "path": str(folder),
        "format_version": manifest.format_version,
        "step": manifest.step,
        "task": manifest.config.get("task"),
        "values": sum(math.prod(tensor.shape) for tensor in manifest.weights().values()),
        **base,
        "shards": len(manifest.files),
        "bytes": sum(file.size for file in manifest.files),
        "layout": manifest.layout,
        "metrics": manifest.metrics or {},
        "versions": manifest.versions,
    }
