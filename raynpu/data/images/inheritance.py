"""The data settings that a fine-tuning run takes from its source, as far as they suit the new data."""

from typing import Any

from raynpu.data.images.layouts.classes import brings_classes, numbers
from raynpu.data.images.layouts.layout import DatasetLayout
from raynpu.data.images.schema import DataConfig, as_pair
from raynpu.data.images.settling import fits_values, settle, training_size

Settings = dict[str, Any]

_PLACES = ("layout", "root", "train")
# What a mask's values mean, which holds for the same classes.
_OF_THE_CLASSES = ("ignore_index", "label_map", "colors")
# How one data set was saved, which says nothing about another.
_OF_THE_FILES = ("mask_suffix", "palette", "crowd", "boxes", "exif", "sbd", "leave_out", "unlabelled_is_background")
_NORMALISATION = ("value_range", "mean", "std")
# A crop may exceed the images by this factor before too much of it is padding.
_LARGEST_CROP = 1.25


def inherited_data(theirs: Settings, their_classes: list[str] | None, data: DataConfig) -> tuple[Settings, list[str]]:
    """The defaults for the new run's `data`, and its classes. `theirs` is the source's section, `data` the user's."""
    kept = _of_the_samples(theirs, data)
    if not brings_classes(data):
        kept["classes"] = theirs.get("classes") or their_classes
    own = data.model_dump(mode="json")
    if all(theirs.get(name) == own[name] for name in _PLACES):
        kept |= _unset(theirs, data, (*_OF_THE_CLASSES, *_OF_THE_FILES))
    layout = settle(_over(kept, data))
    # Numbers are no names: two data sets of two classes have nothing else in common.
    if layout.classes == their_classes and layout.classes != numbers(len(layout.classes)):
        kept |= _unset(theirs, data, _OF_THE_CLASSES)
    if layout.listings.kind("train") != "masks":
        kept.pop("label_map", None)
    if data.bands == "auto" and _has_their_bands(theirs, layout.data):
        kept["bands"] = theirs["bands"]
        layout = settle(_over(kept, data))
    kept |= _of_the_values(theirs, data, layout)
    jitter = theirs.get("augment", {}).get("color_jitter")
    if jitter is not None:
        # Only RGB has a hue.
        has_hue = isinstance(jitter, list) and not layout.data.is_rgb
        kept["augment"]["color_jitter"] = [*jitter[:3], 0.0] if has_hue else jitter
    if (crop := theirs.get("crop_size", "auto")) != "auto" and _suits(as_pair(crop), training_size(layout)):
        kept["crop_size"] = crop
    return kept, layout.classes


def _of_the_samples(theirs: Settings, data: DataConfig) -> Settings:
    """The augmentation and the scale. Of the two keys that set the scale, the user's replaces the source's."""
    augment = {name: value for name, value in theirs.get("augment", {}).items() if name != "color_jitter"}
    if data.resize:
        augment.pop("base_size", None)
    kept = {"augment": augment}
    if theirs.get("resize") and not data.augment.base_size:
        kept["resize"] = theirs["resize"]
    return kept


def _has_their_bands(theirs: Settings, found: DataConfig) -> bool:
    """Whether the source has picked bands that the new images have too. One band may stand for several."""
    bands = theirs.get("bands")
    if not isinstance(bands, list) or theirs.get("pixel_type") != found.pixel_type:
        return False
    return max(bands) <= found.band_count and (len(set(bands)) == len(bands) or found.band_count == 1)


def _of_the_values(theirs: Settings, data: DataConfig, layout: DatasetLayout) -> Settings:
    """What the stored values mean, for images of the same kind and on the same scale."""
    found = layout.data.model_dump(mode="json")
    if (found["bands"], found["pixel_type"]) != (theirs.get("bands", 3), theirs.get("pixel_type", "uint8")):
        return {}
    kept = _unset(theirs, data, ("nodata",))
    # A mean and a deviation are shares of the range that they were measured in.
    if data.value_range != "auto":
        return kept
    normalisation = {name: theirs[name] for name in _NORMALISATION if name in theirs}
    alike = DataConfig.model_validate(found | kept | normalisation | {"brightness": theirs.get("brightness")})
    return kept | normalisation if fits_values(layout, alike) else kept


def _suits(crop: tuple[int, int], size: tuple[int, int] | None) -> bool:
    return size is None or all(side <= _LARGEST_CROP * length for side, length in zip(crop, size, strict=True))


def _unset(theirs: Settings, data: DataConfig, names: tuple[str, ...]) -> Settings:
    """Those of the source's settings that the user has not given. Two maps of labels would otherwise be merged."""
    return {name: theirs[name] for name in names if name in theirs and name not in data.model_fields_set}


def _over(defaults: Settings, data: DataConfig) -> DataConfig:
    given = data.model_dump(exclude_unset=True)
    augment = defaults["augment"] | given.get("augment", {})
    classes = data.classes or defaults.get("classes")
    return DataConfig.model_validate(defaults | given | {"augment": augment, "classes": classes})
