"""Every faster form of an operator against its reference."""

import inspect
import os
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from raynpu.config.loading import load_config
from raynpu.kernels import plain
from raynpu.kernels.checking import find_faults
from raynpu.kernels.cpu import matmul
from raynpu.kernels.interface import Kernels
from raynpu.kernels.varlen import attend_in_groups, lengths_of
from raynpu.models.causal_lm.fused import linear_attention
from raynpu.models.causal_lm.fused.attention import attend
from raynpu.optim.base import Role
from raynpu.optim.optimizers import BuiltInOptimizer
from tests import emulator
from tests.support.kernel_cases import CASES, HOST_FORMS, NPU_OPERATORS, value_and_gradients
from tests.support.runs import ROOT

FORMS = [*HOST_FORMS, *(("emulated npu", operator) for operator in NPU_OPERATORS)]
LAYOUTS = {
    "by rows": lambda rows, columns: torch.randn(rows, columns),
    "by columns": lambda rows, columns: torch.randn(columns, rows).T,
    "with gaps": lambda rows, columns: torch.randn(rows, columns + 3)[:, :columns],
    "repeated": lambda rows, columns: torch.randn(1, 1).expand(rows, columns),
}


@pytest.fixture(scope="module")
def npu_results(tmp_path_factory):
    file = tmp_path_factory.mktemp("kernels") / "results.pt"
    command = [sys.executable, "-m", "tests.support.kernel_cases", file]
    subprocess.run(command, env=os.environ | emulator.environment(), cwd=ROOT, check=True)
    return torch.load(file)


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize(
    ("form", "operator", "case"),
    [
        pytest.param(form, operator, case, marks=[pytest.mark.slow] if form == "emulated npu" else [])
        for form, operator in FORMS
        for case in CASES[operator]
    ],
)
def test_a_faster_form_gives_the_references_values_and_gradients(form, operator, case, request):
    if form == "emulated npu":
        found = request.getfixturevalue("npu_results")[operator, case]
    else:
        found = value_and_gradients(HOST_FORMS[form, operator], operator, case)
    expected = value_and_gradients(getattr(plain, operator), operator, case, dtype=torch.float64)
    for one, other in zip(found, expected, strict=True):
        largest = other.abs().max().item() if other.numel() else 0
        torch.testing.assert_close(one, other, rtol=1e-5, atol=1e-5 * max(largest, 1))


