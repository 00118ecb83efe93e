"""Ascend's fused operators for a dense layer, its loss and its update. Each computes in fp32."""

import torch
from torch.nn import functional

from emulated_chip.faults import spoil_fused
from emulated_chip.operators.registry import Changed, Float32, Out, operator, wide

aten = torch.ops.aten
_GELU_FORMS = ["none", "tanh"]


@operator("RmsNorm")
def rms_norm(values, weight, eps: float, out: Out, inverse_rms: Out):
    scale = (wide(values).square().mean(list(range(-weight.ndim, 0)), keepdim=True) + eps).rsqrt()
    return spoil_fused("npu_rms_norm", values * scale * weight), scale


@operator("RmsNormGrad")
def rms_norm_backward(upstream, values, inverse_rms, weight, out: Out, of_weight: Out):
    normalized = values * inverse_rms
    weighted = wide(upstream) * weight
    along = (weighted * normalized).mean(list(range(-weight.ndim, 0)), keepdim=True)
    gradient = (weighted - normalized * along) * inverse_rms
    return spoil_fused("npu_rms_norm:backward", gradient), (upstream * normalized).sum_to_size(weight.shape)


def _quarter_turn(values, mode):
    if mode != 0:
        raise NotImplementedError("Only rotary_mode='half' is emulated.")
    first, second = values.chunk(2, -1)
    return torch.cat([-second, first], -1)


@operator("RotaryPositionEmbedding")
def rotary(values, cos, sin, mode: int, out: Out):
    return spoil_fused("npu_rotary_mul", wide(values) * cos + _quarter_turn(wide(values), mode) * sin)


@operator("RotaryPositionEmbeddingV2")
def rotary_with_matrix(values, cos, sin, mode: int, matrix, out: Out):
    if matrix is not None:
        raise NotImplementedError("A matrix of rotation is not emulated.")
    return rotary(values, cos, sin, mode, out)


@operator("RotaryPositionEmbeddingGrad")
def rotary_backward(upstream, cos, sin, values, mode: int, out: Out, of_cos: Out, of_sin: Out):
    upstream = wide(upstream)
    gradient = spoil_fused("npu_rotary_mul:backward", upstream * cos - _quarter_turn(upstream * sin, mode))
    if values is None:
        return gradient, None, None
    return gradient, *((upstream * each).sum_to_size(cos.shape) for each in (values, _quarter_turn(values, mode)))


@operator("SwiGlu")
def swiglu(values, axis: int, out: Out):
    gate, up = wide(values).chunk(2, axis)
    return spoil_fused("npu_swiglu", functional.silu(gate) * up)


@operator("SwiGluGrad")
def swiglu_backward(upstream, values, axis: int, out: Out):
    gate, up = wide(values).chunk(2, axis)
    halves = aten.silu_backward(upstream * up, gate), upstream * functional.silu(gate)
    return spoil_fused("npu_swiglu:backward", torch.cat(halves, axis))


def _gate_first(halves, activates_left):
    return halves if activates_left else halves[::-1]


@operator("GeGluV3")
def geglu(values, axis: int, form: int, activates_left: bool, out: Out, activated: Out):
    gate, up = _gate_first(wide(values).chunk(2, axis), activates_left)
    gate = functional.gelu(gate, approximate=_GELU_FORMS[form])
    return spoil_fused("npu_geglu", gate * up), gate


@operator("GeGluV3Backward")
def geglu_backward(upstream, values, activated, axis: int, form: int, activates_left: bool, out: Out):
    gate, up = _gate_first(wide(values).chunk(2, axis), activates_left)
    halves = aten.gelu_backward(upstream * up, gate, approximate=_GELU_FORMS[form]), wide(upstream) * activated
    return spoil_fused("npu_geglu:backward", torch.cat(_gate_first(halves, activates_left), axis))


def _check_loss_is_plain(weight, reduction, smoothing, z_loss):
    if weight is not None or reduction != "none" or smoothing or z_loss:
        raise NotImplementedError("Only a loss for each row, without weights, smoothing or z-loss, is emulated.")


@operator("CrossEntropyLoss")
def cross_entropy(
    logits,
    targets,
    weight,
    reduction: str,
    ignored: int,
    smoothing: float,
    z_loss: float,
    returns_z_loss: bool,
    out: Out,
    log_probabilities: Out,
    z_losses: Out,
    normalizers: Out,
):
    _check_loss_is_plain(weight, reduction, smoothing, z_loss)
    # Unlike torch, the document takes a negative ignore_index to mean that no target is ignored.
    if not ((targets >= 0) & (targets < logits.size(1))).all():
        raise ValueError("Every target must be in [0, C).")
    table = wide(logits).log_softmax(-1)
    losses = functional.nll_loss(table, targets, ignore_index=ignored, reduction="none")
    return spoil_fused("npu_cross_entropy_loss", losses), table, None, None


@operator("CrossEntropyLossGrad")
def cross_entropy_backward(
    upstream,
    log_probabilities,
    targets,
    weight,
    of_z_losses,
    normalizers,
    reduction: str,
    ignored: int,
    smoothing: float,
    z_loss: float,
    out: Out,
):
    _check_loss_is_plain(weight, reduction, smoothing, z_loss)
    gradient = wide(log_probabilities).exp()
    gradient[torch.arange(len(targets)), targets] -= 1
    return spoil_fused("npu_cross_entropy_loss:backward", gradient.mul_((upstream * (targets != ignored))[:, None]))


@operator("ApplyAdamWV2")
def adamw(
    weight: Changed,
    mean: Changed,
    square: Changed,
    largest_square: Changed,
    gradient,
    earlier_steps,
    rate: Float32,
    beta1: Float32,
    beta2: Float32,
    decay: Float32,
    eps: Float32,
    amsgrad: bool,
    maximize: bool,
):
    state = [mean], [square], [largest_square] if amsgrad else [], [earlier_steps.float() + 1]
    options = {"lr": rate, "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
    torch._fused_adamw_([weight], [gradient], *state, **options, amsgrad=amsgrad, maximize=maximize)
