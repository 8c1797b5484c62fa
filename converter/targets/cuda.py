"""ONNX Runtime's CUDA provider, on every card from sm75 on."""

from dataclasses import replace
from typing import TYPE_CHECKING

from .base import (
    AttentionForm,
    BatchLimit,
    Hazard,
    Provider,
    Target,
    exact,
    has_extreme_factor,
    has_input,
    is_set,
    modelled,
)

if TYPE_CHECKING:
    import onnx_ir as ir

_PACKED, _SEPARATE = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
_GROUPED = "com.microsoft.GroupQueryAttention"
_HEAD_SINK = 11  # Its input. The bias comes just before.
_GRID_LIMIT = 65535  # Of a launch's second and third axes, on which these kernels put the batch.
_UNFUSED_CAUSAL = 8192  # The unfused kernel keeps a causal row in shared memory, which is full near 12,000 tokens.
_FAST_HEAD_SIZES = range(8, 257, 8)
_OFFSETS_LIMIT = 12287  # The TensorRT attention kernels keep an offset for each row in 48 KiB of shared memory.
_CONTRIB = AttentionForm(
    "",
    longest_causal=_UNFUSED_CAUSAL,
    fast_head_sizes=_FAST_HEAD_SIZES,
    needs_alignment=True,
    aligns_rows=True,
    builds_plans=True,
    unfused_types=("bf16",),
    # For the TensorRT kernels, +bert/bert_padding.cu makes two sequences of each row, split at its length.
    takes_lengths=False,
)


def _is_unmasked(node: "ir.Node") -> bool:
    has_offsets = has_input(node, 3 if node.op_type == "Attention" else 4)
    return not has_input(node, 5) and not has_offsets and not is_set("unidirectional")(node)


def _has_cpu_extras(grouped: "ir.Node") -> bool:
    """A GroupQueryAttention that returns its scores, or has a bias beside a sink."""
    has_sink = has_input(grouped, _HEAD_SINK) or grouped.attributes.get_int("smooth_softmax", 0) == 1
    return is_set("qk_output")(grouped) or (has_input(grouped, _HEAD_SINK - 1) and has_sink)


