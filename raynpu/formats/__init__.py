"""The versions of what raynpu stores, and the migrations that bring an older thing to today's form as it is opened.

No other package knows that there was an older form. To change a format, raise its version here, add a step to that
format's module, and store a fixture of the last release in tests/stored.
"""

from raynpu.errors import InputError

CONFIG_VERSION = 2
MANIFEST_VERSION = 4
RUN_FOLDER_VERSION = 1
# Of the raynpu.json beside exported weights.
DESCRIPTION_VERSION = 1
SWEEP_VERSION = 1


def refuse_newer(name: object, version: int, newest: int) -> None:
    """Raises `InputError` for a stored thing whose format is newer than this release reads."""
    if version > newest:
        raise InputError(f"{name} has format version {version}, from a newer raynpu. Upgrade raynpu to open it.")
