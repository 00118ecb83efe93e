"""The settings that a run inherits from the model of `train.init_from`."""

from contextlib import suppress

from pydantic import ValidationError

from raynpu.config.layers import Layer, Tree, collect
from raynpu.config.loading import load_config
from raynpu.errors import InputError
from raynpu.formats.config import built_in_base
from raynpu.sources.source import Source
from raynpu.tasks import section_types


def inherited_settings(source: Source, layers: list[Layer], defaults: Tree) -> Tree:
    """Returns the settings that a fine-tuning run takes from its source.

    A segmentation model's data settings and class weights are kept only as far as the new data is like the source's.
    """
    base = source.model_config_layer(layers)
    named = collect(layers).tree.get("task")
    if built_in_base(source.config) == "lm" and named == "segmentation":
        raise InputError(f"train.init_from={source} is a language model, and this run is for segmentation.")
    if built_in_base(source.config) != "segmentation":
        return base
    if named == "lm":
        raise InputError(f"train.init_from={source} is a segmentation model, and this run is for task=lm.")
    from raynpu.data.images.inheritance import inherited_data
    from raynpu.data.images.schema import DataConfig

    model = {name: value for name, value in base["model"].items() if name != "freeze_encoder"}
    if "loss" in model:
        model["loss"] = {name: value for name, value in model["loss"].items() if name != "class_weights"}
    bare = {"task": base["task"], "model": model}
    data = load_config(layers, section_types, [defaults, bare]).data
    if not isinstance(data, DataConfig):
        return base
    classes = class_names_of(source)
    kept, own_classes = inherited_data(source.config.get("data", {}), classes, data)
    weights = base["model"].get("loss", {}).get("class_weights")
    if weights == "auto" or (weights and own_classes == classes):
        model["loss"]["class_weights"] = weights
    return bare | {"data": kept}


def class_names_of(source: Source) -> list[str] | None:
    """Returns the names of a source's classes, from its config or its data files, or None if they are unknown."""
    from raynpu.data.images.layouts.layout import DatasetLayout
    from raynpu.data.images.schema import DataConfig

    data = {name: value for name, value in source.config.get("data", {}).items() if name in DataConfig.model_fields}
    with suppress(InputError, ValidationError):
        return DatasetLayout(DataConfig.model_validate(data)).classes
    return None
