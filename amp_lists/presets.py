"""Other frameworks' choices as ONNX ops. An op that a framework has no match for keeps its default place."""

from . import defaults

# MXNet's FullyConnected is Gemm, or MatMul with a weight. Its dot and batch_dot are widest-type, but ONNX spells
# them MatMul too, so only Einsum follows them. It keeps Activation(softrelu) and LeakyReLU(elu, selu) in fp32.
MXNET_FP16 = {
    "lower_precision": "Conv ConvTranspose GRU Gemm LSTM MatMul RNN",
    "neutral": """
        AffineGrid DequantizeLinear GlobalLpPool GridSample LpPool MaxRoiPool Multinomial QuantizeLinear Range Resize
        ScatterND""",
    "fp32": "DeformConv Elu Selu Softplus TopK",
    "widest_type": "Einsum NonMaxSuppression RoiAlign",
}

# In bf16 MXNet lowers only Convolution and FullyConnected, and leaves all but a few ops in fp32.
MXNET_BF16 = {
    "lower_precision": "Conv Gemm MatMul",
    "neutral": """
        Abs Add AveragePool BatchNormalization Clip Concat GlobalAveragePool GlobalLpPool GlobalMaxPool LRN LeakyRelu
        LpPool MaxPool PRelu Gelu Relu Sqrt Tanh""",
    "fp32": """
        Acosh ArgMax ArgMin Asinh Atan Ceil Compress ConvTranspose Cos Cosh DeformConv DepthToSpace Dropout Elu Erf
        Expand EyeLike Flatten Floor GRU Gather GatherElements GatherND HardSigmoid Identity LSTM Neg OneHot Pad RNN
        RandomNormal RandomNormalLike RandomUniform RandomUniformLike ReduceMax ReduceMin Reshape Resize
        ReverseSequence Round ScatterND Selu Sigmoid Sign Sin Sinh Slice Softplus Softsign SpaceToDepth Split Squeeze
        Tile TopK Transpose Unsqueeze Upsample""",
    "widest_type": "Einsum NonMaxSuppression RoiAlign",
}

# CUDA autocast has one policy for both types. An op that it does not name runs in the type of its inputs.
PYTORCH = {
    "lower_precision": "PRelu",
    "neutral": "AffineGrid Atanh Col2Im Det GlobalLpPool InstanceNormalization LRN LpPool ReduceMean Resize",
    "fp32": "Cosh Gelu Sinh Softplus ms.BiasGelu ms.FastGelu ms.Gelu",
}

PRESETS: dict[str, dict[str, dict[str, str]]] = {
    "default": {"fp16": {}, "bf16": {"neutral": " ".join(defaults.FP32_IN_FP16.values())}},
    "mxnet": {"fp16": MXNET_FP16, "bf16": MXNET_BF16},
    "pytorch": {"fp16": PYTORCH, "bf16": PYTORCH},
}
