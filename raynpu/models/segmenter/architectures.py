"""segmentation_models_pytorch's decoders, and FCN, over timm encoders."""

import inspect
import re
from typing import Any

import segmentation_models_pytorch as smp
import timm
from torch import Tensor, nn
from torch.nn import functional

from raynpu.config.validation import nearest
from raynpu.errors import InputError
from raynpu.models.segmenter.schema import ModelConfig

SIZE_MULTIPLE = 32
# These normalise a feature that is pooled to one pixel, which takes two images.
POOLS_TO_A_PIXEL = ("deeplabv3", "deeplabv3plus", "upernet")


class FcnHead(nn.Sequential):
    def __init__(self, channels: int, classes: int, dropout: float = 0.1) -> None:
        inner = max(channels // 4, 16)
        super().__init__(
            nn.Conv2d(channels, inner, 3, padding=1, bias=False),
            nn.BatchNorm2d(inner),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Conv2d(inner, classes, 1),
        )


class Fcn(nn.Module):
    def __init__(
        self, encoder_name: str, encoder_weights: Any, classes: int, output_stride: int, decoder_dropout: float = 0.1
    ) -> None:
        super().__init__()
        self.encoder = smp.encoders.get_encoder(encoder_name, weights=encoder_weights, output_stride=output_stride)
        self.segmentation_head = FcnHead(self.encoder.out_channels[-1], classes, decoder_dropout)


_CLASSES = {
    "unet": smp.Unet,
    "fpn": smp.FPN,
    "deeplabv3": smp.DeepLabV3,
    "deeplabv3plus": smp.DeepLabV3Plus,
    "pspnet": smp.PSPNet,
    "upernet": smp.UPerNet,
    "segformer": smp.Segformer,
    "fcn": Fcn,
}


class Segmenter(nn.Module):
    """Takes normalised images of any size. Its weights have the names that they have in the library's model."""

    def __init__(self, config: ModelConfig, classes: int, pretrained: bool) -> None:
        super().__init__()
        parts = library_model(config, classes, pretrained)
        self.encoder, self.segmentation_head = parts.encoder, parts.segmentation_head
        self.decoder = getattr(parts, "decoder", None)
        self.aux_head = FcnHead(self.encoder.out_channels[-2], classes) if config.aux_weight else None

    def forward(self, images: Tensor) -> list[Tensor]:
        """The logits, followed in training by the auxiliary head's."""
        height, width = images.shape[-2:]
        padded = functional.pad(images, (0, -width % SIZE_MULTIPLE, 0, -height % SIZE_MULTIPLE))
        return [logits[..., :height, :width] for logits in self._on_padded(padded)]

    def _on_padded(self, images: Tensor) -> list[Tensor]:
        features = self.encoder(images)
        outputs = [self.segmentation_head(self.decoder(features) if self.decoder else features[-1])]
        if self.aux_head and self.training:
            outputs.append(self.aux_head(features[-2]))
        return [resized(logits, images.shape[-2:]) for logits in outputs]


def resized(values: Tensor, size: Any) -> Tensor:
    return values if values.shape[-2:] == tuple(size) else functional.interpolate(values, size=size, mode="bilinear")


def logits_of(model: nn.Module, images: Tensor) -> list[Tensor]:
    """At the images' size. The user's model may return one tensor, or something with `.logits`, at any size."""
    output = model(images)
    output = getattr(output, "logits", output)
    return [resized(logits, images.shape[-2:]) for logits in ([output] if isinstance(output, Tensor) else output)]


def library_model(config: ModelConfig, classes: int, pretrained: bool) -> Any:
    name = re.sub("^(timm/|tu-)", "", config.encoder)
    if not re.fullmatch(r"[\w.]+", name) or not timm.is_model(name):
        raise InputError(f"model.encoder={config.encoder} is not a timm model.{nearest(name, timm.list_models())}")
    model_class = _CLASSES[config.arch]
    own = [name for name in inspect.signature(model_class.__init__).parameters if name.startswith(("decoder_", "psp_"))]
    if unknown := config.decoder.keys() - own:
        raise InputError(f"Unknown key model.decoder.{min(unknown)}. Those of {config.arch} are: {', '.join(own)}.")
    arguments = {"encoder_name": f"tu-{name}", "encoder_weights": pretrained or None, "classes": classes}
    try:
        return model_class(**arguments, **_stride_arguments(config), **config.decoder)
    except (OSError, RuntimeError, TypeError, ValueError, AssertionError, IndexError) as error:
        what = f"the pretrained {name}" if pretrained else name
        raise InputError(f"model.arch={config.arch} cannot be built on {what}: {str(error)[:300]}") from None


def _stride_arguments(config: ModelConfig) -> dict[str, int]:
    stride = config.output_stride or 16
    if config.arch.startswith("deeplab"):
        return {"encoder_output_stride": stride}
    if config.arch == "pspnet":
        # The library's default stops at the encoder's third stage, where the paper dilates the last two.
        return {"encoder_depth": 5, "output_stride": stride, "upsampling": stride}
    if config.arch == "fcn":
        return {"output_stride": stride}
    if config.output_stride not in (None, 32):
        raise InputError(
            f"model.arch={config.arch} reads the encoder at every stride, so it takes no model.output_stride."
        )
    return {}
