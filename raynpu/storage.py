"""`Location`, a file or folder on any filesystem that pyarrow supports, and the parser of S3 addresses.

`Location` adds what checkpoints need and neither pyarrow nor fsspec provides: a write that is atomic and durable on a
disk and never replaces an object with a partial upload, a guard that checks the run's lease before each change, and a
printed form without credentials. It is built on pyarrow, which has S3, GCS, Azure and HDFS built in, where fsspec's own
backends for the cloud stores each need another package.
"""

from __future__ import annotations

import json
import os
import posixpath
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pyarrow
from pyarrow import fs

from raynpu.errors import InputError
from raynpu.redaction import redact

# On these stores, an object becomes visible only when its upload is complete.
_OBJECT_STORES = ("s3", "gs", "gcs")
# This is below pyarrow's multipart size, so such a file is uploaded in one request.
_SMALL_BYTES = 1 << 23
# pyarrow buffers pending uploads without a limit, so the stream is flushed after this many bytes.
_MOST_BYTES_IN_FLIGHT = 1 << 28
_VIRTUAL_HOSTS = "force_virtual_addressing"
_CHECKSUMS = "AWS_REQUEST_CHECKSUM_CALCULATION"
_client_lock = threading.Lock()


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def without_options(path: str) -> str:
    """Returns an S3 address without its credentials and options, and any other path unchanged."""
    return redact(path).partition("?")[0] if is_s3(path) else path


@dataclass(frozen=True)
class S3Address:
    """The parts of `s3://[KEY:SECRET@]BUCKET/PATH[?OPTIONS]`, which both `run.storage` and token files use."""

    bucket: str
    key: str
    access_key: str = field(repr=False)
    secret_key: str = field(repr=False)
    options: dict[str, str] = field(repr=False)
    virtual_hosts: bool
    # The address without `force_virtual_addressing`, which pyarrow does not accept in a URI.
    pyarrow_uri: str = field(repr=False)

    @classmethod
    def parse(cls, address: str) -> S3Address:
        """Splits an address, and leaves missing parts empty. Raises ValueError for a bad `force_virtual_addressing`."""
        try:
            parts = urlsplit(address, allow_fragments=False)
        except ValueError:
            # This error may quote the secret. Callers refuse the address with a message of their own.
            parts = urlsplit("")
        credentials, _, bucket = parts.netloc.rpartition("@")
        access_key, _, secret_key = credentials.partition(":")
        start, _, query = address.partition("?")
        options = dict(parse_qsl(query, keep_blank_values=True))
        virtual_hosts = options.get(_VIRTUAL_HOSTS, "false").lower()
        if virtual_hosts not in ("true", "false"):
            raise ValueError(f"{_VIRTUAL_HOSTS} must be true or false")
        query = "&".join(part for part in query.split("&") if part.partition("=")[0] != _VIRTUAL_HOSTS)
        return cls(
            bucket=bucket,
            key=unquote(parts.path).removeprefix("/"),
            access_key=unquote(access_key),
            secret_key=unquote(secret_key),
            options=options,
            virtual_hosts=virtual_hosts == "true",
            pyarrow_uri=f"{start}?{query}".rstrip("?"),
        )


