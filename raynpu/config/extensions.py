"""The entries of `callbacks` and `log.trackers`."""

from pydantic import JsonValue, field_validator, model_validator

from raynpu.config.section import Section, changeable
from raynpu.plugins import is_import_path

BUILT_IN_TRACKERS = ("wandb", "swanlab", "tensorboard")


class NamedClass(Section):
    name: str = changeable(..., "The class.")
    arguments: dict[str, JsonValue] = changeable({}, "The keyword arguments of its constructor.")

    @model_validator(mode="before")
    @classmethod
    def _may_be_a_name(cls, entry: object) -> object:
        if isinstance(entry, str):
            return {"name": entry}
        if not isinstance(entry, dict | NamedClass):
            raise ValueError("must be a class, its import path, or {name: ..., arguments: {...}}")
        return entry


class CallbackConfig(NamedClass):
    @field_validator("name")
    @classmethod
    def _is_an_import_path(cls, name: str) -> str:
        if not is_import_path(name):
            raise ValueError("must be package.module:Class, such as raynpu:EarlyStopping")
        return name


class TrackerConfig(NamedClass):
    @field_validator("name")
    @classmethod
    def _is_a_tracker(cls, name: str) -> str:
        if name not in BUILT_IN_TRACKERS and not is_import_path(name):
            raise ValueError(f"must be {', '.join(BUILT_IN_TRACKERS)} or package.module:Class")
        return name
