"""The `data` section of `task: segmentation`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from raynpu.config.paths import AnchoredPath
from raynpu.config.section import Fraction, Section, key

MOST_CLASSES = 4096
Byte = Annotated[int, Field(ge=0, le=255)]
Side = Annotated[int, Field(ge=32, le=8192)]


class Folders(Section):
    images: AnchoredPath = Field(description="A folder of images, read at any depth.")
    masks: AnchoredPath = Field(description="A folder of masks with the images' stems, or a COCO JSON file.")


class AugmentConfig(Section):
    scale: tuple[PositiveFloat, PositiveFloat] = key((0.5, 2.0), "The range of the random scale.")
    base_size: PositiveInt | None = key(None, "The shorter side at scale 1. The default is the image's own.")
    flip: bool = key(True, "Mirror half of the samples.")
    color_jitter: Fraction | tuple[Fraction, Fraction, Fraction, Fraction] = key(
        0.0, "The most that brightness, contrast and saturation change; or those three and hue."
    )
    blur: Fraction = key(0.0, "The share of samples that get a Gaussian blur of up to one pixel.")


class DataConfig(Section):
    layout: Literal["folders", "cityscapes", "voc", "ade20k", "coco", "shapes"] = key(
        "folders", "The named data sets take `root`. `shapes` is generated."
    )
    root: AnchoredPath | None = key(None, "The data set's folder.")
    train: Folders | None = None
    val: Folders | None = None
    test: Folders | None = None
    sbd: AnchoredPath | None = key(None, "`voc` only: a folder of SBD masks, PNG or `.mat`, to train on as well.")
    classes: (
        Annotated[int, Field(ge=2, le=MOST_CLASSES)]
        | Annotated[list[str], Field(min_length=2, max_length=MOST_CLASSES)]
        | None
    ) = key(None, "A number or a list of names. The named data sets have their own.")
    ignore_index: int | None = key(255, "The label of pixels that do not count.")
    label_map: dict[NonNegativeInt, int] = key({}, "Stored labels to replace, such as `{255: 1}`.")
    colors: list[tuple[Byte, Byte, Byte]] | None = key(
        None, "Each class's colour in RGB masks and in predictions. Colours beyond the classes are ignored."
    )
    exif: Literal["auto", "upright", "stored"] = key(
        "auto", "Whether masks were drawn on EXIF-rotated images as shown, or as stored. `auto` goes by their sizes."
    )
    crop_size: Side | tuple[Side, Side] = key(512, "The size of training samples, or `[height, width]`.")
    mean: tuple[float, float, float] = key((0.485, 0.456, 0.406), "Subtracted from RGB values between 0 and 1.")
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = key((0.229, 0.224, 0.225), "What they are divided by.")
    augment: AugmentConfig = AugmentConfig()


def as_pair(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
