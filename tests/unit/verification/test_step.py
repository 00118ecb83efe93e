"""The comparison itself, with a CPU on both sides. tests/emulator/checks/verifying.py has it on the emulated NPU."""

import pytest
import torch

from raynpu.diagnostics.families import family_fields
from raynpu.models.causal_lm.fused import apply_kernels
from raynpu.verification.result import Verification
from raynpu.verification.rounding import Arithmetic, relative_error
from tests.support.verified_tasks import FirstIsWrong
from tests.support.verifying import accelerator, blamed, verified


def verify_own(precision="fp32", **model):
    FirstIsWrong.sides.clear()
    config = {"task": FirstIsWrong, "model": model, "train.batch_size": 32, "engine.precision": precision}
    return verified(config, device="cpu")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("fault", "module", "direction"),
    [
        ("forward", "layers.1", "forward"),
        ("backward", "layers.1", "backward"),
        ("weight", "layers.1", "backward"),
        ("cut", "layers.1", "backward"),
        ("loss", "(loss)", "forward"),
    ],
)
def test_only_the_module_whose_own_code_is_wrong_is_named(fault, module, direction, precision):
    result = verify_own(precision, fault=fault)
    assert blamed(result["first_difference"]) == (module, direction, None)
    assert {each["module"] for each in result["differences"]} == {module}
    assert result["first_difference"]["error"] == pytest.approx(1 if fault == "cut" else 0.05, rel=0.1)


def test_fp32_shows_an_error_that_bf16_rounds_away():
    assert [verify_own(precision, fault="forward", error=1e-3)["agrees"] for precision in ("fp32", "bf16")] == [0, 1]


@pytest.mark.parametrize("recomputes", [False, True])
def test_draws_and_ties_are_shared_and_one_block_has_weights_at_a_time(recomputes):
    result = verify_own(recomputes=recomputes)
    assert (result["agrees"], result["too_noisy"], result["notes"], result["modules"]) == (True, [], [], 18)
    assert [set(side.held) for side in FirstIsWrong.sides] == [{1}, {1}]


def test_a_loss_that_reads_what_the_blocks_leave_behind_gets_the_whole_model():
    healthy = verify_own(penalizes=True)
    assert healthy["agrees"] and "whole model was held" in healthy["notes"][0]
    assert blamed(verify_own(penalizes=True, fault="backward")["first_difference"]) == ("layers.1", "backward", None)


def test_a_value_that_is_finite_on_one_side_only_is_wrong():
    masked = torch.tensor([1.0, -torch.inf, torch.nan])
    assert relative_error(masked * 1.5, masked) == 0.5 and relative_error(torch.ones(3), masked) == 1


def test_a_trial_imitates_a_device_that_convolves_in_hf32():
    images, kernels = torch.randn(2, 4, 4, 8, 8).unbind()
    with Arithmetic("fp32", 1, frozenset({"convolution"})).on(accelerator("cpu")):
        narrowed = torch.conv2d(images, kernels)
    assert 2**-13 < relative_error(narrowed, torch.conv2d(images, kernels)) < 2**-9


def test_a_notebook_shows_the_verdict_and_a_row_for_each_difference():
    shown = Verification(verify_own(fault="weight"))._repr_html_()
    assert "DIFFERS" in shown and shown.count("<tr>") == 2 and "<td>the gradient of layers.1.gain</td>" in shown


def test_the_acceptance_test_has_a_model_of_each_tuned_family():
    assert {family.removesuffix("_text") for family in family_fields(16)} == set(apply_kernels._KNOWN_FAMILIES)
