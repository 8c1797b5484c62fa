"""Attention and rotary embeddings. Their decompositions work on tensors of [batch, heads, tokens, head size].

The standard Attention has one too: TensorRT builds that op only at the types and head sizes of its own kernels.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import BOOL, INT32, INT64, attribute, op, weight
from .attention_kernels import packed_kernel, separate_kernel
from .base import END, Decomposer, define, last_size, with_width

WINDOW_SIZES = ("left_window_size", "right_window_size")
_SWAP = [0, 2, 1, 3]
_FILTER = -10000.0  # What ONNX Runtime adds to a masked score, unless it is told another.


def is_windowed(node: ir.Node) -> bool:
    """Whether a standard Attention hides keys by their distance, as it can from opset 25. A size of 0 is a window."""
    return any(attribute(node, name, -1) >= 0 for name in WINDOW_SIZES)


def _split(g: Decomposer, value: ir.Value, heads: int, width: int) -> ir.Value:
    return g.add("Transpose", g.add("Reshape", value, [0, 0, heads, width // heads]), perm=_SWAP)


def _join(g: Decomposer, value: ir.Value, width: int) -> ir.Value:
    return g.add("Reshape", g.add("Transpose", value, perm=_SWAP), [0, 0, width])


def _after(g: Decomposer, past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else g.add("Concat", past, new, axis=2)


def _lift(g: Decomposer, value: ir.Value, *axes: int) -> ir.Value:
    return g.add("Unsqueeze", value, axes=list(axes))


def _count(g: Decomposer, size: ir.Value) -> ir.Value:
    return g.add("Range", 0, size, 1)


def _is_seen(g: Decomposer, q: ir.Value, k: ir.Value, past: ir.Value | None) -> ir.Value:
    """Of [rows, keys]: each row sees the past, and the new keys up to its own."""
    rows = g.plus(_count(g, g.size(q, 2)), past and g.size(past, 2))
    return g.add("Not", g.add("Greater", _count(g, g.size(k, 2)), _lift(g, rows, 1)))


def _probabilities(
    g: Decomposer, q: ir.Value, k: ir.Value, head_size: int, bias: ir.Value | None, seen: ir.Value | None = None
) -> ir.Value:
    scaled = g.add("Mul", q, g.setting("scale") or head_size**-0.5)
    scores = g.add("MatMul", scaled, g.add("Transpose", k, perm=[0, 1, 3, 2]))
    scores = g.plus(scores, bias)
    return g.add("Softmax", scores if seen is None else g.add("Where", seen, scores, -np.inf), axis=-1)


def _has_any(g: Decomposer, keeps: ir.Value) -> ir.Value:
    return g.cast(g.add("ReduceMax", g.cast(keeps, INT32), axes=[-1]), BOOL)


def _padding(g: Decomposer, mask: ir.Value, k: ir.Value) -> ir.Value:
    """From the bounds of each row of the batch, or from a number for each key, or for each query and key."""
    dims = g.dims(mask, 1, 2, 3)
    if len(dims) > 1:
        keeps = g.add("Greater", _lift(g, mask, *range(1, 5 - len(dims))), 0)
        if op(g.node) == PACKED_ATTENTION and len(dims) == 2 and _may_be_one_column(g, mask):
            keeps = g.add("Or", keeps, g.add("Equal", g.size(mask, 1), 1))
    elif dims[0] == g.dims(g.x)[0] or op(mask.producer()) == "ReduceSum":
        keeps = g.add("Less", _count(g, g.size(k, 2)), _lift(g, g.cast(mask, INT64), 1, 2, 3))
    else:
        keeps = _within(g, g.cast(mask, INT64), k)
    return g.add("Where", keeps, 0, g.setting("mask_filter_value", _FILTER))


def _may_be_one_column(g: Decomposer, mask: ir.Value) -> bool:
    """For several keys. The runtime then skips the mask. An axis that is named like another input's is as long."""
    if isinstance(size := g.dims(mask)[1], int) or size == g.dims(g.x)[1]:
        return False
    name = str(mask.shape[1]) if mask.shape else "None"
    return name == "None" or sum(name in map(str, each.shape or ()) for each in g.editor.model.graph.inputs) < 2


