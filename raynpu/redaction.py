"""Keeps the credentials in addresses out of everything that is shown or stored."""

import re
from typing import Any

# A password may hold slashes. Azure's `container@account` is an address, not a credential.
_USER_INFO = re.compile(r"(?<!abfs)(?<!abfss)://(?:[^\s/:@]*:\S*|[^\s/]+)@")
_SECRET_PARAMETER = re.compile(
    r"(?<=[?&])[\w.-]*(?:password|passwd|pwd|token|secret|sig|signature|key|credential)=[^&\s\"']*&?", re.IGNORECASE
)


def redact(text: str) -> str:
    if "://" not in text:
        return text
    return _SECRET_PARAMETER.sub("", _USER_INFO.sub("://", text))


def redact_all(value: Any) -> Any:
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, dict):
        # A template is text that the model is trained on, whatever addresses it holds.
        return {key: item if key == "chat_template" else redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    return value
