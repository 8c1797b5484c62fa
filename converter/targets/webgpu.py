"""ONNX Runtime's WebGPU provider, which onnxruntime-web and transformers.js run in the browser.

Its shaders mostly compute in the type of their tensors, sums included. Its fused attention is wrong from 32 queries
on Vulkan, even in fp32, so none is made, and one of the input is written in plain ops.
"""

import math
from typing import TYPE_CHECKING

from .base import Hazard, Provider, Target, exact, modelled, summed_in_16_bits
from .cuda import HAZARDS, may_be_quiet

if TYPE_CHECKING:
    import onnx_ir as ir

_EXACT_INTEGERS = 2048  # In fp16.
_ATTENTION = ("com.microsoft.Attention", "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention")

# Sources are under onnxruntime/core/providers/webgpu, or with `+` under onnxruntime/contrib_ops/webgpu. The models
# follow the shaders that plugin 0.5.0 writes. Where the sizes choose between shaders, the coarser one counts.
SUMS = {
    **summed_in_16_bits("math/gemm_utils.cc, math/einsum.cc", "Einsum Gemm MatMul", "product"),
    **summed_in_16_bits("nn/conv2d_mm.cc, nn/grouped_conv.cc, nn/conv_backprop.cc", "Conv ConvTranspose", "product"),
    **summed_in_16_bits("nn/pool.cc", "AveragePool GlobalAveragePool", "pool"),
    **summed_in_16_bits("math/softmax.cc", "LogSoftmax Softmax", "softmax"),
}
# These can lose all the digits of a result, where CUDA's kernels lose none.
STEPWISE = {
    **modelled("math/unary_elementwise_ops.cc", "Sigmoid", "sigmoid"),
    **modelled("math/unary_elementwise_ops.h", "Tanh", "tanh"),
    **modelled("math/unary_elementwise_ops.h", "Erf", "erf"),
    **modelled("nn/layer_norm.cc", "LayerNormalization", "layer norm"),
    **modelled("nn/layer_norm.cc", "RMSNormalization SimplifiedLayerNormalization", "RMS norm"),
}
ARITHMETIC = {
    **SUMS,
    **STEPWISE,
    **summed_in_16_bits("math/gemm_utils.cc", "Gemm", "product in fours"),
    **summed_in_16_bits("reduction/reduction_ops.cc", "ReduceMean", "mean"),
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
    **modelled("math/unary_elementwise_ops.cc", "Elu HardSigmoid LeakyRelu Mish Softplus Swish ms.QuickGelu"),
    **modelled("math/unary_elementwise_ops.h, +bert/", "Gelu ms.BiasGelu ms.FastGelu ms.Gelu", "GELU"),
    **exact("reduction/reduction_ops.cc, math/top_k.cc", "ArgMax ArgMin ReduceMax ReduceMin TopK"),
    **exact("nn/pool.cc", "GlobalMaxPool MaxPool"),
    **exact("nn/batch_norm.cc, nn/lp_norm.cc", "BatchNormalization LpNormalization"),
    **modelled("nn/instance_norm.cc", "InstanceNormalization", "instance norm"),
    **modelled(
        "+bert/skip_layer_norm.cc", "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization", "skip norm"
    ),
    **exact("+bert/rotary_embedding.cc", "RotaryEmbedding ms.RotaryEmbedding"),
    **exact("quantization/quantize_linear.cc", "DequantizeLinear"),
    **exact("+quantization/gather_block_quantized.cc", "ms.GatherBlockQuantized"),
}


def _may_be_long(conv: "ir.Node") -> bool:
    """Whether a place in its result, with the padding or a kernel's length, can pass fp16's last exact integer."""
    result, weights = conv.outputs[0].shape, conv.inputs[1] and conv.inputs[1].shape
    if not result or not weights or not all(isinstance(each, int) for each in (*result[2:], *weights[2:])):
        return True
    reach = max(weights.numpy()[2:]) * max(conv.attributes.get_ints("dilations", [1]))
    longest = max(each for each in result[2:] if isinstance(each, int))
    return longest + reach + max(conv.attributes.get_ints("pads", [0])) > _EXACT_INTEGERS


# What any runtime may do that computes in the type of its tensors.
NARROW_INTEGERS = {
    "ConvTranspose": Hazard("its kernel may count places in fp16, which is wrong past 2048", _may_be_long, ("fp16",)),
    "DequantizeLinear": Hazard(
        "its kernel may cast the integers to fp16 before it scales them",
        lambda node: any(each and each.dtype and each.dtype.bitwidth > 8 for each in node.inputs[:1]),
        ("fp16",),
    ),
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
    for_transformers_js=True,
    decomposes=True,
    keeps_fused=("com.microsoft.MatMulNBits", "com.microsoft.RotaryEmbedding"),
    least_opset=17,  # That of LayerNormalization.
    raises_opset_for=("Clip", "DequantizeLinear", "HardSwish"),
    arithmetic=ARITHMETIC,
    hazards=HAZARDS
    | NARROW_INTEGERS
    | dict.fromkeys(
        ("Erf", "Tanh"), Hazard("its kernel subtracts a rounded number from 1, which loses small values", may_be_quiet)
    ),
    # One thread adds up a pool's window, whose terms mostly have one sign. 64 share a Softmax's row.
    longest_sums=dict.fromkeys(SUMS, math.inf) | {"AveragePool": 256, "GlobalAveragePool": 256, "Softmax": 8192},
    spares_cpu=True,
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
    steps=(
        "norm rows",
        "centred norms",
        "default epsilon",
        "RMSNorm kernel",
        "least epsilon",
        "accuracy level",
        "constant work",
        "Gemm rows",
        "Conv channels",
    ),
    notices={
        "fp16": "The browser needs WebGPU's shader-f16 feature.",
        "QuantizeLinear": "Quantised activations can be wrong on this provider, in the original too.",
        **{
            name: f"On Vulkan, the provider's {name.rpartition('.')[2]} is wrong from 32 tokens, in the original too."
            for name in _ATTENTION
        },
    },
)