def _pads_unevenly(node: "ir.Node") -> bool:
    pads = list(node.attributes.get_ints("pads", ()))
    is_automatic = node.attributes.get_string("auto_pad", "").startswith("SAME")
    return is_automatic or pads[: len(pads) // 2] != pads[len(pads) // 2 :]


def _is_unusual_recurrence(node: "ir.Node", *activations: str) -> bool:
    """cuDNN has the usual activations alone, with no parameters and no clipping."""
    given = [name.lower() for name in node.attributes.get_strings("activations", activations)]
    has_extras = any(name in node.attributes for name in ("activation_alpha", "activation_beta", "clip"))
    return has_extras or given not in (list(activations), list(activations) * 2)


def _sums_one_operand(node: "ir.Node") -> bool:
    terms, arrow, result = node.attributes.get_string("equation", "").partition("->")
    return bool(arrow) and any(terms.count(each) == 1 and each not in result for each in filter(str.isalpha, terms))


def may_be_quiet(node: "ir.Node") -> bool:
    """Its error is that of a number near 1. That is harmless after a norm, and where 1 is added to the result.

    A large bias before it is not enough: a later norm takes the bias out, and magnifies the error on a dark image.
    """
    maker = node.inputs[0] and node.inputs[0].producer()
    if maker and maker.op_type in ("GroupNormalization", "InstanceNormalization", "LayerNormalization"):
        return False

    def adds_one(reader: "ir.Node") -> bool:
        constants = (each.const_value for each in reader.inputs if each is not None and reader.op_type == "Add")
        return any(each is not None and each.size == 1 and each.numpy() == 1 for each in constants)

    return node.outputs[0].is_graph_output() or not all(map(adds_one, node.outputs[0].consumers()))


# Sources are under onnxruntime/core/providers/cuda, or with `+` under onnxruntime/contrib_ops/cuda.
# Where releases differ, the coarser kernel counts.
ARITHMETIC = {
    **exact(
        "tensor/, generator/, controlflow/",
        """Cast CastLike CenterCropPad Compress Concat ConcatFromSequence Constant ConstantOfShape DepthToSpace Expand
        EyeLike Flatten Gather GatherElements GatherND Identity If IsInf IsNaN Loop NonZero OneHot Pad Reshape
        ReverseSequence Scan Scatter SequenceAt Shape Size Slice SpaceToDepth Split Squeeze TensorScatter Tile
        Transpose Trilu Unsqueeze Where ms.RemovePadding ms.RestorePadding ms.Trilu""",
    ),
    **exact("cu_inc/common.cuh", "Abs Ceil Cos Erf Exp Floor Log Neg Pow Reciprocal Round Sign Sin Sqrt"),
    **exact(
        "math/binary_elementwise_ops_impl.cu",
        "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul PRelu Sub",
    ),
    **modelled("math/variadic_elementwise_ops_impl.cu", "Sum"),
    **exact("math/clip_impl.cu, math/topk_impl.cu", "Clip TopK"),
    **exact("activation/activations_impl.cu", "HardSwish Relu Softsign Tanh"),
    **modelled(
        "activation/activations_impl.cu",
        "Elu HardSigmoid LeakyRelu Mish Selu Sigmoid Softplus Swish ThresholdedRelu",
    ),
    **modelled("+activation/activations_impl.cu", "ms.QuickGelu"),
    **modelled("cu_inc/common.cuh, tensor/gelu_approximate_impl.cu", "Gelu ms.BiasGelu ms.FastGelu ms.Gelu"),
    **modelled("nn/shrink_impl.cu", "Shrink"),
    **modelled("tensor/gather_elements_impl.cu, tensor/scatter_nd_impl.cu", "ScatterElements ScatterND"),
    **exact("tensor/resize_impl.cu", "Resize"),  # See the rule `flat_images` for its rounded weights.
    **modelled("tensor/upsample_impl.cu", "Upsample"),
    **exact("nn/dropout_impl.cu", "Dropout"),
    **exact("generator/random_impl.cu", "RandomNormal RandomNormalLike RandomUniform RandomUniformLike"),
    **modelled("shared_inc/fpgeneric.h, cuda_common.h", "MatMul"),
    **modelled("math/gemm.cc, math/matmul.cc", "Gemm ms.FusedMatMul ms.TransposeMatMul"),
    **modelled("math/einsum_utils/", "Einsum"),
    **modelled("nn/conv.cc, nn/conv_transpose.cc", "Conv ConvTranspose ms.NhwcConv"),
    **modelled("nn/deform_conv_impl.cu", "DeformConv"),
    **exact("nn/pool.cc, nn/avg_pool_impl.cu", "AveragePool GlobalAveragePool GlobalMaxPool MaxPool"),
    # See `wide_sums` for the axes over which a sum is made 16-bit.
    **exact("reduction/", "ArgMax ArgMin ReduceL2 ReduceMax ReduceMin ReduceSum"),
    **modelled("reduction/", "ReduceLogSum ReduceMean"),
    **modelled("rnn/cudnn_rnn_base.h", "GRU LSTM RNN"),
    **exact("math/softmax_impl.cu", "LogSoftmax Softmax ms.BiasSoftmax"),
    **exact("nn/layer_norm_impl.cu", "LayerNormalization RMSNormalization SimplifiedLayerNormalization"),
    **exact("nn/batch_norm.cc, nn/lp_norm_impl.cu", "BatchNormalization LpNormalization"),
    **exact("the op's function body, which casts to fp32", "GroupNormalization"),
    **modelled("nn/instance_norm_impl.cu", "InstanceNormalization"),
    **exact("+bert/skip_layer_norm_impl.cu", "ms.SkipLayerNormalization ms.SkipSimplifiedLayerNormalization"),
    **modelled("+bert/embed_layer_norm_impl.cu", "ms.EmbedLayerNormalization"),
    **modelled("+diffusion/", "ms.BiasAdd ms.BiasSplitGelu ms.GroupNorm ms.SkipGroupNorm"),
    **modelled("the op's schema", "ms.SwiGLU"),
    **exact("llm/rotary_embedding_impl.cu", "RotaryEmbedding ms.RotaryEmbedding"),
    **exact("+bert/flash_attention/, +bert/cutlass_fmha/", "Attention ms.GroupQueryAttention"),
    **modelled("+bert/attention_impl.cu", "ms.Attention ms.MultiHeadAttention"),
    **exact("tensor/quantize_linear.cu", "DequantizeLinear ms.DequantizeLinear"),
    **exact("+quantization/gather_block_quantized.cu", "ms.GatherBlockQuantized"),
    **exact("+quantization/matmul_bnb4.cu", "ms.MatMulBnb4"),
    **modelled("+quantization/matmul_4bits.cu", "ms.MatMulNBits"),
}
# For a runtime whose kernels were not read. They are taken to be as coarse as CUDA's.
ASSUMED_ARITHMETIC = {
    **ARITHMETIC,
    **exact("the standard: one operation", "Acosh Asinh Atan Cosh Hardmax MaxUnpool Sinh Unique"),
    **modelled("the standard's definition", "Celu Mean"),
}
HAZARDS = {
    **dict.fromkeys(
        ("Celu", "Elu", "Selu"),
        Hazard("its kernel rounds exp(x) before it subtracts 1, which loses small values", may_be_quiet),
    ),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), Hazard("its kernel rounds the state at each step, so a slow one stops")),
    **dict.fromkeys(
        ("ScatterElements", "ScatterND"),
        Hazard(
            "with a reduction, a GPU rounds after each update, and the CPU provider has no 16-bit kernel",
            lambda node: node.attributes.get_string("reduction", "none") != "none",
        ),
    ),
    **dict.fromkeys(
        ("Gemm", "com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul"),
        Hazard("its kernel rounds alpha and beta, and fp16 does not hold them", has_extreme_factor, ("fp16",)),
    ),
    "Einsum": Hazard("its kernel sums an axis of one operand with atomic additions in 16 bits", _sums_one_operand),
}
CANONICALIZATIONS = (
    *("norm over any axes", "unit length", "guarded division", "Mish"),
    *("sum over its count", "root of squares", "norm's scale into a layer"),
)
# The last steps that keep the runtime's own rewrites, when it loads a model, from spoiling it.
AGAINST_REWRITES = ("odd GELU", "kernel barrier", "factor barrier")

