"""The forms that operators take on a CPU, against torch's own."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from raynpu.config.loading import load_config
from raynpu.kernels.cpu import blocked_attention, matmul
from raynpu.optim.optimizers import Optimizer, Role

LAYOUTS = {
    "by rows": lambda rows, columns: torch.randn(rows, columns),
    "by columns": lambda rows, columns: torch.randn(columns, rows).T,
    "with gaps": lambda rows, columns: torch.randn(rows, columns + 3)[:, :columns],
    "repeated": lambda rows, columns: torch.randn(1, 1).expand(rows, columns),
}


def assert_same_with_gradients(ours, theirs, inputs):
    def with_gradients(function, dtype):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        result = function(*leaves)
        return [tensor.float() for tensor in (result, *torch.autograd.grad(result.sin().sum(), leaves))]

    torch.testing.assert_close(
        with_gradients(ours, torch.float32), with_gradients(theirs, torch.float64), rtol=1e-4, atol=1e-4
    )


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize("left", LAYOUTS)
def test_a_product_takes_any_layout(left, right):
    torch.manual_seed(0)
    for rows, inner, columns in [(7, 5, 3), (3, 5, 7), (1, 4, 1), (6, 1, 2)]:
        first, second, bias = LAYOUTS[left](rows, inner), LAYOUTS[right](inner, columns), torch.randn(columns)
        expected, total = (first.double() @ second.double()).float(), torch.ones(rows, columns)
        matmul.add_product(total, first, second)
        torch.testing.assert_close(
            [matmul.product(first, second), matmul.product(first, second, bias), total],
            [expected, expected + bias, expected + 1],
        )


@pytest.mark.usefixtures("onednn")
def test_a_linear_layer_runs_all_three_products_in_onednn():
    torch.manual_seed(0)
    with torch.profiler.profile() as profile:
        inputs = [torch.randn(2, 9, 5), torch.randn(4, 5), torch.randn(4)]
        assert_same_with_gradients(matmul.linear, functional.linear, inputs)
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3


@pytest.mark.usefixtures("onednn")
def test_autocast_keeps_its_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(torch.ones(2, 3), torch.ones(4, 3), None).dtype == torch.bfloat16


@given(tokens=st.integers(1, 200), scale=st.floats(0.05, 1))
def test_attention_in_blocks_is_causal_attention(tokens, scale):
    torch.manual_seed(0)
    assert_same_with_gradients(
        lambda *inputs: blocked_attention.attend(*inputs, scale),
        lambda *inputs: functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale),
        torch.randn(2, tokens, 3, 3, 8).permute(3, 0, 2, 1, 4).unbind(),
    )


def test_adamw_with_the_channels_last_gives_torchs_weights_and_state():
    torch.manual_seed(0)
    config, theirs = load_config(["optimizer.lr=0.1"]).optimizer, torch.nn.Parameter(torch.randn(5, 4, 3, 2))
    ours = torch.nn.Parameter(theirs.detach().contiguous(memory_format=torch.channels_last))
    world = SimpleNamespace(accelerator=SimpleNamespace(kind="cpu"))
    optimizer = Optimizer(config, {"kernel": ours}, {"kernel": Role(1, False)}, world, "fp32")
    reference = torch.optim.AdamW([theirs], config.lr, config.betas, config.eps, config.weight_decay)
    for target in torch.randn(3, *theirs.shape):
        ((ours - target).square().sum() + (theirs - target).square().sum()).backward()
        optimizer.clipped_step(torch.tensor(1.0), 1, None)
        reference.step()
        reference.zero_grad()
    state = {name: reference.state[theirs][name] for name in ("exp_avg", "exp_avg_sq")}
    torch.testing.assert_close((ours, optimizer.state_of(ours)), (theirs, state))
