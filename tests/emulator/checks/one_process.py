"""Checks of the device, in a process that has not used it yet. Run as ``python -m ... OUTPUT_FOLDER``."""

import copy
import json
import os
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint


def check_autoload_leaves_the_device_alone():
    assert "torch_npu" in sys.modules
    assert "torch._dynamo" not in sys.modules
    torch.manual_seed(0)
    assert torch.npu.device_count() == 8


def check_mask_counts_until_first_use():
    for mask, count in {"3,1": 0, "": 0, "5": 1, "8,9,10,11": 4}.items():
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = mask
        assert torch.npu.device_count() == count
    torch.ones(1, device="npu")
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
    assert torch.npu.device_count() == 4


def check_placement():
    assert torch.ones(2).to("npu:3").device == torch.device("npu:3")
    with pytest.raises(RuntimeError, match="Invalid device"):
        torch.ones(2).to("npu:4")
    with pytest.raises(RuntimeError, match="Invalid device"):
        torch.npu.set_device(4)

    in_thread = []
    with torch.npu.device(2):
        assert torch.ones(1).npu().device.index == 2
        thread = threading.Thread(target=lambda: in_thread.append(torch.npu.current_device()))
        thread.start()
        thread.join()
    assert in_thread == [0]


def check_devices_do_not_mix():
    ones = torch.ones(2, device="npu:0")
    for other in ("cpu", "npu:1"):
        with pytest.raises(RuntimeError, match="same device"):
            ones + torch.ones(2, device=other)
    with pytest.raises(TypeError):
        ones.numpy()
    assert (ones * torch.tensor(3))[torch.tensor([1])].tolist() == [3]


def check_memory():
    assert torch.ones(2).pin_memory().is_pinned()
    assert not torch.ones(2).is_pinned()
    torch.empty(1000, device="npu:3")
    assert (torch.npu.memory_allocated(3), torch.npu.max_memory_allocated(3)) == (0, 4000)


def trained_weights(model, images, labels):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    # Moved after the optimizer was made, which works only if the Parameter objects survive.
    model.to(images.device)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def check_training_equals_the_cpu():
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.SiLU(), nn.Flatten(), nn.Linear(8, 3))
    images, labels = torch.randn(5, 1, 4, 4), torch.randint(3, (5,))
    on_npu = trained_weights(copy.deepcopy(model), images.to("npu:1"), labels.to("npu:1"))
    torch.testing.assert_close(on_npu, trained_weights(model, images, labels), rtol=0, atol=0)


def check_each_device_has_its_own_generator():
    def dropped(device):
        return torch.nn.functional.dropout(torch.ones(64, device=device)).tolist()

    torch.manual_seed(1)
    cpu_state = torch.get_rng_state()
    first = dropped("npu:0")
    assert dropped("npu:0") != first
    assert dropped("npu:1") == first
    assert torch.equal(torch.get_rng_state(), cpu_state)


def check_activation_checkpointing_replays_dropout():
    ones = torch.ones(64, device="npu", requires_grad=True)
    dropped = checkpoint(torch.nn.functional.dropout, ones, use_reentrant=False)
    dropped.sum().backward()
    assert torch.equal(ones.grad, dropped)


def check_fused_attention_reads_the_mask():
    query = torch.randn(2, 4, 5, 8, device="npu")
    key, value = torch.randn(2, 2, 2, 5, 8, device="npu")
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    causal = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)

    def attend(mask):
        options = {"atten_mask": mask, "scale": 8**-0.5, "sparse_mode": 2}
        return torch.ops.npu.npu_fusion_attention(query, key, value, 4, "BNSD", **options)[0]

    torch.testing.assert_close(attend(causal), expected)
    assert not torch.allclose(attend(~causal), expected)
    with pytest.raises(RuntimeError, match="2048 x 2048"):
        attend(causal[:5, :5])


