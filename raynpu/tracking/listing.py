"""The runs in a storage."""

from typing import Any

from raynpu.errors import InputError
from raynpu.storage import Location
from raynpu.tracking.lease import is_held
from raynpu.tracking.side_files import read_side_file


def list_runs(storage: Location) -> list[dict[str, Any]]:
    folders = [storage / name for name, size in sorted(storage.sizes().items()) if size is None]
    return [_describe(folder) for folder in folders if (folder / "result.json").exists()]


def _describe(folder: Location) -> dict[str, Any]:
    try:
        result = read_side_file(folder / "result.json")
    except InputError:
        result = {}
    if not result:
        result = {"status": "unreadable"}
    # A killed job cannot update its status.
    state = "killed" if result.get("status") == "running" and not is_held(folder) else result.get("status")
    best = result.get("best") or {}
    scores = {"metric": best.get("metric"), "best": best.get("value"), "best_step": best.get("step")}
    return {"name": folder.name, "state": state, "step": result.get("step"), **scores}
