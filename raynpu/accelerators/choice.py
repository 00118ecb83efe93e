"""Finds the `Accelerator` subclass for a kind of device. torch_npu is imported only for an NPU."""

from raynpu.accelerators.base import Accelerator


def accelerator_class(kind: str) -> type[Accelerator]:
    if kind == "npu":
        from raynpu.accelerators.npu.device import Npu

        return Npu
    from raynpu.accelerators.cpu import Cpu
    from raynpu.accelerators.cuda import Cuda

    return Cuda if kind == "cuda" else Cpu