@dataclass(frozen=True)
class Location:
    """The path of a file or folder, together with its filesystem."""

    filesystem: fs.FileSystem
    path: str
    scheme: str = ""
    query: str = field(default="", repr=False)
    netloc: str = field(default="", repr=False)
    # The start of `path` that the netloc stands for, such as a bucket.
    bucket: str = ""
    # See `guarded`.
    guard: Callable[[], None] = field(default=lambda: None, repr=False, compare=False)
    root: str | None = field(default=None, compare=False)

    @classmethod
    def parse(cls, address: str | Path) -> Location:
        """Returns the location of a local path or a URI. Raises InputError if the URI cannot be opened."""
        address = str(address)
        if "://" not in address:
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(address)))
        try:
            filesystem, path = _open_s3(S3Address.parse(address)) if is_s3(address) else fs.FileSystem.from_uri(address)
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise InputError(redact(f"Cannot open {address} as storage: {error}")) from None
        if isinstance(filesystem, fs.LocalFileSystem):
            return cls(filesystem, path)
        parts = urlsplit(address)
        path = path.rstrip("/")
        bucket = path.removesuffix(unquote(parts.path).strip("/")).rstrip("/")
        return cls(filesystem, path, parts.scheme, parts.query, parts.netloc, bucket)

    def guarded(self, guard: Callable[[], None]) -> Location:
        """Returns this folder with a guard, which runs before each change in it and may raise OSError.

        A guarded folder is never recreated if it vanishes.
        """
        return replace(self, guard=guard, root=self.path)

    def __str__(self) -> str:
        return redact(self.address)

    @property
    def address(self) -> str:
        """The path or URI that `parse` accepts, including credentials."""
        if self.is_local:
            return self.path
        below = quote(self.path.removeprefix(self.bucket).lstrip("/"))
        return f"{self.scheme}://{self.netloc}/{below}".rstrip("/") + (f"?{self.query}" if self.query else "")

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    def exists(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def sizes(self) -> dict[str, int | None]:
        """Returns the size of each entry in this folder, by name. The size of a subfolder is None."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {entry.base_name: entry.size for entry in entries}

    def open(self) -> pyarrow.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def open_entry(self, name: str) -> pyarrow.NativeFile:
        return (self / name).open()

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_json(self) -> Any:
        return json.loads(self.read())

    def write(self, parts: Iterable[bytes | memoryview]) -> None:
        """Writes the file durably and atomically: readers see the old file or the new one, never a partial one."""
        self.guard()
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.tmp"
        if self.is_local:
            self._write_local(iter(parts), draft)
        else:
            self._write_remote(iter(parts), draft)

    def write_json(self, value: Any, indent: int | None = 2) -> None:
        self.write([json.dumps(value, indent=indent).encode(), b"\n"])

    def delete(self) -> None:
        self.guard()
        with suppress(FileNotFoundError):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)

    def copy_to(self, target: Location) -> None:
        if self.is_folder():
            for name in self.sizes():
                (self / name).copy_to(target / name)
            return
        with self.open() as file:
            target.write(iter(lambda: file.read(1 << 24), b""))

    def link_or_copy(self, target: Location) -> None:
        """Hard-links the file if the filesystem can, and else copies it. The file must never be modified afterwards."""
        if self.is_local and target.is_local:
            target.delete()
            target._make_parents()
            with suppress(OSError):
                os.link(self.path, target.path)
                return
        self.copy_to(target)

    def rename(self, target: Location) -> None:
        """Moves a folder to a name that does not exist yet. On an object store, it is copied file by file."""
        self.guard()
        if self.is_local:
            os.rename(self.path, target.path)
        else:
            self.copy_to(target)
            self.delete()

    def _write_local(self, parts: Iterator[bytes | memoryview], draft: Location) -> None:
        self._make_parents()
        try:
            with open(draft.path, "wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            self.guard()
            os.replace(draft.path, self.path)
        finally:
            Path(draft.path).unlink(missing_ok=True)
        folder = os.open(self.parent.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _make_parents(self) -> None:
        if self.root is None:
            os.makedirs(self.parent.path, exist_ok=True)
            return
        for folder in reversed(Path(self.path).relative_to(self.root).parents[:-1]):
            Path(self.root, folder).mkdir(exist_ok=True)

    def _write_remote(self, parts: Iterator[bytes | memoryview], draft: Location) -> None:
        """Uploads the file, through `draft` where a failed upload could otherwise replace a good file.

        pyarrow cannot abort an upload: after an error, it publishes what it has sent so far.
        """
        first = []
        size = 0
        while size <= _SMALL_BYTES and (part := next(parts, None)) is not None:
            first.append(part)
            size += len(part)
        if self.scheme in _OBJECT_STORES and size <= _SMALL_BYTES:
            self._upload(first)
            return
        # A new object is uploaded in place, since a copy within S3 is limited to 5 GB and a shard may be larger.
        destination = self if self.scheme in _OBJECT_STORES and not self.exists() else draft
        try:
            destination._upload(chain(first, parts))
            self.guard()
            if destination is draft and self.scheme in ("hdfs", "viewfs"):
                self.filesystem.move(draft.path, self.path)
            elif destination is draft:
                self.filesystem.copy_file(draft.path, self.path)
                self.filesystem.delete_file(draft.path)
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(destination.path)
            raise

    def _upload(self, parts: Iterable[bytes | memoryview]) -> None:
        in_flight = 0
        with self.filesystem.open_output_stream(self.path, compression=None) as stream:
            for part in parts:
                in_flight += stream.write(part)
                if in_flight >= _MOST_BYTES_IN_FLIGHT:
                    stream.flush()
                    in_flight = 0


def _open_s3(address: S3Address) -> tuple[fs.FileSystem, str]:
    """Returns pyarrow's filesystem for an S3 address, and the path in it."""
    with _client_lock:
        # Stores other than Amazon's may refuse the trailing checksum. The client reads this when it is made.
        sets_default = "endpoint_override" in address.options and _CHECKSUMS not in os.environ
        if sets_default:
            os.environ[_CHECKSUMS] = "when_required"
        try:
            filesystem, path = fs.FileSystem.from_uri(address.pyarrow_uri)
            if address.virtual_hosts:
                # Huawei's OBS accepts only virtual-hosted addressing, which a pyarrow URI cannot ask for.
                rebuild, (settings,) = filesystem.__reduce__()
                filesystem = rebuild(settings | {_VIRTUAL_HOSTS: True})
        finally:
            if sets_default:
                del os.environ[_CHECKSUMS]
    return filesystem, path
