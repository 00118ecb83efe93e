"""`<run>/reference`: which model a task's loss compares with, and what that model gave for each sample.

model.json           a `Reference`
base/                the model's weights, where the run could link them or had to copy them
DIGEST.safetensors   a `Table` for one data set. A table that is lost or damaged is computed again.
"""

from __future__ import annotations

from pydantic import ValidationError

from raynpu.checkpoint.manifest import Base, Record
from raynpu.errors import InputError
from raynpu.storage import Location

FOLDER = "reference"
TABLE_SUFFIX = ".safetensors"
_RECORD = "model.json"


class Reference(Record):
    """A run's reference model."""

    model: Base
    # A digest of its weights and of the settings that it was built with.
    identity: str
    # The `train.reference` that named it, or None if it is the model that the run started from.
    named: str | None = None
    # Whether it is a LoRA run's base model, which the run keeps anyway.
    is_lora_base: bool = False

    def without_credentials(self) -> Reference:
        return self.model_copy(update={"model": self.model.without_credentials()})

    def table_file(self, run: Location, samples_digest: str) -> Location:
        return run / FOLDER / f"{self.identity}-{samples_digest}{TABLE_SUFFIX}"


def read_reference(run: Location) -> Reference | None:
    """Returns the record of a run's reference model, or None if the run has none."""
    file = run / FOLDER / _RECORD
    if not file.exists():
        return None
    try:
        return Reference.model_validate_json(file.read())
    except ValidationError:
        raise InputError(f"{file} is damaged. Delete it, and name the reference model as train.reference.") from None


def write_reference(run: Location, reference: Reference) -> None:
    (run / FOLDER / _RECORD).write_json(reference.without_credentials().model_dump(mode="json"), indent=None)
