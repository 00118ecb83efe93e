"""Operators that fill, copy, join and repeat."""

import torch
from torch.nn import functional

from emulated_chip.operators.registry import Changed, DType, Out, operator


@operator("InplaceZero", "ForeachZeroInplace")
def zero(out: Changed):
    out.zero_()


@operator("InplaceOne")
def one(out: Changed):
    out.fill_(1)


@operator("InplaceFillScalar", "InplaceFillTensor")
def fill(out: Changed, value):
    out.fill_(value.item() if torch.is_tensor(value) else value)


@operator("InplaceMaskedFillScalar", "InplaceMaskedFillTensor")
def masked_fill(values: Changed, mask, value):
    values.masked_fill_(mask.bool(), value)


@operator("Arange")
def arange(start, end, step, out: Out):
    return torch.arange(start, end, step, dtype=out.dtype)


@operator("Eye")
def eye(rows: int, columns: int, out: Out):
    return torch.eye(rows, columns)


@operator("InplaceCopy")
def copy(out: Changed, source):
    out.copy_(source)


@operator("ForeachCopy")
def copy_each(source, out: Out):
    return source


@operator("Cast")
def cast(values, dtype: DType, out: Out):
    return values.to(dtype)


@operator("Cat")
def cat(parts, axis: int, out: Out):
    return torch.cat(parts, axis)


@operator("Stack")
def stack(parts, axis: int, out: Out):
    return torch.stack(parts, axis)


@operator("ChunkCat")
def chunk_cat(parts, axis: int, chunks: int, out: Out):
    return torch._chunk_cat(parts, axis, chunks)


@operator("SplitWithSize")
def split(values, sizes, axis: int, outs: Out):
    return values.split(sizes, axis)


@operator("ConstantPadNd")
def pad(values, padding, value, out: Out):
    return functional.pad(values, padding, value=value)


@operator("Repeat")
def repeat(values, times, out: Out):
    return values.repeat(times)


@operator("RepeatInterleave")
def repeat_each(values, times, size: int, out: Out):
    return values.repeat_interleave(times)


@operator("RepeatInterleaveInt")
def repeat_each_alike(values, times: int, size: int, out: Out):
    return values.repeat_interleave(times)


@operator("RepeatInterleaveIntWithDim")
def repeat_each_along(values, times: int, axis: int, size: int, out: Out):
    return values.repeat_interleave(times, axis)


@operator("Flip")
def flip(values, axes, out: Out):
    return values.flip(axes)


@operator("Roll")
def roll(values, shifts, axes, out: Out):
    return values.roll(shifts, axes)


@operator("Tril", "InplaceTril")
def lower_triangle(values, diagonal: int, out: Out):
    return values.tril(diagonal)


@operator("Triu", "InplaceTriu")
def upper_triangle(values, diagonal: int, out: Out):
    return values.triu(diagonal)
