"""Makes the paths in a config independent of the folder that the command ran in."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator


def in_job_upload(path: str) -> bool:
    """Returns whether `path` lies in the temporary copy that `ray job submit --working-dir` makes on each node."""
    return "/runtime_resources/working_dir_files/" in os.path.abspath(path)


def anchored(path: str) -> str:
    """Makes a path absolute. A path inside a job's upload stays relative, since each node has its own copy."""
    if not path or "\0" in path:
        raise ValueError("must be a path")
    if "://" in path:
        return path
    path = os.path.expanduser(path)
    return path if in_job_upload(path) else os.path.abspath(path)


AnchoredPath = Annotated[str, AfterValidator(anchored)]


def cache_folder() -> Path:
    """Returns the node's cache folder, for whatever can be computed again from the data."""
    return Path(os.environ.get("RAYNPU_CACHE") or "~/.cache/raynpu").expanduser()
