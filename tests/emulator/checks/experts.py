"""Checks of the operators of a mixture of experts, and of raynpu's use of them. Run as ``python -m ...``."""

import os
from collections import Counter
from itertools import product
from unittest import mock

import pytest
import torch
import torch_npu
from torch.utils._python_dispatch import TorchDispatchMode

from raynpu.kernels import plain
from raynpu.kernels.checking import TOLERANCES, faults_of
from raynpu.kernels.npu import experts

OPERATORS = {
    "grouped_linear": "npu_grouped_matmul",
    "permute": "npu_moe_token_permute",
    "unpermute": "npu_moe_token_unpermute",
}
FORMS = {name: getattr(experts, name) for name in OPERATORS}
NPU = torch.device("npu:0")


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=NPU)


def check_the_limits():
    def multiply(left, right, ends, kind=0):
        ends = torch.as_tensor(ends).to(NPU)
        return torch_npu.npu_grouped_matmul([left], [right], group_list=ends, split_item=2, group_type=kind)

    permute, unpermute = torch_npu.npu_moe_token_permute, torch_npu.npu_moe_token_unpermute
    places = torch.arange(513, device=NPU)
    refused = [
        ("1024 groups", multiply, ones(2, 3), ones(1025, 3, 2), [2] * 1025),
        ("below 65536", multiply, ones(2, 2**16), ones(1, 2**16, 2), [2]),
        ("cover the whole", multiply, ones(4, 3), ones(2, 3, 2), [1, 3]),
        ("int64", multiply, ones(2, 3), ones(1, 3, 2), torch.tensor([2]).int()),
        ("one dtype", multiply, ones(2, 3).half(), ones(1, 3, 2), [2]),
        ("must be transposed", multiply, ones(2, 3), ones(3, 2), [3], 2),
        ("must be transposed", multiply, ones(3, 2).T, ones(1, 3, 2), [2]),
        ("cannot be transposed", multiply, ones(3, 2).T, ones(2, 3).T, [3], 2),
        ("at most 512", permute, ones(1, 2), places[None]),
        ("fewer than", permute, ones(1, 1).expand(2**24 - 1, 1), places[:1].expand(2**24 - 1)),
        ("at most 512", unpermute, ones(513, 2), places.int(), ones(1, 513)),
        ("int32", unpermute, ones(513, 2), places),
        ("each row once", unpermute, ones(2, 2), ones(2, dtype=torch.int32)),
    ]
    for said, operator, *arguments in refused:
        with pytest.raises(RuntimeError, match=said):
            operator(*arguments)


def check_the_checks_at_start_up():
    for dtype in TOLERANCES:
        assert faults_of(FORMS, NPU, dtype) == dict.fromkeys(FORMS)
    wrong = [*OPERATORS.items(), *((name, f"{OPERATORS[name]}:backward") for name in ("permute", "unpermute"))]
    for name, fault in wrong:
        with mock.patch.dict(os.environ, EMULATED_NPU_WRONG_OP=fault):
            assert [name for name, found in faults_of(FORMS, NPU, torch.bfloat16).items() if found] == [name]


def layer(permute, grouped_linear, unpermute, count=12):
    """The result and the gradients of a layer of six experts, of which one is never chosen."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape).to(NPU).requires_grad_() for shape in [(count, 8), (6, 4, 8), (count, 2)]]
    (tokens, weights, shares), choices = leaves, torch.randint(5, (count, 2)).to(NPU)
    counts = choices.new_zeros(6).scatter_add_(0, choices.flatten(), torch.ones_like(choices).flatten())
    rows, places = permute(tokens, choices)
    result = unpermute(grouped_linear(rows, weights, counts), places, shares)
    return [result, *torch.autograd.grad(result.float().square().sum(), leaves)]


def assert_close(found, expected):
    torch.testing.assert_close([each.cpu() for each in found], [each.cpu() for each in expected])


PLAIN = plain.permute, plain.grouped_linear, plain.unpermute
FUSED = experts.permute, experts.grouped_linear, experts.unpermute


def check_fused_and_plain_forms_mix():
    for forms in product(*zip(PLAIN, FUSED, strict=True)):
        assert_close(layer(*forms), layer(*PLAIN))


def check_autocast_narrows_the_grouped_product():
    with torch.autocast("npu", torch.bfloat16):
        found, expected = layer(*FUSED)[0], layer(*PLAIN)[0]
    assert found.dtype == torch.bfloat16
    assert_close([found], [expected])


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_read = isinstance(result, torch.Tensor) and result.is_cpu and any(getattr(a, "is_npu", 0) for a in args)
        waits = is_read or operator.name() in ("aten::_local_scalar_dense", "aten::nonzero", "aten::equal")
        self.counts["waits" if waits else operator.name()] += 1
        return result


def check_no_form_waits_for_the_device():
    for forms, tokens, waits, products in [(PLAIN, 12, 1, 0), (FUSED, 12, 0, 3), (FUSED, 0, 0, 0)]:
        with Calls() as calls:
            layer(*forms, tokens)
        assert (calls.counts["waits"], calls.counts["npu::npu_grouped_matmul"]) == (waits, products)


def check_the_forms_compile_without_a_break():
    assert_close(layer(*(torch.compile(form, backend="aot_eager", fullgraph=True) for form in FUSED)), layer(*PLAIN))


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    print("all passed")
