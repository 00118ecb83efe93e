"""What a run takes over from the config of `train.init_from`'s model, where that is for segmentation."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from raynpu.config.layers import Layer, Tree, collect
from raynpu.config.loading import load_config
from raynpu.driver.source import Source, built_in_base
from raynpu.errors import InputError
from raynpu.tasks import section_types


def inherited(source: Source, layers: list[Layer], defaults: Tree) -> Tree:
    """What describes the source's data holds only as far as the new data is like it."""
    base, named = source.model_only(layers), collect(layers).tree.get("task")
    if built_in_base(source.config) == "lm" and named == "segmentation":
        raise InputError(f"train.init_from={source} is a language model, and this run is for segmentation.")
    if built_in_base(source.config) != "segmentation":
        return base
    if named == "lm":
        raise InputError(f"train.init_from={source} is a segmentation model, and this run is for task=lm.")
    from raynpu.data.images.classes import brings_classes
    from raynpu.data.images.schema import DataConfig
    from raynpu.data.images.settling import settle

    model = {name: value for name, value in base["model"].items() if name != "freeze_encoder"}
    if "loss" in model:
        model["loss"] = {name: value for name, value in model["loss"].items() if name != "class_weights"}
    theirs, bare = base["data"], {"task": base["task"], "model": model}
    data = load_config(layers, section_types, [defaults, bare]).data
    if not isinstance(data, DataConfig):
        return base
    kept: dict[str, Any] = {}
    if not brings_classes(data):
        kept["classes"] = classes_of(source) if theirs.get("classes") is None else theirs["classes"]
    if not data.augment.base_size and theirs.get("resize"):
        kept["resize"] = theirs["resize"]
    found = settle(data.model_copy(update={"classes": data.classes or kept.get("classes")})).data
    bands = list(found.bands) if isinstance(found.bands, tuple) else found.bands
    if (bands, found.pixel_type) == (theirs.get("bands", 3), theirs.get("pixel_type", "uint8")):
        # A mean and a deviation are shares of the range that they were measured in.
        names = ("value_range", "mean", "std") if data.value_range == "auto" else ()
        kept |= {name: theirs[name] for name in names if name in theirs}
        kept["nodata"] = found.nodata
    weights = base["model"].get("loss", {}).get("class_weights")
    if weights == "auto" or (weights and _same_classes(found.classes, classes_of(source))):
        model["loss"]["class_weights"] = weights
    return bare | {"data": kept}


def _same_classes(now: list[str] | int | None, then: list[str] | None) -> bool:
    return then is not None and then == (now if isinstance(now, list) else [str(label) for label in range(now or 0)])


def classes_of(source: Source) -> list[str] | None:
    """A config from before classes were stored may still reach the files that name them."""
    from raynpu.data.images.layouts import DatasetLayout
    from raynpu.data.images.schema import DataConfig

    data = {name: value for name, value in source.config.get("data", {}).items() if name in DataConfig.model_fields}
    with suppress(InputError, ValidationError):
        return DatasetLayout(DataConfig.model_validate(data)).classes
    return None
