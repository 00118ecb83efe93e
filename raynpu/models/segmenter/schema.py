"""The `model` section of `task: segmentation`."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from raynpu.config.section import Fraction, Section, key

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
