"""The faults that tests switch on through environment variables; ``tests/emulator`` lists them."""

import os
import time

import torch

SLOW_SECONDS = 0.05
WRONG_OP_ERROR = 0.05


def refuses_average() -> bool:
    return os.environ.get("EMULATED_NPU_NO_AVG") == "1"


def delay_if_slow(global_rank: int) -> None:
    if os.environ.get("EMULATED_NPU_SLOW_RANK") == str(global_rank):
        time.sleep(SLOW_SECONDS)


def corrupt_if_faulty(global_rank: int, received: list[torch.Tensor]) -> None:
    """Change the first element received, by enough to survive rounding in any dtype."""
    if os.environ.get("EMULATED_NPU_CORRUPT_RANK") != str(global_rank):
        return
    tensor = next((tensor for tensor in received if tensor.numel() > 0), None)
    if tensor is None:
        return
    element = tensor.detach()[(0,) * tensor.dim()]
    if element.is_floating_point():
        element.add_(element.abs() / 2 + 1)
    else:
        element.bitwise_xor_(torch.ones_like(element))


def skew_if_wrong(op_name: str, result: torch.Tensor) -> torch.Tensor:
    """Scale either the value or the gradient, and leave the other exact."""
    wrong = os.environ.get("EMULATED_NPU_WRONG_OP", "").split(",")
    if op_name in wrong:
        result = result + WRONG_OP_ERROR * result.detach()
    if f"{op_name}:backward" in wrong:
        result = result + WRONG_OP_ERROR * (result - result.detach())
    return result


def hang_if_dead(device_index):
    if os.environ.get("EMULATED_NPU_DEAD_DEVICE") == str(device_index):
        time.sleep(3600)
