"""The emulated device: its memory, its streams and its faults."""

import copy
import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_npu
from torch.utils.checkpoint import checkpoint

from tests.emulator.checks import on_npu, ones


def check_it_is_huaweis_wheel():
    assert (Path(torch_npu.__file__).parents[1] / f"torch_npu-{torch_npu.__version__}.dist-info/RECORD").exists()
    assert f"{Path(torch_npu.__file__).parent}/lib/libtorch_npu.so" in Path("/proc/self/maps").read_text()


def check_new_memory_holds_nan_and_runs_out():
    assert torch.empty(1000, device="npu").cpu().isnan().all()
    with pytest.raises(RuntimeError, match="out of memory"):
        torch.empty(65 * 2**30, dtype=torch.uint8, device="npu")


def check_an_operator_that_is_lacking_fails_by_name():
    with pytest.raises(RuntimeError, match=r"aclnnSinc\w* is not emulated"):
        ones(2).sinc()


def check_a_type_that_the_documents_leave_out_is_refused():
    assert torch.batch_norm_stats(ones(2, 3), 0.1)[0].tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="EZ1001: aclnnBatchNormStats refuses"):
        torch.batch_norm_stats(ones(2, 3, dtype=torch.bfloat16), 0.1)


@mock.patch.dict(os.environ, EMULATED_NPU_LAG_MS="60000")
def check_another_stream_needs_a_wait():
    def total(waits):
        values = ones(4)
        side = torch.npu.Stream()
        torch.npu.synchronize()
        with torch.npu.stream(side):
            values += 1
        if waits:
            torch.npu.current_stream().wait_stream(side)
        found = values.sum().item()
        torch.npu.synchronize()
        return found

    assert (total(waits=False), total(waits=True)) == (4, 8)


@mock.patch.dict(os.environ, EMULATED_NPU_LAG_MS="60000")
def check_events_time_a_device_without_the_lag():
    start = torch.npu.Event(enable_timing=True)
    end = torch.npu.Event(enable_timing=True)
    start.record()
    assert torch.npu.current_stream().npu_stream
    time.sleep(0.05)
    end.record()
    assert not end.query()
    end.synchronize()
    assert start.elapsed_time(end) >= 45


def check_a_size_may_depend_on_the_data():
    values = on_npu(0, 3, 0, 5)
    assert values.nonzero().tolist() == [[1], [3]] and values[values > 0].tolist() == [3, 5]


def _trained_weights(model, images, labels):
    optimizer = torch.optim.SGD(model.to(images.device).parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def check_training_equals_the_cpu():
    nn = torch.nn
    layers = [nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.SiLU(), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(8, 3)]
    model = nn.Sequential(*layers)
    images = torch.randn(5, 1, 4, 4)
    labels = torch.randint(3, (5,))
    found = _trained_weights(copy.deepcopy(model), images.npu(), labels.npu())
    torch.testing.assert_close(found, _trained_weights(model, images, labels))


def check_dropout_follows_the_seed_and_is_replayed():
    def dropped():
        return torch.nn.functional.dropout(ones(256)).tolist()

    torch.manual_seed(1)
    first = dropped()
    second = dropped()
    torch.manual_seed(1)
    assert dropped() == first != second and set(first) == {0, 2}
    values = ones(64).requires_grad_()
    result = checkpoint(torch.nn.functional.dropout, values, use_reentrant=False)
    result.sum().backward()
    assert torch.equal(values.grad, result)


def check_a_chip_drifts_in_every_product_or_in_some():
    def products(**settings):
        with mock.patch.dict(os.environ, EMULATED_NPU_DRIFTING_DEVICE="0", EMULATED_NPU_DRIFT="0.5", **settings):
            return sorted((ones(2, 2) @ ones(2, 2))[0, 0].item() for _ in range(4))

    assert products() == [3] * 4 and products(EMULATED_NPU_DRIFT_EVERY="4") == [2, 2, 2, 3]


@mock.patch.dict(os.environ, EMULATED_NPU_NOISE="1")
def check_noise_changes_the_last_bits_unless_torch_asks_for_determinism():
    values = torch.randn(32, 32).npu()
    first, second = ((values @ values).cpu() for _ in range(2))
    assert 0 < (first - second).norm() < 1e-6 * first.norm()
    torch.use_deterministic_algorithms(True)
    assert torch.equal((values @ values).cpu(), (values @ values).cpu())
    torch.use_deterministic_algorithms(False)


def check_the_hosts_threads_do_not_change_a_result():
    left = torch.randn(18, 4096).npu()
    right = torch.randn(5, 4096).npu()
    results = []
    torch.npu.synchronize()
    for threads in (1, 2):
        torch.set_num_threads(threads)
        # A new stream is a new thread, which would take that number.
        with torch.npu.stream(torch.npu.Stream()):
            results.append([left.sum().item(), (left @ right.T).tolist()])
    assert results[0] == results[1]
