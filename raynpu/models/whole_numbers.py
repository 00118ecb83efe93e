"""Converts integers to floats in a transformers config, which refuses 0 for a setting that it declares a float."""

import dataclasses
import typing
from typing import Any


def with_floats(config_class: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values with a float for each whole number where the config's class declares one."""
    declared = {field.name: field.type for field in dataclasses.fields(config_class)}
    converted: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(value, dict) and dataclasses.is_dataclass(part := config_class.sub_configs.get(name)):
            converted[name] = with_floats(part, value)
        else:
            converted[name] = _as_declared(value, declared.get(config_class.attribute_map.get(name, name)))
    return converted


def _as_declared(value: object, annotation: object) -> object:
    choices = _choices(annotation)
    if type(value) is int and float in choices and int not in choices:
        return float(value)
    for choice in choices:
        origin = typing.get_origin(choice)
        if isinstance(value, list | tuple) and origin in (list, tuple):
            return type(value)(_as_declared(item, typing.get_args(choice)[0]) for item in value)
        if isinstance(value, dict) and typing.is_typeddict(choice):
            return {name: _as_declared(item, choice.__annotations__.get(name)) for name, item in value.items()}
    return value


def _choices(annotation: object) -> tuple[Any, ...]:
    """Returns the members of a union, or the one type."""
    is_union = typing.get_origin(annotation) in (typing.Union, type(int | float))
    return typing.get_args(annotation) if is_union else (annotation,)
