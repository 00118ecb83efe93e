"""An emulated Ascend NPU, for tests on machines that have none.

Huawei's wheel of torch_npu runs unchanged. Beneath it, ``cann`` is an emulated CANN and HCCL, whose operators
``site/emulated_chip`` computes on the CPU. That exercises the real dispatch, task queue, allocator, streams and process
group. It says nothing about CANN's kernels, their rounding, or speed.

Use it in subprocesses only: DeepSpeed and Ray take their NPU branches as soon as ``torch_npu`` is importable.

``EMULATED_NPU_LAG_MS=100``
    Work that nothing waits for stays queued for so long. A missing wait shows only if the host is quicker than that.
``EMULATED_NPU_MEMORY_MB=2048``
    The device's memory, in place of the chip's.

Faults are switched on by environment variables, which are read at each use. A rank is what ``RANK`` says.

``EMULATED_NPU_CORRUPT_RANK=r``
    One element of what rank ``r`` receives from each collective is wrong.
``EMULATED_NPU_SLOW_RANK=r``
    Each matrix product and collective of rank ``r`` takes 50 ms longer.
``EMULATED_NPU_WRONG_OP=npu_rms_norm`` or ``npu_rms_norm:backward``
    That fused operator is 5% off in that direction. Separate several with commas.
``EMULATED_NPU_NAN_OP=npu_rms_norm``
    That fused operator gives NaN.
``EMULATED_NPU_REFUSED_OP=npu_rms_norm`` or ``profiler``
    CANN refuses that fused operator's arguments, or its profiler does not start.
``EMULATED_NPU_NOISE=1``
    A product's last bit differs from run to run, unless torch asks for deterministic algorithms.
``EMULATED_NPU_CONNECT_S=5``
    HCCL takes so long to connect each communicator.
``EMULATED_NPU_BUSY_S=10``
    A device does not open, with EJ0001, until so long after its last process has ended. Needs ``EMULATED_NPU_STATE``.

These take a device's id on its node, or several with commas. Where ``EMULATED_NPU_STATE`` names a folder for the node,
a file in it of the variable's name counts too, so that a device can go bad while a job runs.

``EMULATED_NPU_DEAD_DEVICE``
    Binding it never returns.
``EMULATED_NPU_GONE_DEVICE``
    The runtime does not see it, nor any visible device after it.
``EMULATED_NPU_WRONG_DEVICE``
    Its matrix products are wrong, from the next time that it is opened.
``EMULATED_NPU_DRIFTING_DEVICE``
    At once, one of every ``EMULATED_NPU_DRIFT_EVERY`` (1) products is off by ``EMULATED_NPU_DRIFT`` (0.05) of itself.
    That may be ``nan``, or ``bit`` for one flipped bit in one element's exponent.
``EMULATED_NPU_CORRUPT_DEVICE``
    One element of what it receives from each collective is wrong.
``EMULATED_NPU_BROKEN_DEVICE``
    It opens and passes the checks, and every step on it fails with EZ9999.
"""

import os

from .build import SITE, installation


def environment(devices: int = 8, chip: str = "Ascend910B3") -> dict[str, str]:
    """The variables to add to a subprocess to put it on a machine with ``devices`` NPUs of the model ``chip``."""
    installed = installation()
    return {
        "PYTHONPATH": _in_front("PYTHONPATH", SITE, installed.packages),
        "LD_LIBRARY_PATH": _in_front("LD_LIBRARY_PATH", installed.ascend_home / "lib64"),
        "ASCEND_HOME_PATH": str(installed.ascend_home),
        "ASCEND_OPP_PATH": str(installed.ascend_home / "opp"),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "EMULATED_NPU_DEVICES": str(devices),
        "EMULATED_NPU_CHIP": chip,
    }


def _in_front(variable: str, *folders: os.PathLike) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))
