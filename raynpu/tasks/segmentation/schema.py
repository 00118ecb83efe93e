"""The `model` and `data` sections of `task: segmentation`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raynpu.config.paths import AnchoredPath
from raynpu.config.section import Fraction, Section, key

MOST_CLASSES = 4096
Byte = Annotated[int, Field(ge=0, le=255)]
Side = Annotated[int, Field(ge=32, le=8192)]
Architecture = Literal["unet", "fpn", "deeplabv3", "deeplabv3plus", "pspnet", "upernet", "segformer", "fcn"]


class LossConfig(Section):
    cross_entropy: NonNegativeFloat = key(1.0, "The weight of this term, a mean over the batch's labelled pixels.")
    focal: NonNegativeFloat = key(0.0, "The same for focal loss.")
    ohem: NonNegativeFloat = key(0.0, "The weight of cross-entropy on each image's hard pixels, a mean over images.")
    dice: NonNegativeFloat = key(0.0, "The weight of each image's Dice loss, over the classes in it.")
    lovasz: NonNegativeFloat = key(0.0, "The same for the Lovász-softmax loss.")
    class_weights: Literal["auto"] | list[NonNegativeFloat] | None = key(
        None, "For cross-entropy, focal and OHEM. `auto` is 1 / log(1.02 + the class's share), with a mean of 1."
    )
    focal_gamma: NonNegativeFloat = key(2.0, "How strongly focal loss discounts easy pixels.")
    ohem_threshold: Fraction = key(0.7, "A pixel is hard if its true class gets less than this probability.")
    ohem_min_share: Fraction = key(0.0625, "At least this share of an image's labelled pixels count as hard.")

    @model_validator(mode="after")
    def _has_a_term(self) -> Self:
        if not (self.cross_entropy or self.focal or self.ohem or self.dice or self.lovasz):
            raise ValueError("model.loss needs a term with a weight above 0")
        return self


class ModelConfig(Section):
    arch: Architecture = key("unet", "The decoder.")
    encoder: str = key("resnet18", "A timm model, such as `resnet50` or `timm/resnet18.a1_in1k`.")
    pretrained: bool = key(False, "Start the encoder from timm's weights.")
    output_stride: Literal[8, 16, 32] | None = key(None, "For the DeepLabs, `pspnet` and `fcn`; 16 by default.")
    decoder: dict[str, Any] = key({}, "The decoder's own arguments, such as `decoder_channels`.")
    aux_weight: NonNegativeFloat = key(0.0, "Above 0, adds a head on the encoder's last stage but one.")
    head_lr_factor: PositiveFloat = key(1.0, "The learning rate outside the encoder, as a multiple of `optimizer.lr`.")
    norm: Literal["sync", "batch", "frozen", "group"] = key(
        "sync", "BatchNorm over all ranks, over each rank, or fixed in the encoder; or GroupNorm."
    )
    norm_momentum: Fraction | None = key(None, "BatchNorm's momentum, where the model's own is not wanted.")
    encoder_norm_eps: PositiveFloat | None = key(None, "The same for the encoder's epsilon.")
    loss: LossConfig = LossConfig()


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
