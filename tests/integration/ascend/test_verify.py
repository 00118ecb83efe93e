"""`raynpu verify` on emulated NPUs."""

import pytest

from raynpu import cli
from tests.integration.ascend.test_emulator import assert_pass
from tests.support.runs import TINY_LM, overrides

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def test_wrong_operators_chips_and_layers_are_named():
    assert_pass(["verifying"], {"EMULATED_NPU_NOISE": "1"})


def test_the_command_fails_for_a_wrong_operator_which_a_second_device_shares(on_npus, monkeypatch, capsys):
    def status_of(*options):
        cluster = {"cluster": {"launcher": "local", "device": "npu"}, "model.family": "llama"}
        with pytest.raises(SystemExit) as ending:
            cli.main(["verify", *overrides(TINY_LM, cluster), *options])
        return ending.value.code

    monkeypatch.setattr("raynpu.launch.choice.open_launcher", on_npus.launcher)
    on_npus.forks.variables["EMULATED_NPU_WRONG_OP"] = "npu_swiglu:backward"
    assert status_of() == 1
    printed = capsys.readouterr().out
    assert "backward pass of model.layers.1.mlp" in printed and "'engine.disabled_kernels=[swiglu]'" in printed
    assert "Training would not use the fused swiglu" in printed
    assert status_of("--against", "device") == 0 and "agrees with npu:1" in capsys.readouterr().out
