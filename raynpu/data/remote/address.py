"""An S3 address, in the form that `run.storage` takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from raynpu.errors import InputError
from raynpu.redaction import redact

_OPTIONS = ("endpoint_override", "scheme", "region", "force_virtual_addressing", "tls_ca_file_path")
# These concern writing, so the address of a run's storage may have them.
_WRITE_OPTIONS = ("allow_bucket_creation", "allow_bucket_deletion", "allow_delayed_open")


@dataclass(frozen=True)
class Server:
    """Where to connect, and as whom. What is None comes from the `AWS_*` variables and files."""

    endpoint: str | None
    uses_tls: bool
    region: str | None
    virtual_hosts: bool
    ca_file: str | None
    access_key: str | None = field(repr=False)
    secret_key: str | None = field(repr=False)


def is_s3(path: str) -> bool:
    return path.startswith("s3://")


def without_options(path: str) -> str:
    """An address without its credentials and options. Any other path stays as it is."""
    return redact(path).partition("?")[0] if is_s3(path) else path


def parse_address(address: str) -> tuple[Server, str, str]:
    """The server, the bucket and the key."""
    shown = without_options(address)
    try:
        parts = urlsplit(address, allow_fragments=False)
    except ValueError:
        parts = urlsplit("")
    credentials, _, bucket = parts.netloc.rpartition("@")
    access_key, _, secret_key = credentials.partition(":")
    key = unquote(parts.path).removeprefix("/")
    if not bucket or ":" in bucket or not key or key.endswith("/") or bool(access_key) != bool(secret_key):
        raise InputError(
            f"{shown} is not of the form s3://[KEY:SECRET@]BUCKET/PREFIX[?endpoint_override=HOST:PORT]. "
            "PREFIX is the start of two file names, and a / in SECRET is written %2F."
        )
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    if unknown := sorted(options.keys() - {*_OPTIONS, *_WRITE_OPTIONS}):
        raise InputError(f"{shown} has the unknown option {unknown[0]}. The options are {', '.join(_OPTIONS)}.")
    scheme = options.get("scheme", "https")
    virtual_hosts = options.get("force_virtual_addressing", "false").lower()
    if scheme not in ("http", "https"):
        raise InputError(f"{shown}: scheme must be http or https.")
    if virtual_hosts not in ("true", "false"):
        raise InputError(f"{shown}: force_virtual_addressing must be true or false.")
    endpoint = options.get("endpoint_override")
    if endpoint and "://" not in endpoint:
        endpoint = f"{scheme}://{endpoint}"
    server = Server(
        endpoint=endpoint or None,
        uses_tls=scheme == "https",
        region=options.get("region") or None,
        virtual_hosts=virtual_hosts == "true",
        ca_file=options.get("tls_ca_file_path") or None,
        access_key=unquote(access_key) or None,
        secret_key=unquote(secret_key) or None,
    )
    return server, bucket, key
