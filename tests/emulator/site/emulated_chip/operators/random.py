"""Random numbers. They are neither a chip's nor the CPU's, but they follow the state of torch_npu's generator."""

import math

import numpy
import torch

from emulated_chip.operators.registry import Changed, DType, Float32, Out, operator


def _generator(seed, offset):
    return torch.Generator().manual_seed(int(numpy.random.SeedSequence([seed % 2**64, offset]).generate_state(1)[0]))


def kept_by(mask, shape):
    """A mask of dropout has a bit for each element."""
    return torch.from_numpy(numpy.unpackbits(mask.numpy(), count=math.prod(shape))).view(shape).bool()


@operator("InplaceNormal")
def normal(out: Changed, mean: Float32, deviation: Float32, seed: int, offset: int):
    out.normal_(mean, deviation, generator=_generator(seed, offset))


@operator("InplaceUniform")
def uniform(out: Changed, low: float, high: float, seed: int, offset: int):
    out.uniform_(low, high, generator=_generator(seed, offset))


@operator("InplaceRandom")
def whole_numbers(out: Changed, low: int, high: int, seed: int, offset: int):
    out.random_(low, high, generator=_generator(seed, offset))


@operator("InplaceBernoulli")
def bernoulli(out: Changed, probability, seed: int, offset: int):
    out.bernoulli_(probability, generator=_generator(seed, offset))


@operator("Multinomial")
def multinomial(weights, count: int, replaces: bool, seed: int, offset: int, out: Out):
    return weights.multinomial(count, replaces, generator=_generator(seed, offset))


@operator("DropoutGenMaskV2")
def dropout_mask(shape, dropped: float, seed: int, offset: int, dtype: DType, out: Out):
    is_kept = torch.rand(8 * len(out), generator=_generator(seed, offset)) >= dropped
    return torch.from_numpy(numpy.packbits(is_kept.numpy()))


@operator("DropoutDoMask")
def dropout(values, mask, dropped: float, out: Out):
    return values * kept_by(mask, values.shape) / (1 - dropped)
