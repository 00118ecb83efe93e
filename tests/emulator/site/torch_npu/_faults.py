"""The faults that tests switch on through environment variables; ``tests/emulator`` lists them."""

import os
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path

import torch

SLOW_SECONDS = 0.05
WRONG_OP_ERROR = 0.05

_KERNELS = torch.library.Library("aten", "IMPL")
# The node's id of the device that this process has opened.
_opened = None


def refuses_average() -> bool:
    return os.environ.get("EMULATED_NPU_NO_AVG") == "1"


def delay_if_slow(global_rank: int) -> None:
    if os.environ.get("EMULATED_NPU_SLOW_RANK") == str(global_rank):
        time.sleep(SLOW_SECONDS)


def corrupt_if_faulty(global_rank: int, received: list[torch.Tensor]) -> None:
    """Change the first element received, by enough to survive rounding in any dtype."""
    is_faulty_rank = os.environ.get("EMULATED_NPU_CORRUPT_RANK") == str(global_rank)
    if not is_faulty_rank and not strikes("EMULATED_NPU_CORRUPT_DEVICE", _opened):
        return
    tensor = next((tensor for tensor in received if tensor.numel() > 0), None)
    if tensor is None:
        return
    element = tensor.detach()[(0,) * tensor.dim()]
    if element.is_floating_point():
        element.add_(element.abs() / 2 + 1)
    else:
        element.bitwise_xor_(torch.ones_like(element))


def skew_if_wrong(op_name: str, results):
    """Scales the first result."""
    if op_name not in os.environ.get("EMULATED_NPU_WRONG_OP", "").split(","):
        return results
    if isinstance(results, torch.Tensor):
        return results * (1 + WRONG_OP_ERROR)
    return type(results)([results[0] * (1 + WRONG_OP_ERROR), *results[1:]])


def strikes(name: str, device_id: int) -> bool:
    """Whether that fault is set for the device of that id on the node."""
    values = os.environ.get(name, "").split(",")
    if state := os.environ.get("EMULATED_NPU_STATE"):
        with suppress(FileNotFoundError):
            values += Path(state, name).read_text().split(",")
    return str(device_id) in values


def device_id(index: int) -> int:
    mask = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "").split(",")
    return int(mask[index]) if mask[0] and index < len(mask) else index


def visible_of(count: int) -> int:
    """The runtime takes the visible devices up to the first that is not there."""
    return next((index for index in range(count) if strikes("EMULATED_NPU_GONE_DEVICE", device_id(index))), count)


def on_open(index: int) -> None:
    global _opened
    if _opened == (id := device_id(index)):
        return
    if strikes("EMULATED_NPU_DEAD_DEVICE", id):
        time.sleep(3600)
    if busy_s := float(os.environ.get("EMULATED_NPU_BUSY_S", 0)):
        _occupy(id, busy_s)
    if strikes("EMULATED_NPU_WRONG_DEVICE", id):
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        _KERNELS.impl("mm", lambda left, right: (left.cpu() @ right.cpu() + 1).to(left.device), "PrivateUse1")
    _opened = id


def fail_if_broken() -> None:
    if _opened is not None and strikes("EMULATED_NPU_BROKEN_DEVICE", _opened):
        raise RuntimeError(_error("EZ9999: Inner Error! The AI Core task has failed, error code is 507015", _opened))


def await_queued_work() -> None:
    if seconds := float(os.environ.get("EMULATED_NPU_EVENT_S", 0)):
        time.sleep(seconds)


def _occupy(id: int, busy_s: float) -> None:
    """A device is busy for as long as its process lives, and for `busy_s` after that."""
    sign = Path(os.environ["EMULATED_NPU_STATE"], f"in-use-{id}")
    if sign.exists() and time.time() - sign.stat().st_mtime < busy_s:
        raise RuntimeError(_error("EJ0001: Failed to initialize the HCCP process", id))

    def touch():
        while True:
            sign.touch()
            time.sleep(0.1)

    threading.Thread(target=touch, daemon=True).start()


def _error(text: str, id: int) -> str:
    """With what torch_npu adds to every error."""
    return f"{text}\n[ERROR] {time.strftime('%Y-%m-%d-%H:%M:%S')} (PID:{os.getpid()}, Device:{id}, RankID:-1) ERR00100"


def fused_adam_on_cpu(*arguments, **options):
    text = "The operator 'aten::_fused_adam_' is not supported on the NPU and will fall back to run on the CPU."
    if any(tensor.device.type == "npu" for tensor in arguments[0]):
        if os.environ.get("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
            raise RuntimeError(text)
        warnings.warn(text, stacklevel=2)
    return torch._C._VariableFunctions._fused_adam_(*arguments, **options)
