"""Operators that work element by element."""

import torch
from torch.nn import functional

from emulated_chip.operators.registry import Float32, Int32, Out, family, operator

aten = torch.ops.aten
_GELU_FORMS = ["none", "tanh"]


def _of_one(function):
    def compute(values, out: Out):
        return function(values)

    return compute


def _of_two(function):
    def compute(left, right, out: Out):
        return function(left, right)

    return compute


def _of_three(function):
    def compute(first, second, third, out: Out):
        return function(first, second, third)

    return compute


def _with_alpha(function):
    def compute(left, right, alpha, out: Out):
        return function(left, right, alpha=alpha)

    return compute


def _with_factor(function):
    def compute(values, left, right, factor, out: Out):
        return function(values, left, right, value=float(factor))

    return compute


family(
    _of_one,
    {
        "Abs": torch.abs,
        "Neg ForeachNeg": torch.neg,
        "Sign": torch.sign,
        "Floor InplaceFloor": torch.floor,
        "Ceil": torch.ceil,
        "Round": torch.round,
        "Exp InplaceExp": torch.exp,
        "Expm1": torch.expm1,
        "Erf": torch.erf,
        "InplaceErfinv": torch.erfinv,
        "Log InplaceLog": torch.log,
        "Log1p": torch.log1p,
        "Sin": torch.sin,
        "Cos": torch.cos,
        "Tanh InplaceTanh": torch.tanh,
        "Sqrt InplaceSqrt ForeachSqrt": torch.sqrt,
        "Rsqrt InplaceRsqrt": torch.rsqrt,
        "Reciprocal InplaceReciprocal ForeachReciprocal": torch.reciprocal,
        "Sigmoid InplaceSigmoid": torch.sigmoid,
        "Silu": functional.silu,
        "Relu InplaceRelu": torch.relu,
        "IsFinite": torch.isfinite,
        "IsNegInf": torch.isneginf,
        "IsPosInf": torch.isposinf,
        "LogicalNot InplaceLogicalNot": torch.logical_not,
        "BitwiseNot": torch.bitwise_not,
        # Its document gives tanh's form.
        "Gelu": lambda values: functional.gelu(values, approximate="tanh"),
    },
)
family(
    _of_two,
    {
        "Mul Muls InplaceMul InplaceMuls ForeachMulList ForeachMulScalarV2 ForeachMulScalarList": torch.mul,
        "Div Divs InplaceDiv InplaceDivs ForeachDivList ForeachDivScalarV2 ForeachDivScalarList": torch.div,
        "ForeachAddScalarV2 ForeachAddScalarList": torch.add,
        "ForeachSubScalarV2": torch.sub,
        "FloorDivide FloorDivides": torch.floor_divide,
        "RemainderTensorScalar RemainderTensorTensor": torch.remainder,
        "PowTensorScalar PowTensorTensor PowScalarTensor InplacePowTensorScalar": torch.pow,
        "Maximum": torch.maximum,
        "Minimum": torch.minimum,
        "ClampMin ClampMinTensor": torch.clamp_min,
        "ClampMax ClampMaxTensor InplaceClampMax": torch.clamp_max,
        "LogicalAnd InplaceLogicalAnd": torch.logical_and,
        "LogicalOr InplaceLogicalOr": torch.logical_or,
        "BitwiseAndTensor BitwiseAndScalar InplaceBitwiseAndTensor": torch.bitwise_and,
        "BitwiseOrTensor BitwiseOrScalar": torch.bitwise_or,
        "EqTensor EqScalar": torch.eq,
        "NeTensor NeScalar": torch.ne,
        "LtTensor LtScalar": torch.lt,
        "LeTensor LeScalar": torch.le,
        "GtTensor GtScalar": torch.gt,
        "GeTensor GeScalar": torch.ge,
        "SiluBackward": aten.silu_backward,
        "SigmoidBackward": aten.sigmoid_backward,
        "TanhBackward": aten.tanh_backward,
        "GeluBackward": lambda upstream, values: aten.gelu_backward(upstream, values, approximate="tanh"),
    },
)
family(
    _of_three,
    {
        "Clamp ClampTensor": torch.clamp,
        "Lerp Lerps InplaceLerp InplaceLerps ForeachLerpScalar": torch.lerp,
        "SWhere": lambda condition, left, right: torch.where(condition.bool(), left, right),
        "ThresholdBackward": aten.threshold_backward,
    },
)
family(
    _with_alpha,
    {
        "Add Adds InplaceAdd InplaceAdds ForeachAddListV2": torch.add,
        "Sub Subs InplaceSub InplaceSubs ForeachSubListV2": torch.sub,
        "Rsub Rsubs": torch.rsub,
    },
)
family(
    _with_factor,
    {
        "Addcmul InplaceAddcmul ForeachAddcmulScalarV2 ForeachAddcmulScalarList": torch.addcmul,
        "Addcdiv InplaceAddcdiv ForeachAddcdivScalarV2 ForeachAddcdivScalarList": torch.addcdiv,
    },
)


@operator("AddV3")
def add_to_number(number, values, alpha, out: Out):
    return number + alpha * values


@operator("DivMod", "DivMods")
def rounded_division(left, right, rounding: Int32, out: Out):
    return torch.div(left, right, rounding_mode=[None, "trunc", "floor"][rounding])


@operator("NanToNum", "InplaceNanToNum")
def nan_to_num(values, nan: Float32, largest: Float32, smallest: Float32, out: Out):
    return values.nan_to_num(nan, largest, smallest)


@operator("IsClose")
def is_close(left, right, relative: float, absolute: float, equal_nan: bool, out: Out):
    return left.isclose(right, relative, absolute, equal_nan)


@operator("Softplus")
def softplus(values, beta, threshold, out: Out):
    return functional.softplus(values, beta, threshold)


@operator("SoftplusBackward")
def softplus_backward(upstream, values, beta, threshold, out: Out):
    return aten.softplus_backward(upstream, values, beta, threshold)


@operator("GeluV2")
def gelu(values, form: int, out: Out):
    return functional.gelu(values, approximate=_GELU_FORMS[form])


@operator("GeluBackwardV2")
def gelu_backward(upstream, values, form: str, out: Out):
    return aten.gelu_backward(upstream, values, approximate=form)
