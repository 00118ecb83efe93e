"""Requests to S3. They go through botocore: pyarrow cannot tie a read to an ETag, and so to one version."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from raynpu.data.remote.address import Server
from raynpu.data.remote.concurrency import READS_AT_ONCE
from raynpu.data.remote.outage import Retrier, Unreachable
from raynpu.errors import InputError
from raynpu.redaction import redact

_CONNECT_TIMEOUT_S = 5
_READ_TIMEOUT_S = 15
_PASSING_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
)


class MissingObject(InputError):
    """The store has no such key, or no such bucket."""


@dataclass(frozen=True)
class S3Object:
    """One version of an object."""

    bucket: str
    key: str
    etag: str
    size: int

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"


def changed_error(name: object) -> InputError:
    return InputError(
        f"{name} has changed since this job began, so the job stops. No step has read the new data.\n"
        "Put the data back as it was, and run it again."
    )


class S3Client:
    """Threads and forked processes may share one. Each request waits out an outage."""

    def __init__(self, server: Server, outage_timeout_s: float) -> None:
        self.server = server
        self._retrier = Retrier(outage_timeout_s)
        # By process id: a forked process must use neither its parent's connections nor its lock.
        self._clients: dict[int, Any] = {}
        self._locks: dict[int, threading.Lock] = {}

    def find(self, bucket: str, key: str) -> S3Object:
        name = f"s3://{bucket}/{key}"

        def request() -> S3Object:
            with _translating_errors(name):
                answer = client.head_object(Bucket=bucket, Key=key)
            if not answer.get("ETag"):
                raise InputError(f"The server gives {name} no ETag, so a change of it could not be noticed.")
            return S3Object(bucket, key, answer["ETag"], answer["ContentLength"])

        client = self._client(name)
        return self._retrier.run(request, name)

    def read(self, source: S3Object, start: int, stop: int) -> bytes:
        """Those bytes of that version, and never of another."""
        name = str(source)

        def request() -> bytes:
            with _translating_errors(name):
                answer = client.get_object(
                    Bucket=source.bucket, Key=source.key, Range=f"bytes={start}-{stop - 1}", IfMatch=source.etag
                )
                with answer["Body"]:
                    # A server may ignore either header.
                    if answer.get("ETag") != source.etag:
                        raise changed_error(name)
                    if answer.get("ContentLength") != stop - start:
                        raise InputError(f"The server of {name} does not answer requests for a range of bytes.")
                    return bytes(answer["Body"].read())

        client = self._client(name)
        return self._retrier.run(request, name)

    def _client(self, name: str) -> Any:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._clients:
                try:
                    self._clients[pid] = _create_client(self.server)
                except (exceptions.BotoCoreError, ValueError) as error:
                    raise InputError(redact(f"Cannot open {name}: {error}")) from None
            return self._clients[pid]


def _create_client(server: Server) -> Any:
    session = botocore.session.get_session()
    # As pyarrow does, read a public bucket without credentials.
    is_anonymous = not server.access_key and session.get_credentials() is None
    config = Config(
        connect_timeout=_CONNECT_TIMEOUT_S,
        read_timeout=_READ_TIMEOUT_S,
        retries={"total_max_attempts": 1},
        max_pool_connections=2 * READS_AT_ONCE,
        s3={"addressing_style": "virtual" if server.virtual_hosts else "auto"},
        signature_version=UNSIGNED if is_anonymous else None,
        # A stored checksum covers the whole object, and not a range.
        response_checksum_validation="when_required",
    )
    return session.create_client(
        "s3",
        region_name=server.region or os.environ.get("AWS_REGION"),
        use_ssl=server.uses_tls,
        verify=server.ca_file,
        endpoint_url=server.endpoint,
        aws_access_key_id=server.access_key,
        aws_secret_access_key=server.secret_key,
        config=config,
    )


@contextmanager
def _translating_errors(name: str) -> Iterator[None]:
    """Only what may pass by itself becomes Unreachable. A server's own text is left out, as it may quote a key."""
    try:
        yield
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response["Error"].get("Code")
        answer = f"HTTP {status}" if code in (None, "", str(status)) else f"HTTP {status}, {code}"
        if status >= 500 or status in (408, 429) or code == "RequestTimeout":
            raise Unreachable(f"the server answers {answer}") from None
        if status in (412, 416):
            raise changed_error(name) from None
        if status == 404:
            raise MissingObject(f"{name} does not exist.") from None
        raise InputError(
            f"The server refuses to read {name} ({answer}). Check the name, the region and the credentials, which "
            "come from the address or from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY on each node."
        ) from None
    except _PASSING_ERRORS as error:
        raise Unreachable(redact(str(error)).rstrip(".")) from None
    except exceptions.BotoCoreError as error:
        raise InputError(redact(f"Cannot read {name}: {error}")) from None
