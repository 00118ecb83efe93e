"""Resolves each `auto` of the data section once, so that a stored config has all that its model needs."""

import statistics
from pathlib import Path

import numpy as np

from raynpu.config.layers import Tree
from raynpu.data.images.datasets import Shapes
from raynpu.data.images.files.headers import Header, read_header
from raynpu.data.images.files.nodata import comparable_tag
from raynpu.data.images.files.rasters import Window
from raynpu.data.images.files.readers import ImageReader
from raynpu.data.images.layouts.classes import numbered_classes
from raynpu.data.images.layouts.layout import DatasetLayout
from raynpu.data.images.schema import LARGEST_DEFAULT_CROP, DataConfig
from raynpu.data.images.value_check import brightness_of, check_file, sample_of
from raynpu.errors import InputError

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# What a model was trained on, and takes from then on.
INPUT_KEYS = ("bands", "pixel_type", "value_range", "training_nodata", "mean", "std")
_MEASURED_IMAGES = 64
_SAMPLED_PIXELS_OF_AN_IMAGE = 4096

Place = tuple[Path, Window | None]


def resolve_auto_settings(data: DataConfig) -> DatasetLayout:
    """Returns a layout whose `data` has every `auto` resolved from the training images, and its classes filled in."""
    layout = DatasetLayout(data)
    if layout.classes == numbered_classes(len(layout.classes)) and not isinstance(data.classes, list):
        data = data.model_copy(update={"classes": len(layout.classes)})
    elif len(set(layout.classes)) == len(layout.classes):
        data = data.model_copy(update={"classes": layout.classes})
    if not data.colors and (colors := layout.colors_of_the_tool()):
        data = data.model_copy(update={"colors": colors})
    is_open = any(getattr(data, name) == "auto" for name in INPUT_KEYS)
    places = _some_training_images(layout) if is_open and not data.to_rgb else []
    data = _with_kind_of(data, places)
    if data.training_nodata == "auto":
        data = data.model_copy(update={"training_nodata": _shared_tag(places)})
    found: Tree = {"value_range": (0.0, 255.0), **IMAGENET} if data.is_rgb else _measure(data, places)
    if data.brightness is None:
        data = data.model_copy(update={"brightness": found.pop("brightness", None)})
    if data.crop_size == "auto":
        found["crop_size"] = suitable_crop(training_size(layout))
    data = data.model_copy(update={name: value for name, value in found.items() if getattr(data, name) == "auto"})
    return DatasetLayout(_checked(data), layout.listings)


def training_size(layout: DatasetLayout) -> tuple[int, int] | None:
    """Returns the median size at which the model sees a training image."""
    if layout.data.layout == "shapes":
        return layout.data.seen_size(Shapes.SIDE, Shapes.SIDE)
    return usual_size(layout.data, [path for path, _ in _some_training_images(layout)])


def fits_values(layout: DatasetLayout, data: DataConfig) -> bool:
    """Whether the training images pass the value check of a model with the resolved section `data`."""
    try:
        for path in dict.fromkeys(path for path, _ in _some_training_images(layout)):
            check_file(ImageReader(data), path)
    except InputError:
        return False
    return True


def _with_kind_of(data: DataConfig, places: list[Place]) -> DataConfig:
    """Resolves `bands` and `pixel_type` from the first training image."""
    found: Tree = {"bands": 3, "pixel_type": "uint8"}
    if places:
        first = read_header(places[0][0])
        found = {"bands": 3 if first.is_photo else first.bands - first.has_alpha, "pixel_type": first.pixel_type}
        if data.bands == "auto" and first.has_alpha and _alpha_holds_data(first, places):
            found["bands"] = first.bands
    return data.model_copy(update={name: value for name, value in found.items() if getattr(data, name) == "auto"})


def _alpha_holds_data(first: Header, places: list[Place]) -> bool:
    """Whether the alpha band holds measurements. GDAL marks a fourth 8-bit band as alpha, near-infrared too."""
    reader = ImageReader(DataConfig(bands=(first.bands,), pixel_type="any"))
    alike = [place for place in places if read_header(place[0]).bands == first.bands]
    if len(alike) < len(places):
        return False
    alpha = np.concatenate([sample_of(reader.read(*place).pixels, _SAMPLED_PIXELS_OF_AN_IMAGE) for place in alike])
    # Transparency is nearly all of two values, 0 and its highest, with soft edges between them.
    values, counts = np.unique(alpha[alpha > 0], return_counts=True)
    return len(values) > 1 and bool(counts[:-1].sum() > 0.25 * counts.sum())


