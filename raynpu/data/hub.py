"""Fetches files from the Hugging Face Hub. A name is pinned once, as `NAME@COMMIT`, and a node fetches a file once."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

import huggingface_hub
from filelock import FileLock

from raynpu.config.paths import cache_folder
from raynpu.errors import InputError
from raynpu.storage import Location

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([0-9a-f]{40}))?")
# Every model and every tokenizer has one of these.
_FIRST_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json")
# timm leaves nothing but the weights in the cache.
_CACHED_FILES = (*_FIRST_FILES, "model.safetensors")
_LISTING_TIMEOUT_S = 30


class HubError(InputError):
    """A file could not be fetched from the Hub. The message says why."""


def is_name(source: str) -> bool:
    """Whether `source` has the form of a Hub name, and is no file or folder here."""
    return bool(_NAME.fullmatch(source)) and not os.path.exists(source)


def is_pinned(source: str) -> bool:
    return is_name(source) and "@" in source


def without_commit(name: str) -> str:
    return name.partition("@")[0] if is_name(name) else name


def pinned(source: str) -> str:
    """Returns a Hub name as `NAME@COMMIT`, and anything else as it is."""
    return f"{source}@{_newest_commit(source)}" if is_name(source) and not is_pinned(source) else source


def forget_commits() -> None:
    """Clears the cached commits, so that a new job in this process finds what has been published since."""
    _newest_commit.cache_clear()


def fetch(source: str, patterns: Sequence[str], needs_all: bool = False) -> str:
    """Returns a local folder with those of the model's files that match. A path is returned as it is."""
    if not is_name(source):
        return source
    name, _, commit = pinned(source).partition("@")
    record = Location.parse(cache_folder() / "hub" / f"{name.replace('/', '--')}@{commit}.json")
    # A node's ranks take turns, so that all but the first find everything in the cache.
    with _explaining_errors(name), FileLock(f"{record.path}.lock"):
        plain = [pattern for pattern in patterns if "*" not in pattern]
        try:
            listing = _listing(name, commit, record)
        except _Unreachable:
            # Another program may have filled the cache, as for a cluster without a network.
            found = [file for file in plain if _cached(name, file, commit)]
            if not found or (needs_all and found != plain):
                raise
            listing = found
        wanted = plain if listing is None else [f for f in listing if any(fnmatchcase(f, p) for p in patterns)]
        for file in wanted:
            if huggingface_hub.try_to_load_from_cache(name, file, revision=commit) is None:
                with suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                    huggingface_hub.hf_hub_download(name, file, revision=commit)
    return str(Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", commit))


class _Unreachable(Exception):
    """No server has answered."""


@cache
def _newest_commit(name: str) -> str:
    """Returns the newest commit on the Hub, or the commit in the local cache if the Hub does not answer."""
    with _explaining_errors(name):
        for file in _FIRST_FILES:
            try:
                return Path(huggingface_hub.hf_hub_download(name, file)).parent.name
            except huggingface_hub.errors.RemoteEntryNotFoundError:
                continue
            except Exception:  # The client's errors have no common class.
                if not (path := next(filter(None, (_cached(name, other) for other in _CACHED_FILES)), None)):
                    raise
                return Path(path).parent.name
    raise HubError(f"{name} on the Hugging Face Hub is no model or tokenizer: it has no {' or '.join(_FIRST_FILES)}.")


def _cached(name: str, file: str, commit: str | None = None) -> str | None:
    path = huggingface_hub.try_to_load_from_cache(name, file, revision=commit)
    return path if isinstance(path, str) else None


def _listing(name: str, commit: str, record: Location) -> list[str] | None:
    """Returns the commit's files, or None where the server will not list them, as some mirrors do not."""
    if not record.exists():
        try:
            siblings = huggingface_hub.model_info(name, revision=commit, timeout=_LISTING_TIMEOUT_S).siblings
        except huggingface_hub.errors.HfHubHTTPError:
            siblings = None
        except Exception as error:  # The client's errors have no common class.
            raise _Unreachable from error
        record.write_json(None if not siblings else [file.rfilename for file in siblings])
    return record.read_json()


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client's errors have no common class.
        is_wrapped = isinstance(error, _Unreachable | huggingface_hub.errors.LocalEntryNotFoundError)
        cause = error.__cause__ if is_wrapped else error
        raise HubError(_explanation(name, cause or error)) from None


def _explanation(name: str, error: BaseException) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    reason = " ".join(str(error).split())[:200] or type(error).__name__
    download = f"Or download it with `hf download {name} --local-dir DIR`, and name a folder that every node sees."
    if status == 429:
        return (
            f"The Hugging Face Hub limits the rate of requests, and has refused one for {name} (HTTP 429).\n"
            f"Wait five minutes and run the command again, with HF_TOKEN set if it is not. {download}"
        )
    if status in (401, 403, 404):
        return (
            f"{name} is no file or folder here, and the Hugging Face Hub does not give it (HTTP {status}).\n"
            "Check the name. A private or gated model needs HF_TOKEN."
        )
    if isinstance(error, OSError) and error.filename:
        return f"Cannot keep the files of {name}: {reason}. Set HF_HOME and RAYNPU_CACHE to folders with room."
    reason = "HF_HUB_OFFLINE is set" if isinstance(error, huggingface_hub.errors.OfflineModeIsEnabled) else reason
    return (
        f"{name} is no file or folder here, and the Hugging Face Hub cannot be reached: {reason}.\n"
        f"Check the network connection, or set HF_ENDPOINT to a mirror. {download}"
    )
