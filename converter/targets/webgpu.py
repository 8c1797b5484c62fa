"""ONNX Runtime's WebGPU provider, which onnxruntime-web and transformers.js run in the browser.

Its shaders mostly compute in the type of their tensors, sums included. Its fused attention is wrong from 32 queries
on Vulkan, even in fp32, so none is made, and one of the input is written in plain ops.
"""

import math

from .base import Hazard, Provider, Target, exact, modelled, summed_in_16_bits
from .cuda import HAZARDS, may_be_quiet

_ATTENTION = ("com.microsoft.Attention", "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention")

# Sources are under onnxruntime/core/providers/webgpu, or with `+` under onnxruntime/contrib_ops/webgpu. The models
# follow the shaders that plugin 0.5.0 writes. Where the sizes choose between shaders, the coarser one counts.
SUMS = {
    **summed_in_16_bits("math/gemm_utils.cc, math/einsum.cc", "Einsum Gemm MatMul", "product"),
    **summed_in_16_bits("nn/conv2d_mm.cc, nn/grouped_conv.cc, nn/conv_backprop.cc", "Conv ConvTranspose", "product"),
    **summed_in_16_bits("nn/pool.cc", "AveragePool GlobalAveragePool", "pool"),
    **summed_in_16_bits("math/softmax.cc", "LogSoftmax Softmax", "softmax"),
}
ARITHMETIC = {
    **SUMS,
    **summed_in_16_bits("math/gemm_utils.cc", "Gemm", "product in fours"),
    **summed_in_16_bits("reduction/reduction_ops.cc", "ReduceMean"),
    **summed_in_16_bits("+quantization/matmul_nbits.cc", "ms.MatMulNBits", "quantised product"),
    **exact(
        "tensor/, controlflow/",
        """Cast CastLike Concat Constant DepthToSpace Expand Flatten Gather GatherElements GatherND Identity If Pad
        Reshape Resize Shape Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where""",
    ),
    **modelled("tensor/scatter_elements.cc, tensor/scatter_nd.cc", "ScatterElements ScatterND"),
    **exact(
        "math/binary_elementwise_ops.cc",
        "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul PRelu Pow Sub",
    ),
    **exact(
        "math/unary_elementwise_ops.cc",
        "Abs Ceil Clip Cos Exp Floor HardSwish Log Neg Reciprocal Relu Sin Sqrt",
    ),
    **modelled(
        "math/unary_elementwise_ops.cc",
        "Elu Gelu HardSigmoid LeakyRelu Mish Softplus Swish ms.BiasGelu ms.FastGelu ms.Gelu ms.QuickGelu",
    ),
    **modelled("math/unary_elementwise_ops.cc", "Sigmoid", "sigmoid"),
    **modelled("math/unary_elementwise_ops.h", "Tanh", "tanh"),
    **modelled("math/unary_elementwise_ops.h", "Erf", "erf"),
    **exact("reduction/reduction_ops.cc, math/top_k.cc", "ArgMax ArgMin ReduceMax ReduceMin TopK"),
    **exact("nn/pool.cc", "GlobalMaxPool MaxPool"),
    **exact("nn/layer_norm.cc", "LayerNormalization RMSNormalization SimplifiedLayerNormalization"),
    **exact("nn/batch_norm.cc, nn/lp_norm.cc", "BatchNormalization LpNormalization"),
    **modelled("nn/instance_norm.cc", "InstanceNormalization", "instance norm"),
    **modelled(
        "+bert/skip_layer_norm.cc", "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization", "skip norm"
    ),
    **exact("+bert/rotary_embedding.cc", "RotaryEmbedding ms.RotaryEmbedding"),
    **exact("quantization/quantize_linear.cc", "DequantizeLinear"),
    **exact("+quantization/gather_block_quantized.cc", "ms.GatherBlockQuantized"),
}

TARGET = Target(
    "webgpu",
    Provider(
        "webgpu",
        "WebGpuExecutionProvider",
        "onnxruntime-ep-webgpu",
        rank=40,
        libraries="a driver for Vulkan, Metal or Direct3D 12",
        plugin="onnxruntime_ep_webgpu",
    ),
    decomposes=True,
    keeps_fused=("com.microsoft.MatMulNBits", "com.microsoft.RotaryEmbedding"),
    least_opset=14,  # For a Reshape to an empty shape.
    raises_opset_for=("Clip", "DequantizeLinear", "HardSwish"),
    arithmetic=ARITHMETIC,
    hazards=HAZARDS
    | dict.fromkeys(
        ("Erf", "Tanh"), Hazard("its kernel subtracts a rounded number from 1, which loses small values", may_be_quiet)
    ),
    # One thread adds up a pool's window, whose terms mostly have one sign. 256 share a Softmax's row.
    longest_sums=dict.fromkeys(SUMS, math.inf) | {"AveragePool": 256, "GlobalAveragePool": 256, "Softmax": 8192},
    assumes_sizes=False,
    legalizations=("NaN guard", "missing op", "Einsum in pairs"),
    fusions=(
        "tied weight",
        "residual and norm",
        "bias and GELU",
        "SiLU",
        "hard swish",
        "4-bit weights",
        "16-bit weights",
    ),
    steps=("norm rows", "RMSNorm kernel", "skip epsilon", "constant work", "Gemm rows", "norm barrier", "cast order"),
    notices={
        "fp16": "The browser needs WebGPU's shader-f16 feature.",
        "bf16": "WebGPU has no bf16, so nothing is 16-bit. Use fp16.",
        **{
            name: f"On Vulkan, the provider's {name.rpartition('.')[2]} is wrong from 32 tokens, in the original too."
            for name in _ATTENTION
        },
    },
)
