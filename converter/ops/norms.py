"""LayerNorm, RMSNorm and GroupNorm, with the residual or the embeddings that come before."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import FLOAT, INT32, INT64, TO_FIRST, TO_LAST
from .activations import swish
from .base import Decomposer, Decomposition, ShapeRule, define, last_size

_SUMS_ERROR = 2**-20  # Of GroupNorm's fp32 sums, whose order differs from run to run. The unlucky sign is taken.


def _norm(g: Decomposer, name: str, x: ir.Value, *parameters: ir.Value | None, axis: int = -1) -> ir.Value:
    if any(each is not None and each.dtype != g.dtype for each in (x, *parameters)):
        raise NearMiss("its inputs differ in type")
    return g.composite(name, x, *parameters, axis=axis, epsilon=g.setting("epsilon"))


def _plain(name: str) -> Decomposition:
    def decompose(g: Decomposer) -> list[ir.Value]:
        axis = g.setting("axis")
        return [_norm(g, name, *g.inputs(3), axis=axis if axis < 0 else axis - len(g.dims(g.x)))]

    return decompose


def _skip(name: str, parameter_count: int) -> Decomposition:
    def decompose(g: Decomposer) -> list[ir.Value | None]:
        x, skip, *parameters, bias = g.inputs(3 + parameter_count)
        total = g.plus(x, bias, skip)
        return [_norm(g, name, total, *parameters), None, None, total]

    return decompose


def _embedding(g: Decomposer) -> list[ir.Value | None]:
    ids, segments, words, places, kinds, scale, shift, mask, positions = g.inputs(9)
    g.require_opset(11)
    positions = positions or g.add("Range", 0, g.size(ids, 1), 1)
    tables = ((words, ids), (places, positions), (kinds, segments))
    total = g.plus(*(g.add("Gather", table, rows) for table, rows in tables if rows is not None))
    lengths = None if g.stores is None else g.add("Expand", g.constant(0, INT32), g.size(ids, [0]))
    if mask is not None:
        is_real = g.add("Equal", g.cast(mask, INT64), 1)
        lengths = g.add("ReduceSum", g.cast(is_real, INT32), axes=[1], keepdims=0)
    if g.stores is None:
        return [_norm(g, "LayerNormalization", total, scale, shift), lengths, total]
    # The kernel stores each term of the mean and of the mean square, and takes the variance from their sums.
    shares = g.stored(g.add("Div", total, g.cast(g.size(words, 1), FLOAT)))
    terms = shares, g.stored(g.add("Mul", shares, total))
    mean, square = (g.stored(g.add("ReduceSum", each, axes=[-1])) for each in terms)
    variance = g.add("Add", g.stored(g.add("Sub", square, g.add("Mul", mean, mean))), g.rounded(g.setting("epsilon")))
    normed = g.add("Div", g.stored(g.add("Sub", total, mean)), g.stored(g.add("Sqrt", variance)))
    return [g.add("Add", g.add("Mul", normed, scale), shift), lengths, total]


def _group_norm_kernel(g: Decomposer) -> list[ir.Value]:
    """It takes the variance as the mean square less the squared mean, which may be negative."""
    x, gamma, beta, skip, bias = g.inputs(5)
    is_last = g.setting("channels_last")
    if not is_last:
        x = g.add("Transpose", x, perm=TO_LAST)
    if skip is not None:
        # Whether it has two axes or four, it is one row of channels for each pixel or for all.
        rows = g.add("Concat", [0, -1], g.size(x, [3]), axis=0)
        x = g.add("Reshape", g.plus(g.add("Reshape", x, rows), bias, g.add("Reshape", skip, rows)), g.add("Shape", x))
    grouped = g.add("Reshape", x, [0, 0, 0, g.setting("groups"), -1])

    def mean(value: ir.Value) -> ir.Value:
        for axis in (1, 2, 4):  # In steps, as a GPU does: one long sum would lose more digits.
            value = g.add("ReduceMean", value, axes=[axis])
        return value

    centre = mean(grouped)
    square = g.times(mean(g.add("Mul", grouped, grouped)), 1 if g.stores is None else 1 - _SUMS_ERROR)
    root = g.add("Sqrt", g.add("Add", g.add("Sub", square, g.add("Mul", centre, centre)), g.setting("epsilon")))
    normed = g.add("Reshape", g.add("Div", g.add("Sub", grouped, centre), root), g.add("Shape", x))
    result = g.add("Add", g.add("Mul", normed, gamma), beta)
    if g.setting("activation"):
        result = swish(g, result)
    return [each if is_last else g.add("Transpose", each, perm=TO_FIRST) for each in (result, x)]


def _with_sum(place: int) -> ShapeRule:
    """For an op that may also return the sum that it normalises."""
    return lambda node, inputs: [inputs[0], *[None] * (place - 1), inputs[0]]


def _embedding_shapes(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    dims = inputs[0] and (*inputs[0], last_size(inputs[2]))
    return [dims, inputs[0] and inputs[0][:1], dims]


# Before opset 17, this is one of ONNX Runtime's own.
LAYER_NORM = define("LayerNormalization", is_fused=False, decompose=_plain("LayerNormalization"), is_norm=True)
SIMPLIFIED_NORM = define("SimplifiedLayerNormalization", decompose=_plain("RMSNormalization"), is_norm=True)
EMBED_LAYER_NORM = define(
    "com.microsoft.EmbedLayerNormalization", shapes=_embedding_shapes, decompose=_embedding, emulate=_embedding
)
SKIP_LAYER_NORM = define(
    "com.microsoft.SkipLayerNormalization", shapes=_with_sum(3), decompose=_skip("LayerNormalization", 2), is_norm=True
)
SKIP_RMS_NORM = define(
    "com.microsoft.SkipSimplifiedLayerNormalization",
    shapes=_with_sum(3),
    decompose=_skip("RMSNormalization", 1),
    is_norm=True,
)
GROUP_NORM = define("com.microsoft.GroupNorm", emulate=_group_norm_kernel, runs_on_cpu=False)
SKIP_GROUP_NORM = define(
    "com.microsoft.SkipGroupNorm", shapes=_with_sum(1), emulate=_group_norm_kernel, runs_on_cpu=False
)
