"""raynpu's use of the wheel's operators."""

import os
from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
import torch_npu
from torch.nn import functional

from raynpu import RunFailed
from raynpu.accelerators.npu.device import Npu
from raynpu.config.loading import load_config
from raynpu.config.schema import NpuConfig
from raynpu.kernels import plain
from raynpu.kernels.npu import experts, fused
from raynpu.kernels.selection import kernel_faults, select_kernels
from tests.emulator.checks import counted

PLAIN = plain.permute, plain.grouped_linear, plain.unpermute
FUSED = experts.permute, experts.grouped_linear, experts.unpermute
# raynpu makes the grouped product's backward pass of two more.
WITH_BACKWARD = {
    "npu_rotary_mul": ["rotary"],
    "npu_rms_norm": ["rms_norm"],
    "npu_swiglu": ["swiglu"],
    "npu_geglu": ["geglu"],
    "npu_cross_entropy_loss": ["cross_entropy"],
    "npu_fusion_attention": ["causal_attention", "varlen_attention"],
    "npu_moe_token_permute": ["permute"],
    "npu_moe_token_unpermute": ["unpermute"],
}


def _assert_close(found, expected):
    torch.testing.assert_close([each.cpu() for each in found], [each.cpu() for each in expected])


def check_gelu_is_the_form_that_was_asked_for():
    def results(form, device):
        values = torch.linspace(-4, 4, 101).to(device).requires_grad_()
        result = functional.gelu(values, approximate=form)
        fixed = values.detach()
        into = torch.ops.aten.gelu.out(fixed, approximate=form, out=torch.empty_like(fixed))
        in_place = torch.ops.aten.gelu_(fixed.clone(), approximate=form)
        return [result, *torch.autograd.grad(result.sum(), values), into, in_place]

    assert (results("none", "npu")[0].cpu() - results("none", "cpu")[0]).abs().max() > 1e-4, "the wheel is mended"
    Npu(0, NpuConfig())
    for form in ("none", "tanh"):
        _assert_close(results(form, "npu"), results(form, "cpu"))


def _found_wrong(precision="bf16", **faults):
    with mock.patch.dict(os.environ, faults):
        return {name: fault for name, fault in kernel_faults(Npu(0, NpuConfig()), precision).items() if fault}


def check_the_check_at_start_up_finds_each_wrong_operator():
    assert _found_wrong("fp32") == _found_wrong("fp16") == _found_wrong("bf16") == {}
    forward = WITH_BACKWARD | {"npu_grouped_matmul": ["grouped_linear"]}
    for wrong, suffix, said in ((forward, "", "forward"), (WITH_BACKWARD, ":backward", "backward")):
        for half in (list(wrong)[::2], list(wrong)[1::2]):
            found = _found_wrong(EMULATED_NPU_WRONG_OP=",".join(name + suffix for name in half))
            assert found.keys() == {kernel for name in half for kernel in wrong[name]}
            assert all(f"its {said} pass differs" in fault for fault in found.values())


@mock.patch.dict(os.environ, EMULATED_NPU_WRONG_OP="npu_fusion_attention:backward")
def check_a_wrong_attention_ends_the_job_since_sdpa_leads_to_it_too():
    with pytest.raises(RunFailed, match="cannot compute causal_attention"):
        select_kernels(load_config([]), Npu(0, NpuConfig()), "bf16", print, ["causal_attention"])


def check_a_refused_operator_leaves_the_fastest_task_queue_working():
    if hasattr(torch_npu.npu, "set_task_queue_enable"):
        torch_npu.npu.set_task_queue_enable(2)
    assert list(_found_wrong(EMULATED_NPU_REFUSED_OP="npu_swiglu")) == ["swiglu"]
    assert (torch.arange(3.0).npu() + 1).tolist() == [1, 2, 3]
    if hasattr(torch_npu.npu, "set_task_queue_enable"):
        assert torch_npu.npu.get_task_queue_enable() == 2
        torch_npu.npu.set_task_queue_enable(1)


def check_linear_spares_the_copy_of_a_gradient_and_leaves_zero_3_its_own_form():
    values = torch.ones(2, 3, 8).npu()
    weight = torch.nn.Parameter(torch.ones(4, 8).npu())
    upstream = torch.ones(2, 3, 4).npu()
    assert counted(lambda: fused.linear(values, weight, None).backward(upstream))["launches"] == {"Mm": 2}
    weight.ds_id = 0
    with mock.patch.object(functional, "linear") as of_zero_3:
        assert fused.linear(values, weight, None) is of_zero_3.return_value


def _inputs(count=12):
    """Of a layer of six experts, of which one is never chosen."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape).npu().requires_grad_() for shape in [(count, 8), (6, 4, 8), (count, 2)]]
    choices = torch.randint(5, (count, 2))
    return leaves, choices.npu(), choices.flatten().bincount(minlength=6).npu()


def _layer(forms, leaves, choices, counts):
    permute, grouped_linear, unpermute = forms
    tokens, weights, shares = leaves
    rows, places = permute(tokens, choices)
    result = unpermute(grouped_linear(rows, weights, counts), places, shares)
    return [result, *torch.autograd.grad(result.float().square().sum(), leaves)]


def check_fused_and_plain_forms_of_experts_mix():
    for forms in product(*zip(PLAIN, FUSED, strict=True)):
        _assert_close(_layer(forms, *_inputs()), _layer(PLAIN, *_inputs()))


def check_autocast_narrows_the_grouped_product():
    with torch.autocast("npu", torch.bfloat16):
        found, expected = (_layer(forms, *_inputs())[0] for forms in (FUSED, PLAIN))
    assert found.dtype == torch.bfloat16
    _assert_close([found], [expected])


def check_no_fused_form_of_experts_waits_for_the_device():
    for forms, tokens, waits, products in [(PLAIN, 12, 1, 0), (FUSED, 12, 0, 3), (FUSED, 0, 0, 0)]:
        counts = counted(partial(_layer, forms, *_inputs(tokens)))
        assert (counts["waits"], counts["launches"].get("GroupedMatmulV5", 0)) == (waits, products)
