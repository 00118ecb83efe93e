"""The versions of what raynpu stores, and the migrations that bring an older thing to today's form as it is opened.

Other packages see only today's form, though an older checkpoint may lack digests, which a resume then cannot compare.
To change a format, raise its version here, migrate the last one in that format's module, and store a fixture of the
last release in tests/stored. To rename a config key:

1. Rename it in `config/schema.py` and wherever it is used.
2. Rename it in `config.migrate_layer`, for users' files and overrides, and in `config.migrate_stored`, for runs,
   checkpoints and exports. Both take version 1 alone, so add the next one to each.
3. Raise `CONFIG_VERSION`. Raise `MANIFEST_VERSION` too, since a manifest of today's version keeps its config as it is.
4. Add tests to tests/unit/formats and the upgrade step to CHANGELOG.md, and run `make docs`.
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
