"""What is known of each op, whatever the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ..graph.nodes import op, walk

# From a node and the shape of each input, by position, to those of its results. None is a shape that is not known.
ShapeRule = Callable[[ir.Node, Sequence[Any]], list[Any]]


def _like_data(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    return [inputs[0]]


def _with_sum(place: int) -> ShapeRule:
    """For an op that may also return the sum that it normalises."""
    return lambda node, inputs: [inputs[0], *[None] * (place - 1), inputs[0]]


def _with_width(width: Callable[[ir.Node, Sequence[Any]], Any]) -> ShapeRule:
    """For an op that changes the last axis alone."""
    return lambda node, inputs: [inputs[0] and (*inputs[0][:-1], width(node, inputs))]


def _last(dims: Any, parts: int = 1) -> int | None:
    return dims[-1] // parts if dims and isinstance(dims[-1], int) and parts > 0 else None


def _packed_width(node: ir.Node, inputs: Sequence[Any]) -> Any:
    widths = node.attributes.get_ints("qkv_hidden_sizes")
    return widths[-1] if widths else _last(inputs[1], 3)


def _grouped_width(node: ir.Node, inputs: Sequence[Any]) -> Any:
    if any(node.inputs[1:2]):
        return inputs[0][-1]
    heads, kv_heads = (node.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads"))
    return (depth := _last(inputs[0], heads + 2 * kv_heads)) and depth * heads


def _gated_width(node: ir.Node, inputs: Sequence[Any]) -> Any:
    return inputs[0][-1] if any(node.inputs[1:2]) else _last(inputs[0], 2)


def _separate_heads(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """Q and V have three axes, V may have its heads before its tokens, and a packed Q or K has five."""
    q, k, v = (list(dims or ()) for dims in inputs[:3])
    packed = next((dims for dims in (q, k) if len(dims) == 5), None)
    width = packed[2] * packed[4] if packed else v[1] * v[3] if len(v) == 4 else v[-1] if v else None
    return [(*q[:2], width) if len(q) > 2 else None]


def _embedded(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    dims = inputs[0] and (*inputs[0], _last(inputs[2]))
    return [dims, inputs[0] and inputs[0][:1], dims]


def _gathered_blocks(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """A table of bytes holds several numbers in each, along its last axis."""
    table, indices, data = inputs[0], inputs[1], node.inputs[0]
    if not table or indices is None or data is None:
        return [None]
    axis, bits = node.attributes.get_int("gather_axis", 0) % len(table), node.attributes.get_int("bits", 4)
    table = (*table[:-1], table[-1] * (8 // max(bits, 1) if data.dtype == ir.DataType.UINT8 else 1))
    return [(*table[:axis], *indices, *table[axis + 1 :])]


@dataclass(frozen=True)
class Fused:
    """One of ONNX Runtime's own ops, of which onnx knows nothing. Its work depends on its inputs' shapes alone."""

    shapes: ShapeRule | None = _like_data
    is_heavy: bool = False
    is_norm: bool = False
    bias_input: int | None = None
    """The input that is added to the attention scores."""
    runs_on_cpu: bool = True
    """If not, `runtime/plain.py` spells it out for the emulation."""


FUSED = {
    "com.microsoft.Attention": Fused(_with_width(_packed_width), is_heavy=True, bias_input=5),
    "com.microsoft.BiasAdd": Fused(runs_on_cpu=False),
    "com.microsoft.BiasGelu": Fused(),
    "com.microsoft.BiasSoftmax": Fused(),
    "com.microsoft.BiasSplitGelu": Fused(_with_width(lambda node, inputs: _last(inputs[0], 2)), runs_on_cpu=False),
    "com.microsoft.EmbedLayerNormalization": Fused(_embedded),
    "com.microsoft.FastGelu": Fused(),
    "com.microsoft.FusedMatMul": Fused(None, is_heavy=True),
    "com.microsoft.GatherBlockQuantized": Fused(_gathered_blocks),
    "com.microsoft.Gelu": Fused(),
    "com.microsoft.GroupNorm": Fused(runs_on_cpu=False),
    "com.microsoft.GroupQueryAttention": Fused(_with_width(_grouped_width), is_heavy=True),
    "com.microsoft.MatMulNBits": Fused(_with_width(lambda node, inputs: node.attributes.get_int("N")), is_heavy=True),
    "com.microsoft.MultiHeadAttention": Fused(_separate_heads, is_heavy=True, bias_input=5),
    "com.microsoft.NhwcConv": Fused(None, is_heavy=True, runs_on_cpu=False),
    "com.microsoft.QuickGelu": Fused(),
    "com.microsoft.RotaryEmbedding": Fused(),
    "com.microsoft.SkipGroupNorm": Fused(_with_sum(1), runs_on_cpu=False),
    "com.microsoft.SkipLayerNormalization": Fused(_with_sum(3), is_norm=True),
    "com.microsoft.SkipSimplifiedLayerNormalization": Fused(_with_sum(3), is_norm=True),
    "com.microsoft.SwiGLU": Fused(_with_width(_gated_width), runs_on_cpu=False),
    "SimplifiedLayerNormalization": Fused(is_norm=True),
}

# fmt: off
HEAVY = frozenset({
    "Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN",
    *(name for name, each in FUSED.items() if each.is_heavy),
})
NORMS = frozenset({
    "GroupNormalization", "InstanceNormalization", "LayerNormalization", "RMSNormalization",
    *(name for name, each in FUSED.items() if each.is_norm),
})
RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# These only move or select values, so rounding or scaling may come before or after them.
MOVEMENT = frozenset({
    *RESHAPES, "Compress", "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Pad",
    "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Tile", "Transpose", "Trilu", "Where",
})
# Each element of the result follows from that of the first input.
ELEMENTWISE = frozenset({
    "Abs", "Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Neg", "Relu",
    "Selu", "Sigmoid", "Softplus", "Tanh", "com.microsoft.Gelu", "com.microsoft.QuickGelu",
})
RANDOM = frozenset({
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})
# fmt: on
DEQUANTISERS = frozenset({"DequantizeLinear", "com.microsoft.DequantizeLinear"})
# For each attention op: the inputs that are a past, and the output that each comes out at.
CACHE_SLOTS = {
    "Attention": {4: 1, 5: 2},
    "com.microsoft.Attention": {4: 1},
    "com.microsoft.GroupQueryAttention": {3: 1, 4: 2},
    "com.microsoft.MultiHeadAttention": {6: 1, 7: 2},
}
BIAS_INPUT = {"Attention": 3} | {name: each.bias_input for name, each in FUSED.items() if each.bias_input}


def has_disputed_size(name: str, attributes: dict[str, Any]) -> bool:
    """Whether onnx's inference and a runtime may disagree on the size of a pool's result, for some size of its input.

    With `ceil_mode`, runtimes drop a last window that starts in the padding, and onnx counts it. With `auto_pad`, they
    differ on `ceil_mode` and on dilations.
    """
    if name not in ("AveragePool", "LpPool", "MaxPool"):
        return False
    kernel, is_ceiled = attributes.get("kernel_shape", ()), attributes.get("ceil_mode", 0)
    strides, dilations = (attributes.get(each) or [1] * len(kernel) for each in ("strides", "dilations"))
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return bool(is_ceiled) or any(each != 1 for each in dilations)
    ends = (attributes.get("pads") or [0] * 2 * len(kernel))[len(kernel) :]
    windows = zip(kernel, strides, dilations, ends, strict=False)
    return bool(is_ceiled) and any(end + stride > (size - 1) * step + 1 for size, stride, step, end in windows)


def without_cpu_kernel(model: ir.Model) -> list[ir.Node]:
    """The fused ops that only a GPU runs."""
    return [node for node in walk(model.graph) if op(node) in FUSED and not FUSED[op(node)].runs_on_cpu]
