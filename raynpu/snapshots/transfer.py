"""Segments between nodes, over HTTP: PUT stores a copy, and GET reads a range. Each request has the job's secret."""

from __future__ import annotations

import hmac
import io
import re
import socket
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, BinaryIO

from raynpu.snapshots.segments import Segment, SegmentFolder

_BLOCK_BYTES = 1 << 22
_TIMEOUT_S = 30


@dataclass(frozen=True)
class SnapshotHost:
    """A node's segments, as a rank reaches them."""

    node: str
    folder: str
    # None on a node that serves no others.
    address: tuple[str, int] | None = None
    secret: str = field(default="", repr=False)


class SegmentServer(ThreadingTCPServer):
    daemon_threads, request_queue_size = True, socket.SOMAXCONN

    def __init__(self, host: str, folder: SegmentFolder, secret: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.folder, self.secret = folder, secret
        super().__init__((host, 0), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A rank that is killed breaks its connection, and any other client reports its own error."""


class _Handler(BaseHTTPRequestHandler):
    server: SegmentServer
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self) -> None:
        segment = self._segment()
        wanted = re.fullmatch(r"bytes=(\d{1,18})-(\d{1,18})", self.headers.get("Range", ""))
        if segment is None:
            return
        if not wanted or not int(wanted[1]) <= int(wanted[2]) < segment.size:
            self.send_error(HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE)
            return
        start, count = int(wanted[1]), int(wanted[2]) + 1 - int(wanted[1])
        try:
            file = self.server.folder.open(segment)
        except FileNotFoundError:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        with file:
            self._respond(HTTPStatus.PARTIAL_CONTENT, count)
            self.close_connection = self.connection.sendfile(file, start, count) != count

    def do_PUT(self) -> None:
        segment, folder = self._segment(), self.server.folder
        if segment is None:
            return
        earlier = [held for held in folder.segments() if (held.tag, held.rank) == (segment.tag, segment.rank)]
        # With two earlier segments, the older one's pages are reused.
        if len(earlier) < 2 and folder.used() + segment.size > folder.room():
            self._receive(segment.size, None)
            self._respond(HTTPStatus.INSUFFICIENT_STORAGE)
            return
        with folder.draft(segment.tag, segment.rank) as file:
            self._receive(segment.size, file)
        folder.publish(segment)
        self._respond(HTTPStatus.CREATED)

    def log_message(self, format: str, *args: Any) -> None:
        """Turns off the base class's log line for each request."""

    def _segment(self) -> Segment | None:
        segment = Segment.parse(self.path.removeprefix("/"))
        if not hmac.compare_digest(self.headers.get("Authorization", "").encode(), self.server.secret.encode()):
            self.send_error(HTTPStatus.FORBIDDEN)
            return None
        if segment is None:
            self.send_error(HTTPStatus.NOT_FOUND)
        return segment

    def _receive(self, size: int, file: BinaryIO | None) -> None:
        buffer = memoryview(bytearray(min(size, _BLOCK_BYTES)))
        while size:
            if not (count := self.rfile.readinto(buffer[:size])):
                raise ConnectionError("The sender has gone.")
            if file:
                file.write(buffer[:count])
            size -= count

    def _respond(self, status: HTTPStatus, length: int = 0) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()


class SegmentClient:
    """One connection to another node. Every failure is an OSError."""

    def __init__(self, holder: SnapshotHost) -> None:
        assert holder.address is not None
        self._holder = holder
        self._connection = HTTPConnection(*holder.address, timeout=_TIMEOUT_S, blocksize=_BLOCK_BYTES)

    def put(self, segment: Segment, file: BinaryIO) -> None:
        self._request("PUT", segment, {"Content-Length": str(segment.size)}, file).read()

    def open(self, segment: Segment) -> BinaryIO:
        return _RemoteFile(self, segment)  # type: ignore[return-value]

    def read_into(self, segment: Segment, start: int, target: memoryview) -> int:
        response = self._request("GET", segment, {"Range": f"bytes={start}-{start + len(target) - 1}"})
        if response.readinto(target) != len(target):
            self.close()
            raise OSError(f"node {self._holder.node} broke off while it sent a snapshot")
        return len(target)

    def close(self) -> None:
        self._connection.close()

    def _request(self, method: str, segment: Segment, headers: dict[str, str], body: Any = None) -> HTTPResponse:
        try:
            self._connection.request(method, f"/{segment.name}", body, headers | {"Authorization": self._holder.secret})
            response = self._connection.getresponse()
            if response.status >= HTTPStatus.BAD_REQUEST:
                is_full = response.status == HTTPStatus.INSUFFICIENT_STORAGE
                raise OSError("its memory is short" if is_full else response.reason)
        except (OSError, HTTPException) as error:
            self.close()
            raise OSError(f"node {self._holder.node}: {error}") from None
        return response


class _RemoteFile(io.RawIOBase):
    def __init__(self, client: SegmentClient, segment: Segment) -> None:
        self._client, self._segment, self._position = client, segment, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        assert whence == io.SEEK_SET
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: self._segment.size - self._position]
        count = self._client.read_into(self._segment, self._position, target) if len(target) else 0
        self._position += count
        return count
