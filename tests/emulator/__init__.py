"""An emulated Ascend NPU, for tests on machines that have none.

``site/torch_npu`` stands in for Huawei's package. It gives torch a real ``npu`` device type, whose memory is host
memory and whose kernels are the CPU's, and a real ``hccl`` backend, carried by gloo. That exercises placement, ranks,
control flow and collective dtypes. It says nothing about CANN's kernels, numerics, speed or stream ordering.

Use it in subprocesses only: DeepSpeed and Ray take their NPU branches as soon as ``torch_npu`` is importable.

Faults are switched on by environment variables, which are read at each use. A rank is one of the default group.

``EMULATED_NPU_NO_AVG=1``
    hccl refuses ``ReduceOp.AVG``, as older releases do.
``EMULATED_NPU_CORRUPT_RANK=r``
    One element of what rank ``r`` receives from each collective is wrong.
``EMULATED_NPU_SLOW_RANK=r``
    Each matrix product and collective of rank ``r`` takes 50 ms longer.
``EMULATED_NPU_WRONG_OP=npu_rms_norm`` or ``npu_rms_norm:backward``
    That fused operator is 5% off in that direction. Separate several with commas.
``EMULATED_NPU_EVENT_S=0.1``
    Each event, of which a step has four, takes so long. Steps then mostly wait, as a host does for its device.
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
``EMULATED_NPU_CORRUPT_DEVICE``
    One element of what it receives from each collective is wrong.
``EMULATED_NPU_BROKEN_DEVICE``
    It opens and passes the checks, and every step on it fails with EZ9999.
"""

import os
from pathlib import Path

from .build import installation

SITE = Path(__file__).parent / "site"


def environment(devices: int = 8, chip: str = "Ascend910B3") -> dict[str, str]:
    """The variables to add to a subprocess to put it on a machine with ``devices`` NPUs of the model ``chip``."""
    installed = installation()
    python_path = [str(SITE), str(installed.metadata_folder), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "ASCEND_HOME_PATH": str(installed.ascend_home),
        "GLOO_SOCKET_IFNAME": "lo",
        "EMULATED_NPU_LIBRARY": str(installed.library),
        "EMULATED_NPU_DEVICES": str(devices),
        "EMULATED_NPU_CHIP": chip,
    }
