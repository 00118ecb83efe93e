"""Matrix products, layer norm, softmax and losses. `cube` lets a chip lower a product's precision, and is ignored."""

import torch

from emulated_chip.operators.registry import Int8, Out, operator, product, wide

aten = torch.ops.aten


@operator("Mm", "Matmul", "BatchMatMul", "Mv")
def multiply(left, right, out: Out, cube: Int8):
    return product(left, right)


@operator("Dot")
def dot(left, right, out: Out):
    return product(left, right)


@operator("Addmm", "InplaceAddmm", "Baddbmm")
def multiply_and_add(start, left, right, beta, alpha, out: Out, cube: Int8):
    result = product(left, right) if alpha == 1 else alpha * product(left, right)
    return result.add_(start, alpha=beta) if beta else result


@operator("LayerNorm", "FastLayerNorm")
def layer_norm(values, shape, weight, bias, eps: float, out: Out, mean: Out, inverse_deviation: Out):
    return aten.native_layer_norm(wide(values), shape, wide(weight), wide(bias), eps)


@operator("LayerNormBackward")
def layer_norm_backward(
    upstream, values, shape, mean, inverse_deviation, weight, bias, wanted, out: Out, of_weight: Out, of_bias: Out
):
    others = map(wide, (mean, inverse_deviation, weight, bias))
    return aten.native_layer_norm_backward(wide(upstream), wide(values), shape, *others, list(map(bool, wanted)))


@operator("Softmax")
def softmax(values, axis: int, out: Out):
    return wide(values).softmax(axis)


@operator("LogSoftmax")
def log_softmax(values, axis: int, out: Out):
    return wide(values).log_softmax(axis)


@operator("SoftmaxBackward")
def softmax_backward(upstream, result, axis: int, out: Out):
    return aten._softmax_backward_data(wide(upstream), wide(result), axis, torch.float32)


@operator("LogSoftmaxBackward")
def log_softmax_backward(upstream, result, axis: int, out: Out):
    return aten._log_softmax_backward_data(wide(upstream), wide(result), axis, torch.float32)


@operator("NLLLoss", "NLLLoss2d")
def negative_log_likelihood(table, targets, weight, reduction: int, ignored: int, out: Out, total_weight: Out):
    compute = aten.nll_loss2d_forward if table.ndim == 4 else aten.nll_loss_forward
    return compute(table, targets.long(), weight, reduction, ignored)


@operator("NLLLossBackward", "NLLLoss2dBackward")
def negative_log_likelihood_backward(upstream, values, targets, weight, reduction: int, ignored: int, total, out: Out):
    compute = aten.nll_loss2d_backward if values.ndim == 4 else aten.nll_loss_backward
    return compute(upstream, values, targets.long(), weight, reduction, ignored, total)


@operator("MseLoss")
def squared_error(values, targets, reduction: int, out: Out):
    return aten.mse_loss(values, targets, reduction)


@operator("MseLossBackward")
def squared_error_backward(upstream, values, targets, reduction: int, out: Out):
    return aten.mse_loss_backward(upstream, values, targets, reduction)
