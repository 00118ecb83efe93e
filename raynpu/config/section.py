"""The base class of the config's sections, and the functions that declare their keys."""

from enum import Enum
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class Kind(Enum):
    """What a job that resumes a run may do with a key. Each value is what the config reference shows."""

    FIXED = "fixed"
    FIXED_CONTENT = "fixed content"
    CHANGEABLE = "changeable"
    OF_THE_JOB = "job"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def fixed(default: object, description: str, **constraints: Any) -> Any:
    """Declares a key that keeps its value for the whole run."""
    return _key(Kind.FIXED, default, description, constraints)


def fixed_content(default: object, description: str, **constraints: Any) -> Any:
    """Declares a fixed key that is compared by the data or model that it gives, so that a file may move."""
    return _key(Kind.FIXED_CONTENT, default, description, constraints)


def changeable(default: object, description: str, **constraints: Any) -> Any:
    """Declares a key that a resumed run keeps, unless the job gives it a new value from then on."""
    return _key(Kind.CHANGEABLE, default, description, constraints)


def of_the_job(default: object, description: str, **constraints: Any) -> Any:
    """Declares a key that each job sets anew."""
    return _key(Kind.OF_THE_JOB, default, description, constraints)


def declared_kind(field: FieldInfo) -> Kind | None:
    """Returns the kind that a field was declared with. A section and a custom task's field have none."""
    return next((each for each in field.metadata if isinstance(each, Kind)), None)


def _key(kind: Kind, default: object, description: str, constraints: dict[str, Any]) -> Any:
    field = Field(default, description=description, **constraints)
    field.metadata.append(kind)
    return field
