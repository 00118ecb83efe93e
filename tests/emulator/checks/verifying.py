"""`raynpu verify` with the emulated NPU as its device. benchmarks/verify.py covers more precisions and seeds."""

import os
from unittest import mock

from tests.support.verified_tasks import GatedTask
from tests.support.verifying import FAULTS, blamed, verified, wrongly


def check_each_wrong_operator_is_named_in_bf16():
    for fault in FAULTS:
        first = wrongly(fault, "bf16")["first_difference"]
        assert blamed(first) == fault.expected, (fault, first)
        assert first["setting"] == f"engine.disabled_kernels=[{fault.expected[2]}]"


def check_the_named_setting_ends_the_difference_and_a_refused_operator_is_left_out():
    with mock.patch.dict(os.environ, EMULATED_NPU_REFUSED_OP="npu_swiglu"):
        result = wrongly(FAULTS[0], "fp32", "engine.disabled_kernels=[rms_norm]")
    (note,) = result["notes"]
    assert result["agrees"] and "swiglu is left out" in note


def check_plain_operators_blame_the_kernel_and_another_device_the_chip():
    assert blamed(wrongly(FAULTS[0], "bf16", against="plain")["first_difference"]) == FAULTS[0].expected
    assert wrongly(FAULTS[0], "bf16", against="device")["agrees"]
    with mock.patch.dict(os.environ, EMULATED_NPU_DRIFTING_DEVICE="0"):
        first = verified("gpt_neox", against="device")["first_difference"]
    assert first["pass"] == "forward" and first["operator"] is None


def check_a_users_layer_with_dropout_and_ties_is_named_only_if_it_is_wrong():
    for fault in (None, "forward", "backward"):
        result = verified({"task": GatedTask, "model.fault": fault, "train.batch_size": 32})
        assert blamed(result["first_difference"]) == (fault and ("layers.1", fault, None))
        assert {each["module"] for each in result["differences"]} <= {"layers.1"} and not result["too_noisy"]


def check_healthy_models_agree_in_half_precision_weights_and_with_a_loss_scale():
    for model, setting in (("segmenter", "engine.name=ddp"), ("gpt2", "engine.name=fsdp")):
        result = verified(model, setting)
        assert (result["agrees"], result["notes"]) == (True, []), result
    assert verified("qwen3", "engine.precision=fp16")["agrees"]
