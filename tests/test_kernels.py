"""Every faster form of an operator against its reference."""

import os
import subprocess
import sys
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch

from raynpu.config.loading import load_config
from raynpu.kernels import plain
from raynpu.kernels.cpu import matmul
from raynpu.kernels.interface import Kernels
from raynpu.models.causal_lm.attention import attend
from raynpu.optim.base import Role
from raynpu.optim.optimizers import BuiltInOptimizer
from tests import emulator
from tests.kernel_cases import CASES, HOST_FORMS, NPU_OPERATORS, value_and_gradients
from tests.runs import ROOT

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
    command = [sys.executable, "-m", "tests.kernel_cases", file]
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
        torch.testing.assert_close(one, other, rtol=1e-5, atol=1e-5 * max(other.abs().max().item(), 1))


def test_every_operator_has_a_form_that_is_tested():
    assert {field.name for field in fields(Kernels)} == {operator for _, operator in FORMS} == CASES.keys()


@pytest.mark.parametrize(
    "options",
    [{"is_causal": False}, {"dropout": 0.5}, {"position_bias": torch.rand(1, 2, 6, 6)}, {"sliding_window": 2}],
)
def test_attention_steps_aside_for_an_option_that_its_kernel_lacks(options):
    calls, values = [], torch.randn(3, 1, 2, 6, 4)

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
        value_and_gradients(matmul.linear, "linear", "with a bias")
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3


@pytest.mark.usefixtures("onednn")
def test_autocast_keeps_its_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert matmul.linear(torch.ones(2, 3), torch.ones(4, 3), None).dtype == torch.bfloat16


def test_adamw_with_the_channels_last_gives_torchs_weights_and_state():
    torch.manual_seed(0)
    config, theirs = load_config(["optimizer.lr=0.1"]).optimizer, torch.nn.Parameter(torch.randn(5, 4, 3, 2))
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
