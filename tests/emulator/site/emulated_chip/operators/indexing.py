"""Operators that pick elements, or put them in their places."""

import torch
from torch.nn import functional

from emulated_chip import runtime
from emulated_chip.memory import tensor_at
from emulated_chip.operators.registry import Changed, Int32, Out, operator

aten = torch.ops.aten


def _indices(given):
    """An empty tensor stands for a whole axis."""
    return [None if each is None or each.shape == (0,) else each for each in given]


def _write_with_sizes(out, result):
    """The output has room for the largest result that there could be."""
    tensor_at(out.data_ptr(), out.dtype, [result.numel()]).copy_(result.flatten())
    runtime.set_sizes(out, result.shape)


@operator("Index")
def index(table, indices, out: Out):
    return aten.index(table, _indices(indices)) if out.numel() else None


@operator("IndexPutImpl")
def index_put(values: Changed, indices, source, accumulates: bool, is_unsafe: bool):
    if source.numel():
        aten.index_put_(values, _indices(indices), source, accumulates)


@operator("Gather")
def gather(table, axis: int, indices, out: Out):
    return table.gather(axis, indices.long())


@operator("IndexSelect")
def index_select(table, axis: int, indices, out: Out):
    return table.index_select(axis, indices)


@operator("Scatter", "ScatterValue", "InplaceScatter", "InplaceScatterValue")
def scatter(values, axis: int, indices, source, reduction: int, out: Out):
    how = {"reduce": ["add", "multiply"][reduction - 1]} if reduction else {}
    return values.scatter(axis, indices.long(), source, **how)


@operator("ScatterAdd")
def scatter_add(values, axis: int, indices, source, out: Out):
    return values.scatter_add(axis, indices.long(), source)


@operator("IndexAdd")
def index_add(values, axis: int, indices, source, alpha, out: Out):
    return values.index_add(axis, indices, source, alpha=alpha)


@operator("IndexCopy", "InplaceIndexCopy")
def index_copy(values, axis: int, indices, source, out: Out):
    return values.index_copy(axis, indices, source)


@operator("OneHot")
def one_hot(indices, classes: Int32, on, off, axis: int, out: Out):
    return torch.where(indices[..., None] == torch.arange(classes), on, off).movedim(-1, axis)


@operator("Embedding")
def embedding(table, indices, out: Out):
    return functional.embedding(indices, table)


@operator("EmbeddingDenseBackward")
def embedding_backward(upstream, indices, rows: int, padding: int, by_frequency: bool, out: Out):
    return aten.embedding_dense_backward(upstream, indices, rows, padding, by_frequency)


@operator("Nonzero")
def nonzero(values, out: Changed):
    _write_with_sizes(out, values.nonzero())


@operator("NonzeroV2")
def nonzero_by_axis(values, out: Changed):
    _write_with_sizes(out, values.nonzero().T)


@operator("MaskedSelect")
def masked_select(values, mask, out: Changed):
    _write_with_sizes(out, values.masked_select(mask))