TARGET = Target(
    "cuda",
    Provider(
        "cuda",
        "CUDAExecutionProvider",
        "onnxruntime-gpu",
        rank=0,
        extras="[cuda,cudnn]",
        libraries="CUDA and cuDNN (`pip install 'onnxruntime-gpu[cuda,cudnn]'`)",
        preloads=True,
        takes_gpu_tensors=True,
        has_graphs=True,
        channels_last={"prefer_nhwc": 1},
        without_tf32={"use_tf32": 0},
    ),
    raises_opset_for=("Clip", "DequantizeLinear", "HardSwish"),
    canonicalizations=CANONICALIZATIONS,
    arithmetic=ARITHMETIC,
    hazards=HAZARDS
    | {
        _GROUPED: Hazard(
            "its memory-efficient kernel, which a T4 uses, ignores the sinks",
            lambda node: has_input(node, _HEAD_SINK),
            is_only_for_fp32=True,
        )
    },
    # Over the first axes it adds 16-bit partial sums, and over the last it stores a mean's sum before it divides.
    wide_sums={"ReduceSum": ("middle", "last"), "ReduceMean": ("middle",), "ReduceL2": ("first", "middle", "last")},
    legalizations=("pooled mean", "channel mean", "Einsum in pairs", "lowest mask"),
    fusions=(
        "flattened Gemm",
        "rotary embedding",
        "flat rotary embedding",
        "tied weight",
        "shared cache",
        "narrow mask",
        "attention",
        "attention at any size",
        "sliding window",
        "head order",
        "row order",
        "residual and norm",
        "bias and gated GELU",
        "bias and GELU",
        "SiLU",
        "hard swish",
        "shared bias",
        "GroupNorm",
        "bias before a norm",
        "adaptive instance norm",
        "BatchNorm as arithmetic",
        "channels last",
        "residual and GroupNorm",
        "bias and residual",
        "sibling layers",
        "gated feed-forward",
        "4-bit weights",
        "8-bit weights",
        "padded matrix",
        "bias into its matrix",
        "inverse root",
        "sizes on the device",
    ),
    attention=(
        replace(_CONTRIB, op=_PACKED),
        replace(
            _CONTRIB,
            op=_SEPARATE,
            # Past one block of threads, the unfused kernel's transpose reads a bias that is not there. bf16 sets this.
            flat_widths=(2048, 1024),
            # The TensorRT cross-attention kernel has a scale of its own, and no test of the head size's alignment.
            flat_reads_scale=False,
        ),
        AttentionForm("Attention", needs_alignment=True, raises_opset_to=23, zeroes_empty_rows=True),
    ),
    steps=("norm rows", "constant work", "gate sizes", *AGAINST_REWRITES),
    refuses={
        "ArgMax": is_set("select_last_index"),
        "ArgMin": is_set("select_last_index"),
        "ConvTranspose": _pads_unevenly,
        "GRU": lambda node: not is_set("linear_before_reset")(node) or _is_unusual_recurrence(node, "sigmoid", "tanh"),
        "LSTM": lambda node: (
            has_input(node, 7)
            or is_set("input_forget")(node)
            or _is_unusual_recurrence(node, "sigmoid", "tanh", "tanh")
        ),
        "RNN": lambda node: _is_unusual_recurrence(node, "tanh"),
        _GROUPED: _has_cpu_extras,
    },
    batch_limits=(
        BatchLimit(_PACKED, _GRID_LIMIT),
        BatchLimit(_SEPARATE, _GRID_LIMIT),
        BatchLimit("Attention", _GRID_LIMIT),
        BatchLimit(_GROUPED, _GRID_LIMIT),
        BatchLimit("com.microsoft.RotaryEmbedding", _GRID_LIMIT),
        BatchLimit("com.microsoft.GroupNorm", _GRID_LIMIT),
        BatchLimit("com.microsoft.SkipGroupNorm", _GRID_LIMIT),
        BatchLimit(_PACKED, _OFFSETS_LIMIT, _is_unmasked, below_sm=90),
        BatchLimit(_SEPARATE, _OFFSETS_LIMIT, _is_unmasked, below_sm=80),
    ),
    oldest_runtime={
        # Before 1.27 they compute in 16 bits.
        "com.microsoft.SkipLayerNormalization": "1.27",
        "com.microsoft.SkipSimplifiedLayerNormalization": "1.27",
        # Earlier releases differ on its sliding window, or pick a kernel that fails on sm120.
        _GROUPED: "1.32",
        "com.microsoft.SwiGLU": "1.32",
        # Earlier releases have no kernel for it, or run a masked one unfused.
        "Attention": "1.32",
        # Earlier releases may leave these to the CPU, at an opset to which the conversion has raised the model.
        **dict.fromkeys(("AveragePool-19", "Pad-19", "Resize-19"), "1.32"),
        "LpNormalization": "1.32",  # Earlier releases may leave it to the CPU.
        # A bf16 node with no kernel fails the whole session, and most of those kernels are recent.
        "bf16": "1.32",
    },
    notices={
        "bf16": "bf16 needs a card of sm80 or later, such as an A100 or an L4. For a T4, use fp16.",
        "tf32": "Some fp32 products need all their digits. Outside Session, set the provider option use_tf32 to 0.",
    },
)