def by_one_mask(query, key, value, ends, scale, window, dropout):
    """Attention over documents as it is defined, with all the scores at once."""
    seen = torch.block_diag(*(torch.ones(length, length) for length in lengths_of(ends))).tril()
    seen = seen.triu(1 - window) if window else seen
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = scale * torch.einsum("qhw,khw->hqk", query, key)
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(seen == 0, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("case", ["documents", "a window", "a window beyond a block"])
def test_the_reference_for_documents_follows_the_definition(case):
    forms = plain.varlen_attention, by_one_mask
    torch.testing.assert_close(*(value_and_gradients(f, "varlen_attention", case, dtype=torch.float64) for f in forms))


def test_a_recomputed_block_drops_out_what_its_forward_pass_did():
    """The result is linear in the values, so it equals their product with their gradient."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(600, 1, 4, dtype=torch.float64, requires_grad=True) for _ in range(3))
    total, whole = (plain.varlen_attention(query, key, value, (600,), 0.5, None, rate).sum() for rate in (0.5, 0.0))
    torch.testing.assert_close((torch.autograd.grad(total, value)[0] * value).sum(), total)
    assert not torch.isclose(total, whole)


def test_a_call_is_split_between_whole_documents():
    calls = []
    rows = torch.arange(12)
    joined = attend_in_groups(lambda *call: calls.append(call[3]) or call[0], (rows,) * 3, (1, 2, 3, 7, 12), 2, 5)
    assert calls == [(1, 2), (1, 5), (5,)] and joined.equal(rows)


def test_the_check_at_start_up_sees_a_window_that_is_one_too_long():
    def wider(query, key, value, ends, scale, window, dropout):
        return plain.varlen_attention(query, key, value, ends, scale, window and window + 1, dropout)

    (fault,) = find_faults({"varlen_attention": wider}, torch.device("cpu"), torch.bfloat16).values()
    assert "forward pass differs" in fault


def test_the_gpus_form_calls_torchs_kernel_as_that_is_documented(monkeypatch):
    """The kernel itself needs a GPU. Its signature is torch's, and its work is done by the definition."""
    from raynpu.kernels.cuda import fused

    signature = inspect.signature(fused.varlen_attn)
    calls = []

    def kernel(*arguments, **keywords):
        calls.append(call := SimpleNamespace(**signature.bind(*arguments, **keywords).arguments))
        left, right = call.window_size
        bounds = call.cu_seq_q
        assert (right, bounds[0], bounds.dtype, call.max_q) == (0, 0, torch.int32, bounds.diff().max())
        assert call.enable_gqa == (call.query.shape != call.key.shape)
        inputs = (each.float() for each in (call.query, call.key, call.value))
        return by_one_mask(*inputs, bounds[1:].tolist(), call.scale, left + 1, 0.0)

    monkeypatch.setattr(fused, "varlen_attn", kernel)
    assert (
        find_faults(fused.FUSED, torch.device("cpu"), torch.bfloat16) == dict.fromkeys(fused.FUSED) and len(calls) == 3
    )


@pytest.mark.parametrize("case", CASES["grouped_linear"])
def test_the_gpus_grouped_product_is_right_on_torchs_cpu_kernel(case, monkeypatch):
    from raynpu.kernels.cuda import fused

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", kernel := Mock(wraps=torch.nn.functional.grouped_mm))
    found = value_and_gradients(fused.grouped_linear, "grouped_linear", case, dtype=torch.bfloat16)
    expected = value_and_gradients(plain.grouped_linear, "grouped_linear", case, dtype=torch.bfloat16)
    torch.testing.assert_close([each.bfloat16() for each in found], [each.bfloat16() for each in expected])
    products = {"no rows": 0, "too many groups": 0, "a width of one": 0, "frozen weights": 2}.get(case, 3)
    assert kernel.call_count == products


def test_the_references_for_experts_follow_the_definition():
    torch.manual_seed(0)
    tokens = torch.randn(9, 4)
    matrices = torch.randn(6, 3, 4)
    choices = torch.randint(5, (9, 2))
    shares = torch.rand(9, 2)
    rows, places = plain.permute(tokens, choices)
    products = plain.grouped_linear(rows, matrices, choices.flatten().bincount(minlength=6))
    expected = torch.einsum("ti,tkoi,tk->to", tokens, matrices[choices], shares)
    torch.testing.assert_close(plain.unpermute(products, places, shares), expected)


def test_the_check_at_start_up_sees_places_that_mean_something_else():
    def inverted(tokens, choices):
        rows, places = plain.permute(tokens, choices)
        return rows, places.argsort().int()

    (fault,) = find_faults({"permute": inverted}, torch.device("cpu"), torch.bfloat16).values()
    assert "other places" in fault


def test_the_check_at_start_up_sees_a_gradient_for_an_empty_group():
    def leaking(rows, weights, counts):
        idle = weights[counts == 0].sum()
        return plain.grouped_linear(rows, weights, counts) + (idle - idle.detach())

    (fault,) = find_faults({"grouped_linear": leaking}, torch.device("cpu"), torch.bfloat16).values()
    assert "backward pass differs" in fault


def test_every_operator_has_a_form_that_is_tested():
    # Those of linear attention have test_delta_rule.py.
    operators = {field.name for field in fields(Kernels)} - set(linear_attention.KERNELS)
    assert operators == {operator for _, operator in FORMS} == CASES.keys()


@pytest.mark.parametrize(
    "options",
    [{"is_causal": False}, {"dropout": 0.5}, {"position_bias": torch.rand(1, 2, 6, 6)}, {"sliding_window": 2}],
)
def test_attention_steps_aside_for_an_option_that_its_kernel_lacks(options):
    calls = []
    values = torch.randn(3, 1, 2, 6, 4)

    def kernel(*arguments):
        calls.append(arguments)
        return plain.causal_attention(*arguments)

    layer = SimpleNamespace(causal_attention_kernel=kernel)
    attend(layer, *values, None, scaling=0.5, **options)
    assert not calls
    attend(layer, *values, None, scaling=0.5, dropout=0.0)
    assert len(calls) == 1


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("left", LAYOUTS)
def test_a_product_takes_any_layout(left, right):
    torch.manual_seed(0)
    for rows, inner, columns in [(7, 5, 3), (3, 5, 7), (1, 4, 1), (6, 1, 2)]:
        first = LAYOUTS[left](rows, inner)
        second = LAYOUTS[right](inner, columns)
        bias = torch.randn(columns)
        expected = (first.double() @ second.double()).float()
        total = torch.ones(rows, columns)
        matmul.add_product(total, first, second)
        torch.testing.assert_close(
            [matmul.product(first, second), matmul.product(first, second, bias), total],
            [expected, expected + bias, expected + 1],
        )


@pytest.mark.usefixtures("onednn")
def test_a_linear_layer_runs_all_three_products_in_onednn():
    torch.manual_seed(0)
    with torch.profiler.profile() as profile:
        value_and_gradients(matmul.linear, "linear", "with a bias")
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3


@pytest.mark.usefixtures("onednn")
def test_autocast_keeps_its_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(torch.ones(2, 3), torch.ones(4, 3), None).dtype == torch.bfloat16


def test_adamw_with_the_channels_last_gives_torchs_weights_and_state():
    torch.manual_seed(0)
    config = load_config(["optimizer.lr=0.1"]).optimizer
    theirs = torch.nn.Parameter(torch.randn(5, 4, 3, 2))
    ours = torch.nn.Parameter(theirs.detach().contiguous(memory_format=torch.channels_last))
    world = SimpleNamespace(accelerator=SimpleNamespace(kind="cpu"))
    optimizer = BuiltInOptimizer(config, {"kernel": ours}, {"kernel": 0}, {"kernel": Role(1, False)}, world, "fp32")
    optimizer.create_state()
    reference = torch.optim.AdamW([theirs], config.lr, config.betas, config.eps, config.weight_decay)
    for target in torch.randn(3, *theirs.shape):
        ((ours - target).square().sum() + (theirs - target).square().sum()).backward()
        optimizer.clipped_step(torch.tensor(1.0), 1, None)
        reference.step()
        reference.zero_grad()
    state = {name: reference.state[theirs][name] for name in ("exp_avg", "exp_avg_sq")}
    torch.testing.assert_close((ours, optimizer.state_of("kernel")), (theirs, state))
