"""A file or folder on any filesystem that pyarrow reaches."""

from __future__ import annotations

import json
import os
import posixpath
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import pyarrow
from pyarrow import fs

from raynpu.errors import InputError
from raynpu.redaction import redact


@dataclass(frozen=True)
class Location:
    filesystem: fs.FileSystem
    path: str
    scheme: str = ""
    query: str = field(default="", repr=False)
    user_info: str = field(default="", repr=False)

    @classmethod
    def parse(cls, address: str | Path) -> Location:
        address = str(address)
        if "://" not in address:
            return cls(fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(address)))
        try:
            filesystem, path = fs.FileSystem.from_uri(address)
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            raise InputError(redact(f"Cannot open {address} as storage: {error}")) from None
        if isinstance(filesystem, fs.LocalFileSystem):
            return cls(filesystem, path)
        parts = urlsplit(address)
        return cls(filesystem, path.rstrip("/"), parts.scheme, parts.query, "".join(parts.netloc.rpartition("@")[:2]))

    def __str__(self) -> str:
        return redact(self.address)

    @property
    def address(self) -> str:
        """What `parse` takes, credentials included."""
        if self.is_local:
            return self.path
        return f"{self.scheme}://{self.user_info}{quote(self.path)}" + (f"?{self.query}" if self.query else "")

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
        """The size of each entry in this folder; None for a subfolder."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return {entry.base_name: entry.size for entry in entries}

    def open(self) -> pyarrow.NativeFile:
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def read_json(self) -> Any:
        return json.loads(self.read())

    def write(self, parts: Iterable[bytes | memoryview]) -> None:
        """Write durably. Readers see the old file or the new one, never a part of one."""
        if not self.is_local:
            # An object store publishes an object only when its upload ends.
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                for part in parts:
                    stream.write(part)
            return
        target = Path(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
        try:
            with draft.open("wb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def write_json(self, value: Any, indent: int | None = 2) -> None:
        self.write([json.dumps(value, indent=indent).encode(), b"\n"])

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            (self.filesystem.delete_dir if self.is_folder() else self.filesystem.delete_file)(self.path)

    def copy_to(self, target: Location) -> None:
        if self.is_folder():
            for name in self.sizes():
                (self / name).copy_to(target / name)
            return
        with self.open() as file:
            target.write(iter(lambda: file.read(1 << 24), b""))
