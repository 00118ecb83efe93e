"""The operators of linear attention against their definitions, and the check of flash-linear-attention's kernels."""

import importlib.machinery
import sys
from itertools import accumulate, pairwise
from types import ModuleType

import pytest
import torch
from torch.nn import functional

from raynpu.kernels import flash_linear, plain
from raynpu.kernels.checking import find_faults

# Two rows of 150 tokens, whose documents end before, at and after the edges of the chunks.
LENGTHS = (1, 2, 61, 1, 85, 150)
ENDS = tuple(accumulate(LENGTHS))
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS]).view(2, 150)


def token_by_token(query, key, value, decay, rate):
    """The gated delta rule for one document, as its paper defines it."""
    group = value.shape[1] // key.shape[1]
    query, key = (functional.normalize(each, dim=-1).repeat_interleave(group, 1) for each in (query, key))
    state = value.new_zeros(value.shape[1], key.shape[2], value.shape[2])
    results = []
    for token in range(len(value)):
        state = state * decay[token, :, None, None].exp()
        surprise = value[token] - torch.einsum("hk,hkv->hv", key[token], state)
        state = state + torch.einsum("h,hk,hv->hkv", rate[token], key[token], surprise)
        results.append(torch.einsum("hk,hkv->hv", query[token], state) / key.shape[2] ** 0.5)
    return torch.stack(results)


def convolved(values, weight):
    result = functional.conv1d(values.T, weight[:, None], padding=weight.shape[1] - 1, groups=len(weight))
    return functional.silu(result[:, : len(values)]).T


def each_document(function, ends, *inputs):
    flat = [each.flatten(0, 1) for each in inputs]
    results = [function(*(each[start:end] for each in flat)) for start, end in pairwise((0, *ends))]
    return torch.cat(results).unflatten(0, inputs[0].shape[:2])


def assert_same_with_gradients(found, expected, inputs):
    upstream = torch.randn_like(found)
    ours, theirs = ([each, *torch.autograd.grad(each, inputs, upstream.to(each))] for each in (found, expected))
    for one, other in zip(ours, theirs, strict=True):
        assert (one - other).abs().max() < 2e-5 * other.abs().max()


@pytest.mark.parametrize("case", ["documents", "whole rows", "one key throughout", "a state that fades at once"])
def test_the_delta_rule_is_its_recurrence_within_each_document(case):
    torch.manual_seed(0)
    query, key, value = torch.randn(2, 150, 2, 8), torch.randn(2, 150, 2, 8), torch.randn(2, 150, 4, 6)
    decay = -torch.rand(2, 150, 4) * (5 if case == "a state that fades at once" else 0.02)
    rate = torch.rand(2, 150, 4)
    if case == "one key throughout":
        key = key[:, :1].repeat(1, 150, 1, 1)
        rate = 1 - rate / 2
    inputs = [each.requires_grad_() for each in (query, key, value, decay, rate)]
    documents = (None, None) if case == "whole rows" else (POSITIONS, ENDS)
    expected = each_document(token_by_token, documents[1] or (150, 300), *(each.double() for each in inputs))
    assert_same_with_gradients(plain.gated_delta_rule(*inputs, *documents), expected, inputs)


@pytest.mark.parametrize("documents", [(POSITIONS, ENDS), (None, None)], ids=["documents", "whole rows"])
def test_the_convolution_is_torchs_within_each_document(documents):
    values = torch.randn(2, 150, 6, requires_grad=True)
    weight = torch.randn(6, 4, requires_grad=True)
    expected = each_document(lambda part: convolved(part, weight), documents[1] or (150, 300), values)
    assert_same_with_gradients(plain.short_convolution(values, weight, *documents), expected, [values, weight])


def install_stand_in(monkeypatch, heeds_documents):
    """Puts a package with flash-linear-attention's interface on the path. The real one needs a device."""

    def ends_of(values, cu_seqlens):
        rows, tokens = values.shape[:2]
        assert cu_seqlens is None or rows == 1
        is_heeded = cu_seqlens is not None and heeds_documents
        return cu_seqlens[1:].tolist() if is_heeded else range(tokens, rows * tokens + 1, tokens)

    def rule(*inputs, use_qk_l2norm_in_kernel, cu_seqlens=None, cu_seqlens_cpu=None):
        wide = [each.float() for each in inputs]
        return each_document(token_by_token, ends_of(inputs[0], cu_seqlens), *wide).to(inputs[0].dtype), None

    def convolve(values, weight, activation, cu_seqlens=None, cu_seqlens_cpu=None):
        result = each_document(lambda part: convolved(part, weight), ends_of(values, cu_seqlens), values.float())
        return result.to(values.dtype), None

    members = {"fla": {}, "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": rule}}
    for name, functions in (members | {"fla.modules.causal_conv1d": {"causal_conv1d": convolve}}).items():
        module = ModuleType(name)
        vars(module).update(functions, __spec__=importlib.machinery.ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)


def test_the_packages_kernels_pass_only_if_they_start_and_keep_documents_apart(monkeypatch):
    def faults():
        return list(find_faults(flash_linear.installed_kernels(), torch.device("cpu"), torch.bfloat16).values())

    install_stand_in(monkeypatch, heeds_documents=True)
    assert faults() == [None, None]
    install_stand_in(monkeypatch, heeds_documents=False)
    assert ["forward pass differs" in fault for fault in faults()] == [True, True]
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", None)
    assert "it fails with" in faults()[1]
