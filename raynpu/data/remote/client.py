"""Sends requests to S3. It uses botocore, since pyarrow cannot pin a read to an ETag, and so to one version."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.client import BaseClient
from botocore.config import Config

from raynpu.data.remote.concurrency import READS_AT_ONCE
from raynpu.data.remote.outage import Retrier, Unreachable
from raynpu.errors import InputError
from raynpu.redaction import redact
from raynpu.storage import S3Address, without_options

_OPTIONS = ("endpoint_override", "scheme", "region", "force_virtual_addressing", "tls_ca_file_path")
# These only affect writing. They are accepted so that the options of `run.storage` can be reused.
_WRITE_OPTIONS = ("allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open")
_CONNECT_TIMEOUT_S = 5
_READ_TIMEOUT_S = 15
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.CredentialRetrievalError,
)


@dataclass(frozen=True)
class Server:
    """The endpoint and the credentials. A field that is None comes from the `AWS_*` variables and files."""

    endpoint: str | None
    uses_tls: bool
    region: str | None
    virtual_hosts: bool
    ca_file: str | None
    access_key: str | None = field(repr=False)
    secret_key: str | None = field(repr=False)


def resolve_address(address: str) -> tuple[Server, str, str]:
    """Returns the server, the bucket and the key. Refuses an address with no key, or with an unsupported option."""
    shown = without_options(address)
    try:
        parts = S3Address.parse(address)
    except ValueError as error:
        raise InputError(f"{shown}: {error}.") from None
    has_bucket = parts.bucket and ":" not in parts.bucket
    has_key = parts.key and not parts.key.endswith("/")
    if not has_bucket or not has_key or bool(parts.access_key) != bool(parts.secret_key):
        raise InputError(
            f"{shown} is not of the form s3://[KEY:SECRET@]BUCKET/PREFIX[?endpoint_override=HOST:PORT]. "
            "PREFIX is the start of two file names, and a / in SECRET is written %2F."
        )
    options = parts.options
    if unknown := sorted(options.keys() - {*_OPTIONS, *_WRITE_OPTIONS}):
        raise InputError(f"{shown} has the unknown option {unknown[0]}. The options are {', '.join(_OPTIONS)}.")
    scheme = options.get("scheme", "https")
    if scheme not in ("http", "https"):
        raise InputError(f"{shown}: scheme must be http or https.")
    endpoint = options.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{scheme}://{endpoint}"
    server = Server(
        endpoint=endpoint or None,
        uses_tls=scheme == "https",
        region=options.get("region") or None,
        virtual_hosts=parts.virtual_hosts,
        ca_file=options.get("tls_ca_file_path") or None,
        access_key=parts.access_key or None,
        secret_key=parts.secret_key or None,
    )
    return server, parts.bucket, parts.key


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
    """A client for one server, whose requests wait out an outage. Threads and forked processes may share it."""

    def __init__(self, server: Server, outage_timeout_s: float) -> None:
        self.server = server
        self._retrier = Retrier(outage_timeout_s)
        # By process id: a forked process must use neither its parent's connections nor its lock.
        self._clients: dict[int, BaseClient] = {}
        self._locks: dict[int, threading.Lock] = {}

    def find(self, bucket: str, key: str) -> S3Object:
        """Returns the current version of an object. Raises MissingObject if there is none."""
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
        """Returns a range of bytes of exactly that version. Raises if the object has been replaced."""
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

    def _client(self, name: str) -> BaseClient:
        pid = os.getpid()
        with self._locks.setdefault(pid, threading.Lock()):
            if pid not in self._clients:
                try:
                    self._clients[pid] = _create_client(self.server)
                except (exceptions.BotoCoreError, ValueError) as error:
                    raise InputError(redact(f"Cannot open {name}: {error}")) from None
            return self._clients[pid]


def _create_client(server: Server) -> BaseClient:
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
    """Turns botocore's transient errors into Unreachable, and its other errors into InputError.

    The server's own message is left out, since it may quote a credential.
    """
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
    except _TRANSIENT_ERRORS as error:
        raise Unreachable(redact(str(error)).rstrip(".")) from None
    except exceptions.BotoCoreError as error:
        raise InputError(redact(f"Cannot read {name}: {error}")) from None
