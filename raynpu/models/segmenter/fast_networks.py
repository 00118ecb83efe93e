"""Networks for fast inference, after their papers. Each is an encoder, a decoder and a head, as smp's models are."""

from typing import Any

import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn
from torch.nn import functional


def _block(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1, relu: bool = True
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *[nn.ReLU()] * relu)


def _separable(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(_block(inputs, inputs, 3, stride, groups=inputs, relu=False), _block(inputs, outputs, 1))


def _like(values: Tensor, other: Tensor) -> Tensor:
    return functional.interpolate(values, size=other.shape[-2:], mode="bilinear")


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 6 * inputs
        self.has_shortcut = stride == 1 and inputs == outputs
        self.layers = nn.Sequential(
            _block(inputs, wide, 1), _block(wide, wide, 3, stride, groups=wide), _block(wide, outputs, 1, relu=False)
        )

    def forward(self, values: Tensor) -> Tensor:
        return values + self.layers(values) if self.has_shortcut else self.layers(values)


class _FastScnnEncoder(nn.Module):
    out_channels = (64, 128)

    def __init__(self, bands: int) -> None:
        super().__init__()
        self.downsample = nn.Sequential(_block(bands, 32, 3, 2), _separable(32, 48, 2), _separable(48, 64, 2))
        self.bottlenecks = nn.Sequential()
        for inputs, outputs, stride in ((64, 64, 2), (64, 96, 2), (96, 128, 1)):
            self.bottlenecks.append(_Bottleneck(inputs, outputs, stride))
            self.bottlenecks.extend(_Bottleneck(outputs, outputs, 1) for _ in range(2))
        self.pyramid = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), _block(128, 32, 1)) for bins in (1, 2, 3, 6)
        )
        self.merge = _block(256, 128, 1)

    def forward(self, images: Tensor) -> list[Tensor]:
        fine = self.downsample(images)
        coarse = self.bottlenecks(fine)
        return [fine, self.merge(torch.cat([coarse, *(_like(level(coarse), coarse) for level in self.pyramid)], 1))]


class _FastScnnDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.of_fine = _block(64, 128, 1, relu=False)
        self.of_coarse = nn.Sequential(_block(128, 128, 3, groups=128), _block(128, 128, 1, relu=False))
        # The coarse feature has been enlarged four times, so its neighbours lie four pixels apart.
        depthwise: Any = self.of_coarse.get_submodule("0.0")
        depthwise.dilation = depthwise.padding = (4, 4)
        self.classifier = nn.Sequential(_separable(128, 128), _separable(128, 128))

    def forward(self, features: list[Tensor]) -> Tensor:
        fine, coarse = features
        return self.classifier((self.of_fine(fine) + self.of_coarse(_like(coarse, fine))).relu())


class FastScnn(nn.Module):
    """Fast-SCNN of Poudel, Liwicki and Cipolla, 2019: arXiv 1902.04502."""

    def __init__(self, in_channels: int, classes: int) -> None:
        super().__init__()
        self.encoder = _FastScnnEncoder(in_channels)
        self.decoder = _FastScnnDecoder()
        self.segmentation_head = nn.Sequential(nn.Dropout(0.1), nn.Conv2d(128, classes, 1))


class _AttentionRefinement(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrow = _block(inputs, outputs, 3)
        self.gate = _block(outputs, outputs, 1, relu=False)

    def forward(self, values: Tensor) -> Tensor:
        values = self.narrow(values)
        return values * self.gate(values.mean((2, 3), keepdim=True)).sigmoid()


class _BiSeNetDecoder(nn.Module):
    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.spatial_path = nn.Sequential(
            _block(channels[0], 64, 7, 2), _block(64, 64, 3, 2), _block(64, 64, 3, 2), _block(64, width, 1)
        )
        self.global_context = _block(channels[-1], width, 1)
        self.refinements = nn.ModuleList(_AttentionRefinement(channels[stage], width) for stage in (-1, -2))
        self.smoothings = nn.ModuleList(_block(width, width, 3) for _ in range(2))
        self.fuse = _block(2 * width, 2 * width, 1)
        self.gate = nn.Sequential(nn.Conv2d(2 * width, 2 * width, 1), nn.ReLU(), nn.Conv2d(2 * width, 2 * width, 1))
        self.output = _block(2 * width, 64, 3)

    def forward(self, features: list[Tensor]) -> Tensor:
        """Fuses the spatial path and the context path. `features[0]` is the image itself."""
        spatial = self.spatial_path(features[0])
        context = self.global_context(features[-1].mean((2, 3), keepdim=True))
        stages = zip(self.refinements, self.smoothings, features[:-3:-1], (features[-2], spatial), strict=True)
        for refine, smooth, feature, finer in stages:
            context = smooth(_like(context + refine(feature), finer))
        fused = self.fuse(torch.cat([spatial, context], 1))
        return self.output(fused + fused * self.gate(fused.mean((2, 3), keepdim=True)).sigmoid())


class BiSeNet(nn.Module):
    """BiSeNet of Yu and others, 2018: arXiv 1808.00897."""

    def __init__(
        self,
        encoder_name: str,
        encoder_weights: bool | None,
        classes: int,
        decoder_channels: int = 128,
        **of_encoder: object,
    ) -> None:
        super().__init__()
        self.encoder = smp.encoders.get_encoder(encoder_name, weights=encoder_weights, **of_encoder)
        self.decoder = _BiSeNetDecoder(self.encoder.out_channels, decoder_channels)
        self.segmentation_head = nn.Conv2d(64, classes, 1)


class _HrNetDecoder(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.mix = _block(channels, channels, 1)

    def forward(self, features: list[Tensor]) -> Tensor:
        finest, *others = features[-4:]
        return self.mix(torch.cat([finest, *(_like(branch, finest) for branch in others)], 1))


class HrNet(nn.Module):
    """HRNetV2 of Wang and others, 2019: arXiv 1908.07919. timm has the branches."""

    def __init__(self, encoder_name: str, encoder_weights: bool | None, classes: int, **of_encoder: object) -> None:
        super().__init__()
        # By default timm widens each branch, for classification.
        self.encoder = smp.encoders.get_encoder(
            encoder_name, weights=encoder_weights, feature_location="", **of_encoder
        )
        channels = sum(self.encoder.out_channels[-4:])
        self.decoder = _HrNetDecoder(channels)
        self.segmentation_head = nn.Conv2d(channels, classes, 1)
