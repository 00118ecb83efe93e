"""Fused operators, written from plain ones, under the schemas that the real package registers."""

import torch

from .. import _faults
from .attention import fusion_attention
from .checks import require
from .cross_entropy import cross_entropy_loss
from .elementwise import geglu, rms_norm, rotary_mul, swiglu

_library = torch.library.Library("npu", "DEF")


def _define(schema, reference):
    name = _library.define(schema)

    def kernel(*args, **kwargs):
        devices = {value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)}
        if any(device.type != "npu" for device in devices):
            raise NotImplementedError(f"Could not run 'npu::{name}' with arguments from the 'CPU' backend.")
        require(len(devices) == 1, f"{name}: expected all tensors to be on the same device")
        # A fused kernel is opaque to autocast.
        with torch._C._DisableAutocast():
            results = reference(*args, **kwargs)
        if isinstance(results, tuple):
            return _faults.skew_if_wrong(name, results[0]), *results[1:]
        return _faults.skew_if_wrong(name, results)

    # Autograd sees through a composite kernel, so no backward has to be written.
    _library.impl(name, kernel, "CompositeImplicitAutograd")
    return getattr(torch.ops.npu, name)


npu_rms_norm = _define("npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)", rms_norm)

npu_rotary_mul = _define(
    "npu_rotary_mul(Tensor input, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    rotary_mul,
)

npu_swiglu = _define("npu_swiglu(Tensor input, int dim=-1) -> Tensor", swiglu)

npu_geglu = _define(
    "npu_geglu(Tensor input, int dim=-1, int approximate=1, bool activate_left=False) -> (Tensor, Tensor)", geglu
)

npu_cross_entropy_loss = _define(
    "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean', "
    "int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0, "
    "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    cross_entropy_loss,
)

npu_fusion_attention = _define(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, bool gen_mask_parallel=True, "
    "bool sync=False, str softmax_layout='', Tensor? sink=None, Tensor? dropout_mask=None, int seed=0, "
    "int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    fusion_attention,
)
