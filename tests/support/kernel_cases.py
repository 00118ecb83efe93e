"""Inputs for every faster form of an operator. As a program, this runs the NPU's forms and saves their results."""

import sys
from functools import partial
from typing import get_args

import torch

from raynpu.config.engine import DeviceKernel
from raynpu.kernels import chunked_loss, plain
from raynpu.kernels.cpu import matmul
from raynpu.kernels.selection import cpu_kernels
from raynpu.models.causal_lm.fused import linear_attention

NPU_OPERATORS = ("rms_norm", "rotary", "swiglu", "geglu", "cross_entropy", "linear", "causal_attention")
NPU_OPERATORS += ("varlen_attention", "grouped_linear", "permute", "unpermute")


def weights(*shape, scale=1.0):
    return (scale * torch.randn(shape)).requires_grad_()


def targets(rows, classes, ignored=0.0):
    return torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, plain.IGNORED)


def rotary(batch, width, positions_per_sample=False):
    angles = torch.randn(batch if positions_per_sample else 1, 1, 5, width)
    return weights(batch, 2, 5, width), angles.cos(), angles.sin()


def attention(tokens, width, heads=3, key_heads=3):
    return weights(2, heads, tokens, width), *(weights(2, key_heads, tokens, width) for _ in range(2)), 0.3


def documents(ends, window=None, heads=4, key_heads=2):
    tokens = ends[-1]
    return weights(tokens, heads, 8), *(weights(tokens, key_heads, 8) for _ in range(2)), ends, 0.3, window, 0.0


def output_layer(classes, scale=1.0, bias=False):
    return (
        weights(600, 8, scale=scale),
        weights(classes, 8, scale=0.3),
        weights(classes) if bias else None,
        targets(600, classes, 0.2),
    )


def convolution(channels, side, bias=True):
    return (
        weights(2, channels, side, side + 1),
        weights(4, channels, 3, 3, scale=channels**-0.5),
        weights(4) if bias else None,
    )


def groups(*counts, inputs=16, outputs=8, is_frozen=False):
    matrices = weights(len(counts), outputs, inputs, scale=inputs**-0.5).requires_grad_(not is_frozen)
    return weights(sum(counts), inputs), matrices, torch.tensor(counts)


def routed(tokens, per_token):
    return weights(tokens, 8), torch.randint(5, (tokens, per_token))


def sorted_rows(tokens, per_token=None):
    rows = tokens * (per_token or 1)
    return weights(rows, 8), torch.randperm(rows).int(), weights(tokens, per_token) if per_token else None


# Each operator has cases that its faster forms take, and cases for which they must step aside.
CASES = {
    "rms_norm": {"a batch": lambda: (weights(2, 5, 16), weights(16), 1e-2)},
    "rotary": {
        "shared positions": partial(rotary, 2, 128),
        "each sample's own positions": partial(rotary, 2, 16, positions_per_sample=True),
        "angles that train": lambda: (weights(2, 2, 5, 16), weights(1, 1, 5, 16), weights(1, 1, 5, 16)),
        "too many samples": partial(rotary, 1000, 4),
    },
    "swiglu": {"a batch": lambda: (weights(2, 5, 32),)},
    "geglu": {"a batch": lambda: (weights(2, 5, 32),)},
    "varlen_attention": {
        "documents": partial(documents, (7, 8, 30)),
        "a window": partial(documents, (3, 600), window=5),
        "a window beyond a block": partial(documents, (3, 600), window=300),
        "too many documents": partial(documents, tuple(range(2, 2200, 2))),
    },
    "cross_entropy": {
        "a batch": lambda: (weights(7, 11), targets(7, 11)),
        "too many rows": lambda: (weights(200_001, 3), targets(200_001, 3)),
    },
    "linear": {
        "with a bias": lambda: (weights(2, 9, 5), weights(4, 5), weights(4)),
        "without": lambda: (weights(9, 5), weights(4, 5), None),
    },
    "causal_attention": {
        "one token": partial(attention, 1, 8),
        "whole blocks": partial(attention, 128, 16),
        "a last short block": partial(attention, 150, 32),
        "too long": partial(attention, 70, 8),
        "grouped heads": partial(attention, 9, 8, heads=6, key_heads=2),
    },
    "linear_cross_entropy": {
        "a large vocabulary": partial(output_layer, 5003),
        "losses beyond the tiles' range": partial(output_layer, 5003, scale=40),
        "a bias": partial(output_layer, 5003, bias=True),
        "a small vocabulary": partial(output_layer, 50),
    },
    "upsampled_conv3x3": {"with a bias": partial(convolution, 6, 5), "without": partial(convolution, 3, 1, bias=False)},
    "grouped_linear": {
        "some empty groups": partial(groups, 0, 5, 1, 0, 9, 0),
        "one group": partial(groups, 3),
        "one row": partial(groups, 0, 1),
        "no rows": partial(groups, 0, 0),
        "frozen weights": partial(groups, 2, 0, 3, is_frozen=True),
        "rows by columns": lambda: (weights(16, 5).T, *groups(2, 3)[1:]),
        "too many groups": partial(groups, *[1] * 1025),
        "too wide": partial(groups, 2, 1, inputs=65_536),
        "a width of one": partial(groups, 2, 1, outputs=1),
    },
    "permute": {
        "three choices": partial(routed, 20, 3),
        "one choice": partial(routed, 20, 1),
        "no tokens": partial(routed, 0, 3),
        "too many choices": partial(routed, 2, 513),
    },
    "unpermute": {
        "three choices": partial(sorted_rows, 20, 3),
        "no weights": partial(sorted_rows, 20),
        "no tokens": partial(sorted_rows, 0, 3),
        "too many choices": partial(sorted_rows, 2, 513),
    },
}

_CPU = cpu_kernels("fp32")
_ROW_LOSSES = {
    "chunked": chunked_loss.plain_row_loss,
    "chunked for the compiler": chunked_loss.fusable_row_loss,
    "chunked by autograd": chunked_loss.row_loss_by_autograd(plain.cross_entropy),
}
HOST_FORMS = {
    **{("cpu", name): getattr(_CPU, name) for name in _CPU.names()},
    ("cpu", "linear"): matmul.linear,
    **{
        (n, "linear_cross_entropy"): partial(chunked_loss.linear_cross_entropy, row_loss=r)
        for n, r in _ROW_LOSSES.items()
    },
}


def value_and_gradients(function, operator, case, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    arguments = [
        value.detach().to(device, dtype if value.is_floating_point() else None).requires_grad_(value.requires_grad)
        if isinstance(value, torch.Tensor)
        else value
        for value in CASES[operator][case]()
    ]
    result = function(*arguments)
    result, *places = result if isinstance(result, tuple) else [result]
    leaves = [value for value in arguments if isinstance(value, torch.Tensor) and value.requires_grad]
    gradients = torch.autograd.grad(result, leaves, torch.randn(result.shape).to(result))
    return [tensor.detach().cpu().float() for tensor in (result, *places, *gradients)]


if __name__ == "__main__":
    from raynpu.kernels.npu.fused import FUSED

    assert tuple(FUSED) == NPU_OPERATORS and (*FUSED, *linear_attention.KERNELS) == get_args(DeviceKernel)
    results = {(n, case): value_and_gradients(FUSED[n], n, case, "npu") for n in FUSED for case in CASES[n]}
    torch.save(results, sys.argv[1])
