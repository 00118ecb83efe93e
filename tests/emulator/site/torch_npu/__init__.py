"""A stand-in for Huawei's ``torch_npu``. See ``tests/emulator`` for what it is good for."""

__version__ = "2.14.0"


def _autoload():
    """Torch calls this while it is being imported, which may be from the import below: so it is defined first."""


import torch  # noqa: E402

from . import _aten, _faults, _hccl, dynamo, npu, profiler  # noqa: E402, F401
from ._fused import (  # noqa: E402
    npu_cross_entropy_loss,
    npu_fusion_attention,
    npu_geglu,
    npu_grouped_matmul,
    npu_moe_token_permute,
    npu_moe_token_unpermute,
    npu_rms_norm,
    npu_rotary_mul,
    npu_swiglu,
)

__all__ = [
    "npu",
    "npu_cross_entropy_loss",
    "npu_fusion_attention",
    "npu_geglu",
    "npu_grouped_matmul",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_swiglu",
    "profiler",
]

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
torch.distributed.Backend.register_backend("hccl", _hccl.create, devices=["npu"])
torch._TorchCompileInductorWrapper.__call__ = dynamo.inductor
torch._fused_adam_ = _faults.fused_adam_on_cpu
