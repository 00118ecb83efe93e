"""The types that each operator takes for its first tensor on Atlas A2.

They are from the documents in hicann's ops-math, ops-nn, ops-cv and ops-transformer. An operator is left out where its
document gives no list, or one with every type here.
"""

import torch

from emulated_chip.memory import DTYPES

_OPERATORS_BY_TYPES = {
    "uint8": "DropoutGenMaskV2",
    "int32 int64": "OneHot",
    "float32 float16": "BatchNormStats",
    "float32 float16 bfloat16": """
        AdaptiveAvgPool2d AdaptiveAvgPool2dBackward Addmm ApplyAdamWV2 AvgPool2d AvgPool2dBackward Baddbmm BatchMatMul
        BatchNorm BatchNormBackward BatchNormElemt BatchNormElemtBackward BatchNormGatherStatsWithCounts
        BatchNormReduce BatchNormReduceBackward ChunkCat Convolution ConvolutionBackward CrossEntropyLoss
        CrossEntropyLossGrad DropoutDoMask FastLayerNorm FlashAttentionScore FlashAttentionScoreGrad
        FlashAttentionUnpaddingScoreGrad ForeachAddcdivScalarList ForeachAddcdivScalarV2 ForeachDivList
        ForeachDivScalarList ForeachDivScalarV2 ForeachLerpScalar ForeachNorm ForeachReciprocal ForeachSqrt GeGluV3
        GeGluV3Backward Gelu GeluBackward GeluBackwardV2 GeluV2 GroupNorm GroupNormBackward InplaceAddmm InplaceErfinv
        InplaceLerp InplaceLerps InplaceTanh LayerNorm LayerNormBackward Lerp Lerps LinalgVectorNorm
        LogSoftmaxBackward Matmul MaxPool2dWithMask MaxPool2dWithMaskBackward Mm MseLoss Mv NLLLoss NLLLoss2d
        NLLLoss2dBackward NLLLossBackward Norm RmsNorm RmsNormGrad RotaryPositionEmbedding RotaryPositionEmbeddingGrad
        Sigmoid Silu SiluBackward SoftmaxBackward SwiGlu SwiGluGrad UpsampleBilinear2dBackward
        UpsampleBilinear2dBackwardV2 UpsampleNearest2dBackward VarMean
    """,
    "int8 uint8 int16 int32 int64": "Bincount",
    "float32 float16 bfloat16 int32": """
        ForeachAddScalarList ForeachAddcmulScalarList ForeachAddcmulScalarV2 ForeachMulScalarList ForeachMulScalarV2
        ForeachSubScalarV2
    """,
    "float32 float16 bfloat16 float64": """
        Ceil InplaceExp InplaceLog InplaceNormal InplaceReciprocal InplaceRsqrt InplaceSigmoid InplaceSqrt IsFinite
        IsNegInf IsPosInf LogSoftmax Multinomial SigmoidBackward Softmax TanhBackward UpsampleBilinear2d
    """,
    "int8 uint8 int16 int32 int64 bool": """
        BitwiseAndScalar BitwiseAndTensor BitwiseNot BitwiseOrScalar BitwiseOrTensor InplaceBitwiseAndTensor
    """,
    "float32 float16 bfloat16 int64 bool": "Expm1 MaxDim MinDim",
    "float32 float16 bfloat16 int8 int32": "AddV3",
    "float32 float16 bfloat16 int16 int32": "ForeachZeroInplace",
    "float32 float16 bfloat16 float64 int64": "Addcdiv InplaceAddcdiv",
    "float32 float16 bfloat16 float64 uint8": "UpsampleNearest2dV2",
    "float32 float16 bfloat16 int8 int32 int64": "Relu",
    "float32 float16 bfloat16 int8 uint8 int32": "Dot ThresholdBackward",
    "float32 float16 bfloat16 float64 int64 bool": "Erf Exp",
    "float32 float16 bfloat16 float64 int32 int64": "Arange RemainderTensorScalar Round",
    "float32 float16 int8 uint8 int16 int32 int64": "Histc",
    "float32 float16 bfloat16 int8 int32 int64 bool": "InplaceMaskedFillScalar InplaceMaskedFillTensor",
    "float32 float16 bfloat16 int8 uint8 int16 int32": """
        ForeachAddListV2 ForeachAddScalarV2 ForeachMulList ForeachNeg ForeachSubListV2
    """,
    "float32 float16 bfloat16 int8 uint8 int32 int64": "InplaceRelu",
    "float32 float16 bfloat16 float64 int8 int32 int64": "Neg",
    "float32 float16 bfloat16 float64 int8 uint8 int32 int64": "Addcmul InplaceAddcmul",
    "float32 float16 bfloat16 int8 uint8 int16 int32 int64 bool": """
        Cumsum Eye InplaceFillTensor InplaceNanToNum LogSumExp NanToNum RepeatInterleave RepeatInterleaveInt
        RepeatInterleaveIntWithDim Roll Sort SplitWithSize Tanh
    """,
    "float32 float16 bfloat16 float64 int8 uint8 int16 int32 int64": """
        ArgMax ArgMin Clamp ClampMax ClampMaxTensor ClampMin ClampMinTensor ClampTensor Floor InplaceFloor
        InplaceClampMax InplacePowTensorScalar InplaceUniform Mean PowScalarTensor Rsub Rsubs Topk
    """,
}
_TYPES = {name: types.split() for types, names in _OPERATORS_BY_TYPES.items() for name in names.split()}


def types_of(name):
    return [getattr(torch, each) for each in _TYPES[name]] if name in _TYPES else list(DTYPES.values())