def _within(g: Decomposer, bounds: ir.Value, k: ir.Value) -> ir.Value:
    """`bounds` has where each row's keys end. If it is twice as long as the batch, where they start comes next."""
    batch, places = g.size(k, 0), _count(g, g.size(k, 2))
    rows, has_starts = _count(g, batch), g.add("Equal", g.size(bounds, 0), g.add("Add", batch, batch))
    later = g.add("Gather", g.add("Concat", bounds, bounds, axis=0), g.add("Add", rows, batch))
    starts, ends = g.add("Mul", later, g.cast(has_starts, INT64)), g.add("Gather", bounds, rows)
    is_early, is_in_time = (g.add("Less", places, _lift(g, each, 1, 2, 3)) for each in (starts, ends))
    return g.add("And", g.add("Not", is_early), is_in_time)


def _runtime_bias(
    g: Decomposer, q: ir.Value, k: ir.Value, past: ir.Value | None, mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value | None:
    seen = _is_seen(g, q, k, past) if g.setting("unidirectional") else None
    is_ignored = mask is not None and op(g.node) == PACKED_ATTENTION and g.dims(mask, 1, 2, 3)[1:] == (1,)
    padding = None if mask is None or is_ignored else _padding(g, mask, k)  # It skips a mask of [batch, 1].
    if seen is not None:
        lowest = float(g.dtype.min)
        padding = g.add("Where", seen, padding or 0, lowest)
    return g.plus(padding, bias) if padding else bias


def _weight_columns(g: Decomposer, value: ir.Value, start: int, end: int) -> ir.Value:
    """A weight's columns stay a weight, which can be rescaled and stored in 16 bits."""
    if (tensor := weight(value)) is None:
        return g.columns(value, start, end)
    shape = (*tensor.shape.numpy()[:-1], end - start)
    return g.editor.derive(
        lambda whole: np.ascontiguousarray(whole[..., start:end]), [value], f"{value.name}_part", shape=shape
    )


def _packed(g: Decomposer) -> list[ir.Value]:
    g.refuse("do_rotary", "past_present_share_buffer")
    x, weights, offsets, mask, past, bias = g.inputs(6)
    heads, widths = g.setting("num_heads"), g.setting("qkv_hidden_sizes") or [g.width(weights) // 3] * 3

    def projected(start: int, end: int) -> ir.Value:
        product = g.add("MatMul", x, _weight_columns(g, weights, start, end))
        return _split(g, g.plus(product, offsets and _weight_columns(g, offsets, start, end)), heads, end - start)

    q, k, v = (projected(*span) for span in pairwise([0, *accumulate(widths)]))
    past_k, past_v = (past and g.add("Gather", past, index) for index in (0, 1))
    k, v = _after(g, past_k, k), _after(g, past_v, v)
    p = _probabilities(g, q, k, widths[0] // heads, _runtime_bias(g, q, k, past_k, mask, bias))
    return [_join(g, g.add("MatMul", p, v), widths[2]), g.add("Concat", _lift(g, k, 0), _lift(g, v, 0), axis=0)]


def _separate(g: Decomposer) -> list[ir.Value]:
    *tensors, offsets, mask, bias, past_k, past_v = g.inputs(8)
    if None in tensors:
        raise NearMiss("its Q, K and V are packed")
    heads, ranks = g.setting("num_heads"), [len(g.dims(value, 3, 4)) for value in tensors]
    widths = [g.width(value) * (heads if rank == 4 else 1) for value, rank in zip(tensors, ranks, strict=True)]
    q, k, v = (
        value if rank == 4 else _split(g, g.plus(value, offsets and _weight_columns(g, offsets, *span)), heads, width)
        for value, rank, width, span in zip(tensors, ranks, widths, pairwise([0, *accumulate(widths)]), strict=True)
    )
    if g.setting("unidirectional") and g.dims(tensors[0])[1] != g.dims(tensors[1])[-2]:
        raise NearMiss("it is causal, and may have other keys than queries")
    if past_k is not None and len(g.node.outputs) < 3:
        raise NearMiss("it has a past and no present")
    k, v = _after(g, past_k, k), _after(g, past_v, v)
    p = _probabilities(g, q, k, widths[0] // heads, _runtime_bias(g, q, k, past_k, mask, bias))
    return [_join(g, g.add("MatMul", p, v), widths[2]), k, v]


def _standard(g: Decomposer) -> list[ir.Value]:
    g.refuse("softcap")
    if is_windowed(g.node):
        raise NearMiss("it has a window")
    *tensors, mask, past_k, past_v = g.inputs(6)
    is_flat = len(g.dims(g.x, 3, 4)) == 3
    stated = [g.setting(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    heads: list[Any] = stated if is_flat else [g.dims(value, 4)[1] for value in tensors]
    if not all(isinstance(each, int) for each in heads) or any(value.dtype != g.dtype for value in tensors):
        raise NearMiss("its heads are not fixed, or differ in type")
    sizes = [g.width(value) // (count if is_flat else 1) for value, count in zip(tensors, heads, strict=True)]
    q, k, v = (_split(g, *each, g.width(each[0])) if is_flat else each[0] for each in zip(tensors, heads, strict=True))
    k, v = _after(g, past_k, k), _after(g, past_v, v)

    def repeated(value: ir.Value, size: int) -> ir.Value:
        if heads[0] == heads[1]:
            return value
        copies = g.add("Expand", _lift(g, value, 2), [1, 1, heads[0] // heads[1], 1, 1])
        return g.add("Reshape", copies, [0, heads[0], -1, size])

    bias, seen, live = _standard_bias(g, q, k, past_k, mask)
    result = g.add("MatMul", _probabilities(g, q, repeated(k, sizes[1]), sizes[0], bias, seen), repeated(v, sizes[2]))
    if live is not None and g.has_empty_rows:
        result = g.add("Where", live, result, 0)
    return [_join(g, result, heads[0] * sizes[2]) if is_flat else result, k, v]


def _standard_bias(
    g: Decomposer, q: ir.Value, k: ir.Value, past: ir.Value | None, mask: ir.Value | None
) -> tuple[ir.Value | None, ir.Value | None, ir.Value | None]:
    """The bias, the causal mask if that is apart, and which rows see any key. The op gives zeros for the others.

    ONNX Runtime, unlike the standard, takes the lowest float for a mask too.
    """
    seen = _is_seen(g, q, k, past) if g.setting("is_causal") else None
    lowest = float(g.dtype.min)
    if mask is None:
        return seen and g.add("Where", seen, 0, lowest), None, None
    if mask.dtype not in (BOOL, g.dtype):
        raise NearMiss("its mask is of integers")
    # From opset 24 a mask may be shorter than the keys. Broadcasting would take one of length 1 for all of them.
    length, keys = g.dims(mask)[-1], g.dims(g.inputs(6)[1])[-2]
    if g.opset >= 24 and (past is not None or length != keys):
        missing = g.add("Sub", g.size(k, 2), g.size(mask, -1))
        before = [0] * (2 * len(g.dims(mask)) - 1)
        pads = g.add("Concat", before, _lift(g, missing, 0), axis=0)
        mask = g.add("Pad", mask, pads, None if mask.dtype == BOOL else -np.inf)
    keeps = mask if mask.dtype == BOOL else g.add("Greater", mask, lowest)
    both = keeps if seen is None else g.add("And", keeps, seen)
    live = _has_any(g, both)
    if mask.dtype != BOOL and g.has_empty_rows:  # In one bias, 16 bits would not tell a later key from a masked one.
        return g.add("Where", keeps, mask, lowest), seen, live
    return g.add("Where", both, 0 if mask.dtype == BOOL else mask, lowest), None, live


def _rotary(g: Decomposer) -> list[ir.Value]:
    g.refuse("is_packed_batching")
    x, positions, *tables = g.inputs(4)
    half, width, is_flat = g.width(tables[0]), g.width(x), len(g.dims(x, 3, 4)) == 3
    heads = g.setting("num_heads") or width // (2 * half)
    size = width // heads if is_flat else width
    if (g.setting("rotary_embedding_dim") or size) != 2 * half or g.setting("scale", 1) != 1:
        raise NearMiss("it has a scale, or tables that are wider than it rotates")
    x = _split(g, x, heads, width) if is_flat else x
    if len(g.dims(positions, 0, 1, 2)) < 2:  # The first position.
        positions = _lift(g, g.add("Add", _count(g, g.size(x, 2)), positions), 0)
    cos, sin = (_lift(g, g.add("Gather", table, positions), 1) for table in tables)
    is_interleaved = g.setting("interleaved")
    spans = ((0, 2 * half, 2), (1, 2 * half, 2)) if is_interleaved else ((0, half, 1), (half, 2 * half, 1))
    a, b = (g.columns(x, *span) for span in spans)
    pair = [
        g.add("Sub", g.add("Mul", a, cos), g.add("Mul", b, sin)),
        g.add("Add", g.add("Mul", b, cos), g.add("Mul", a, sin)),
    ]
    if is_interleaved:
        pair = [g.add("Reshape", g.add("Concat", *(_lift(g, each, 4) for each in pair), axis=4), [0, 0, 0, 2 * half])]
    result = g.add("Concat", *pair, *([g.columns(x, 2 * half, END)] if size > 2 * half else []), axis=3)
    return [_join(g, result, width) if is_flat else result]


def _packed_width(node: ir.Node, inputs: Sequence[Any]) -> Any:
    widths = node.attributes.get_ints("qkv_hidden_sizes")
    return widths[-1] if widths else last_size(inputs[1], 3)


def _grouped_width(node: ir.Node, inputs: Sequence[Any]) -> Any:
    if any(node.inputs[1:2]):
        return inputs[0][-1]
    heads, kv_heads = (node.attributes.get_int(name, 0) for name in ("num_heads", "kv_num_heads"))
    return (depth := last_size(inputs[0], heads + 2 * kv_heads)) and depth * heads


def _separate_heads(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """Q and V have three axes, V may have its heads before its tokens, and a packed Q or K has five."""
    q, k, v = (list(dims or ()) for dims in inputs[:3])
    packed = next((dims for dims in (q, k) if len(dims) == 5), None)
    width = packed[2] * packed[4] if packed else v[1] * v[3] if len(v) == 4 else v[-1] if v else None
    return [(*q[:2], width) if len(q) > 2 else None]


ATTENTION = define(
    "Attention", is_fused=False, decompose=_standard, is_heavy=True, bias_input=3, cache_slots={4: 1, 5: 2}
)
PACKED_ATTENTION = define(
    "com.microsoft.Attention",
    shapes=with_width(_packed_width),
    decompose=_packed,
    emulate=packed_kernel,
    is_heavy=True,
    bias_input=5,
    offsets_input=3,
    cache_slots={4: 1},
)
MULTI_HEAD_ATTENTION = define(
    "com.microsoft.MultiHeadAttention",
    shapes=_separate_heads,
    decompose=_separate,
    emulate=separate_kernel,
    is_heavy=True,
    bias_input=5,
    offsets_input=4,
    cache_slots={6: 1, 7: 2},
)
GROUP_QUERY_ATTENTION = define(
    "com.microsoft.GroupQueryAttention", shapes=with_width(_grouped_width), is_heavy=True, cache_slots={3: 1, 4: 2}
)
STANDARD_ROTARY = "RotaryEmbedding"
ROTARY = define("com.microsoft.RotaryEmbedding", decompose=_rotary)