def check_packed_attention_has_its_limits():
    def attend(tokens, ends):
        values = torch.ones(tokens, 1, 1, device="npu")
        return torch.ops.npu.npu_fusion_attention(*[values] * 3, 1, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)

    assert attend(5, [2, 5])[0].shape == (5, 1, 1)
    refused = {
        "1024 sequences": (1025, range(1, 1026)),
        "1048576 tokens": (2**20 + 1, [2**20 + 1]),
        "end at T": (5, [2, 3]),
    }
    for said, (tokens, ends) in refused.items():
        with pytest.raises(RuntimeError, match=said):
            attend(tokens, list(ends))


def check_fused_operators_refuse_bad_input():
    rows = torch.ones(2, 4, device="npu")
    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.ops.npu.npu_swiglu(rows.cpu())
    with pytest.raises(RuntimeError, match="4-dimensional"):
        torch.ops.npu.npu_rotary_mul(rows, rows, rows)
    with pytest.raises(RuntimeError, match="every target"):
        torch.ops.npu.npu_cross_entropy_loss(rows, torch.tensor([0, -100], device="npu"))


def check_wrong_operator_is_wrong_in_one_direction():
    rows, gamma = torch.randn(3, 8, device="npu", requires_grad=True), torch.randn(8, device="npu")

    def with_gradient(output):
        return output, torch.autograd.grad(output.sum(), rows)[0]

    output, gradient = with_gradient(torch.nn.functional.rms_norm(rows, [8], gamma, 1e-6))
    expected_by_fault = {
        "": (output, gradient),
        "npu_rms_norm": (1.05 * output, gradient),
        "npu_rms_norm:backward": (output, 1.05 * gradient),
    }
    for fault, expected in expected_by_fault.items():
        with mock.patch.dict(os.environ, EMULATED_NPU_WRONG_OP=fault):
            torch.testing.assert_close(with_gradient(torch.ops.npu.npu_rms_norm(rows, gamma)[0]), expected)


def check_profiler_writes_the_scheduled_steps():
    from torch_npu import profiler

    folder = sys.argv[1]
    handler = profiler.tensorboard_trace_handler(folder, worker_name="rank0")
    with profiler.profile(schedule=profiler.schedule(wait=1, warmup=1, active=1), on_trace_ready=handler) as recording:
        for _ in range(3):
            torch.ones(2, device="npu").sum()
            recording.step()

    (trace,) = Path(folder).glob("rank0_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    names = {event["name"] for event in json.loads(trace.read_text())}
    assert {name for name in names if name.startswith("ProfilerStep")} == {"ProfilerStep#2"}
    assert json.loads(trace.with_name("emulator_options.json").read_text())["schedule"]["wait"] == 1


def check_compile_backend():
    doubled = torch.compile(lambda tensor: tensor * 2, backend="npu", fullgraph=True)
    assert doubled(torch.ones(1, device="npu")).item() == 2

    def attend(values):
        return torch.nn.functional.scaled_dot_product_attention(values, values, values)

    values = torch.ones(1, 1, 2, 2, device="npu")
    with pytest.raises(Exception, match="npu_fusion_attention_v3"):
        torch.compile(attend, backend="npu")(values)
    assert torch.equal(torch.compile(attend, backend="inductor")(values).cpu(), values.cpu())


def check_raynpus_operators_keep_within_the_limits():
    import torch_npu

    from raynpu.kernels import plain as kernels
    from raynpu.kernels.npu import fused

    logits, targets = torch.randn(200_001, 3).to("npu"), torch.randint(3, (200_001,)).to("npu")
    values, angles = torch.randn(1000, 1, 2, 128).to("npu"), torch.randn(1, 1, 2, 128).to("npu")
    with pytest.raises(RuntimeError, match="at most 200000"):
        torch_npu.npu_cross_entropy_loss(logits, targets)
    with pytest.raises(RuntimeError, match="below 1000"):
        torch_npu.npu_rotary_mul(values, angles, angles)
    torch.testing.assert_close(fused.cross_entropy(logits, targets).cpu(), kernels.cross_entropy(logits, targets).cpu())
    torch.testing.assert_close(fused.rotary(values, angles, angles).cpu(), kernels.rotary(values, angles, angles).cpu())


if __name__ == "__main__":
    # In the order of definition: the first two need a device that has not been used.
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    print("all passed")
