"""The default lists, grouped by the reason that each op is there. `ms.` stands for `com.microsoft.`."""

LOWER_PRECISION = {
    "Matrix products and convolutions: tensor cores run them several times faster, and sum in fp32": """
        Conv ConvTranspose DeformConv Einsum Gemm GroupedMatMul MatMul CausalConvWithState
        ms.FusedConv ms.FusedGemm ms.FusedMatMul ms.GemmFastGelu ms.NhwcConv ms.TransposeMatMul""",
    "Recurrent layers: input, weights, bias and state go low together": "GRU LSTM RNN",
    "Attention: the fast kernels exist only in 16 bits": """
        Attention ai.onnx.preview.FlexAttention ms.Attention ms.DecoderAttention ms.GroupQueryAttention
        ms.LongformerAttention ms.MultiHeadAttention ms.PackedAttention ms.PackedMultiHeadAttention""",
    "Fused layers that hold large weights": """
        ms.EmbedLayerNormalization ms.GatherBlockQuantized ms.MatMulBnb4 ms.MatMulNBits ms.MoE""",
}

NEUTRAL = {
    "They move or select values and round nothing": """
        CenterCropPad Compress DepthToSpace Dropout Expand Flatten Gather GatherElements GatherND Identity MaxUnpool
        OneHot Pad Reshape ReverseSequence Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze
        ms.RemovePadding ms.RestorePadding ms.Trilu""",
    "They compare or inspect values": """
        ArgMax ArgMin Hardmax IsInf IsNaN NonZero ReduceMax ReduceMin Shape Size TopK Unique""",
    "Elementwise, with a result that is bounded or about as large as the input": """
        Abs Acosh Asinh Atan Ceil Celu Clip Cos Elu Erf Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg PRelu
        Relu Round Selu Shrink Sigmoid Sign Sin Softsign Sqrt Swish Tanh ThresholdedRelu
        ms.BiasGelu ms.BiasSplitGelu ms.FastGelu ms.Gelu ms.QuickGelu""",
    "Pooling and interpolation stay within the range of their input": """
        AveragePool GlobalAveragePool GlobalMaxPool MaxPool Upsample""",
    "A fixed scale and shift, or a rotation": "BatchNormalization RotaryEmbedding ms.RotaryEmbedding",
    "They make values of the type that is asked for": """
        Bernoulli Cast CastLike Constant ConstantOfShape EyeLike RandomNormal RandomNormalLike RandomUniform
        RandomUniformLike""",
    "Control flow and containers pass values on": """
        ConcatFromSequence If Loop Optional OptionalGetElement OptionalHasElement Scan SequenceAt SequenceConstruct
        SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence""",
}

FP32 = {
    "Exponents, logarithms and powers overflow or magnify rounding": "Exp Expm1 Log Log1p Pow Reciprocal",
    "Steep near the ends of their domain": "Acos Asin Atanh Tan",
    "Long sums and products overflow and lose their small terms": """
        Col2Im CumProd CumSum Det GlobalLpPool LinearAttention LogCumSumExp LpPool ReduceL1 ReduceL2 ReduceLogSum
        ReduceLogSumExp ReduceMean ReduceProd ReduceSum ReduceSumSquare ms.Inverse""",
    "Softmax and sampling sum exponents": "LogSoftmax Multinomial Softmax ms.BiasSoftmax",
    "Norms sum squares": """
        GroupNormalization InstanceNormalization LRN LayerNormalization LpNormalization MeanVarianceNormalization
        RMSNormalization SimplifiedLayerNormalization ms.GroupNorm ms.SkipGroupNorm ms.SkipLayerNormalization
        ms.SkipSimplifiedLayerNormalization""",
    "Positions and coordinates need more digits than 16 bits hold": """
        AffineGrid GridSample MaxRoiPool NonMaxSuppression Range RoiAlign ms.GridSample""",
    "Spectra span a wide range": """
        BlackmanWindow DFT HammingWindow HannWindow MelWeightMatrix STFT ms.Irfft ms.Rfft""",
    "A rounded scale would shift every quantised value": """
        DequantizeLinear DequantizePacked DynamicQuantizeLinear QLinearConv QLinearMatMul QuantizeLinear
        ms.DequantizeLinear ms.DynamicQuantizeMatMul ms.MatMulIntegerToFloat ms.QuantizeLinear""",
    "The result depends on the input's bits": "BitCast",
    "Losses and optimisers": """
        NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss ai.onnx.preview.training.Adagrad
        ai.onnx.preview.training.Adam ai.onnx.preview.training.Gradient ai.onnx.preview.training.Momentum""",
    "Classical machine learning compares raw features with fp32 thresholds": """
        TfIdfVectorizer ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Binarizer ai.onnx.ml.CastMap
        ai.onnx.ml.DictVectorizer ai.onnx.ml.FeatureVectorizer ai.onnx.ml.Imputer ai.onnx.ml.LabelEncoder
        ai.onnx.ml.LinearClassifier ai.onnx.ml.LinearRegressor ai.onnx.ml.Normalizer ai.onnx.ml.OneHotEncoder
        ai.onnx.ml.SVMClassifier ai.onnx.ml.SVMRegressor ai.onnx.ml.Scaler ai.onnx.ml.TreeEnsemble
        ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor ai.onnx.ml.ZipMap""",
}

# fp32 for fp16, and neutral for bf16.
FP32_IN_FP16 = {"An exponent inside overflows fp16 from about 11, and fits bf16": "Cosh Sinh Softplus"}

WIDEST_TYPE = {
    "Arithmetic on several inputs": "Add Div GeGLU Max Mean Min Mod Mul Sub Sum SwiGLU ms.BiasAdd ms.BiasDropout",
    "Comparisons": "Equal Greater GreaterOrEqual Less LessOrEqual",
    "They merge values from several inputs": "Concat Scatter ScatterElements ScatterND TensorScatter Where",
}

# Cubic weights are negative in places, so their terms cancel.
CONDITIONAL_FP32 = (("Resize", "mode", ("cubic",)),)

# An input that was renamed between opsets is here under both names.
FP32_PARAMS = {
    "BatchNormalization": "scale B input_mean input_var mean var",
    "Dropout": "ratio",
    "OneHot": "indices depth",
    "Resize": "roi scales",
    "Upsample": "scales",
    "com.microsoft.GroupNorm": "gamma beta",
    "com.microsoft.SkipGroupNorm": "gamma beta",
}

LOSS_OUTPUTS = "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss"


def ops(*groups: str) -> frozenset[str]:
    return frozenset(" ".join(groups).replace("ms.", "com.microsoft.").split())


# Every preset places these same ops.
LISTED = ops(
    *(group for table in (LOWER_PRECISION, NEUTRAL, FP32, FP32_IN_FP16, WIDEST_TYPE) for group in table.values()),
    *(op for op, _, _ in CONDITIONAL_FP32),
)
