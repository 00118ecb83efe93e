"""Lists the keys of a config's schema, and says which of them a resumed run may change."""

from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from raynpu.config.layers import Tree
from raynpu.config.section import Kind, declared_kind


def fields_of(annotation: object, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields each section and key by its dotted name, through every choice of a union and the entries of lists."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield prefix + name, field
            yield from fields_of(field.annotation, f"{prefix}{name}.")
    else:
        for member in get_args(annotation):
            yield from fields_of(member, prefix)


class Kinds:
    """Looks up the `Kind` of each key of a schema."""

    def __init__(self, schema: type[BaseModel]) -> None:
        self._declared = {key: kind for key, field in fields_of(schema) if (kind := declared_kind(field))}

    def of(self, key: str) -> Kind:
        """Returns a key's kind. An entry of a mapping has the mapping's kind, and a custom task's key is changeable."""
        while key and key not in self._declared:
            key = key.rpartition(".")[0]
        return self._declared.get(key, Kind.CHANGEABLE)

    def split(self, tree: Tree, prefix: str = "") -> tuple[Tree, Tree]:
        """Returns the settings that belong to the run, and those that belong to the job."""
        of_run: Tree = {}
        of_job: Tree = {}
        for name, value in tree.items():
            key = f"{prefix}{name}"
            if isinstance(value, dict) and key not in self._declared:
                of_run[name], inner = self.split(value, f"{key}.")
                of_job |= {name: inner} if inner else {}
            elif self.of(key) is Kind.OF_THE_JOB:
                of_job[name] = value
            else:
                of_run[name] = value
        return of_run, of_job