def _some_training_images(layout: DatasetLayout) -> list[Place]:
    try:
        pairs = layout.listed("train")
    except InputError:  # Whatever needs these images raises it again.
        return []
    if not pairs:
        return []
    indices = range(0, len(pairs), -(-len(pairs) // _MEASURED_IMAGES))
    return [place for index in indices if (place := pairs.image(index))]


def _shared_tag(places: list[Place]) -> float | None:
    """Returns the no-data tag that all the images share. An exported model needs it, since it sees no files."""
    tags = {comparable_tag(read_header(path).nodata) for path, _ in places}
    return tags.pop() if len(tags) == 1 else None


def _measure(data: DataConfig, places: list[Place]) -> Tree:
    """Returns the images' `value_range`, `mean`, `std` and `brightness`, or defaults if there are no images."""
    if not places:
        if data.value_range == "auto" and data.pixel_type != "uint8":
            raise InputError("There are no training images to measure, so set data.value_range, such as [0, 4095].")
        grey = {name: (round(sum(values) / 3, 3),) for name, values in IMAGENET.items()}
        return {"value_range": (0.0, 255.0), **grey}
    reader = ImageReader(data, places[0][0])
    rows = []
    samples = []
    for place in places:
        pixels = reader.read(*place).pixels
        samples.append(sample_of(pixels, _SAMPLED_PIXELS_OF_AN_IMAGE))
        values = np.ma.masked_invalid(np.asarray(pixels, np.float64).reshape(-1, data.band_count))
        rows.append(np.ma.stack([values.count(0), values.mean(0), values.var(0), values.min(0), values.max(0)]))
    counts, means, variances, lows, highs = np.ma.stack(rows, 1)
    if not counts.sum():
        raise InputError(f"The training images, such as {places[0][0]}, hold no data at all.")
    low, high = _value_range(data, float(lows.min()), float(highs.max()))
    weights = counts / counts.sum(0)
    mean = (weights * means).sum(0)
    std = np.ma.sqrt((weights * (variances + (means - mean) ** 2)).sum(0)).filled(0)
    # A band that never changes has nothing to scale.
    std = np.where(std > 1e-7 * np.abs(mean.filled(0)), std / (high - low), 1.0)
    return {
        "value_range": (low, high),
        "mean": _rounded((mean.filled(low) - low) / (high - low)),
        "std": _rounded(std),
        "brightness": brightness_of(np.concatenate(samples), (low, high)),
    }


def _value_range(data: DataConfig, low: float, high: float) -> tuple[float, float]:
    if data.value_range != "auto":
        return data.value_range
    if data.pixel_type in ("uint8", "integer") and low >= 0:
        return 0.0, 2.0 ** max(int(high).bit_length(), 8) - 1
    return (0.0, 1.0) if 0 <= low <= high <= 1 else (low, high if high > low else low + 1)


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.6g}") for value in values)


def _checked(data: DataConfig) -> DataConfig:
    """Expands `mean` and `std` to one value for each band, and refuses settings that do not suit the bands."""
    bands = data.band_count
    whole = {}
    for name in IMAGENET:
        values = getattr(data, name)
        if len(values) == 1:
            whole[name] = values * bands
        elif len(values) == 3 and bands == 1:
            # A config for RGB, on grey images.
            whole["bands"] = (data.bands[0] if isinstance(data.bands, tuple) else 1,) * 3
        elif len(values) != bands:
            raise InputError(f"data.{name} has {len(values)} values for {bands} bands. Give one for each, or auto.")
    if "bands" in whole:
        return _checked(data.model_copy(update={"bands": whole["bands"]}))
    jitter = data.augment.color_jitter
    if isinstance(jitter, tuple) and jitter[3] and not data.is_rgb:
        raise InputError("data.augment.color_jitter changes the hue, which only 8-bit RGB images have. Make that 0.")
    if data.to_rgb and not data.is_rgb:
        raise InputError("data.to_rgb reads every image as 8-bit RGB, so it takes no other data.bands.")
    if data.layout == "shapes" and not data.is_rgb:
        raise InputError("data.layout=shapes draws 8-bit RGB images, so it takes no other data.bands or pixel_type.")
    return data.model_copy(update=whole)


# The networks halve a size five times, and some normalise what is left, which takes more than one pixel.
_MULTIPLE = 32
_SMALLEST = 64


def usual_size(data: DataConfig, images: list[Path]) -> tuple[int, int] | None:
    """Returns the median height and width at which the model sees these images."""
    sizes = [data.seen_size(header.height, header.width) for header in map(read_header, images)]
    if not sizes:
        return data.resize
    heights, widths = zip(*sizes, strict=True)
    return statistics.median_low(heights), statistics.median_low(widths)


def suitable_crop(size: tuple[int, int] | None) -> int:
    """Returns the side of the largest square that images of this size fill, so that little is padding."""
    if size is None:
        return LARGEST_DEFAULT_CROP
    return min(max(min(size) // _MULTIPLE * _MULTIPLE, _SMALLEST), LARGEST_DEFAULT_CROP)
