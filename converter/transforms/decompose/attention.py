"""Attention as two MatMuls and a Softmax, on tensors of [batch, heads, tokens, head size]; and rotary embeddings.

The standard Attention is here too: TensorRT builds that op only at the types and head sizes of its own kernels.
"""

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.nodes import weight
from ..driver import NearMiss
from ..legalize.base import BOOL
from .writer import END, INT64, Spelling, Writer

_SWAP = [0, 2, 1, 3]
_FILTER = -10000.0  # What ONNX Runtime adds to a masked score, unless it is told another.


def _split(add: Writer, value: ir.Value, heads: int, width: int) -> ir.Value:
    return add("Transpose", add.reshape(value, 0, 0, heads, width // heads), perm=_SWAP)


def _join(add: Writer, value: ir.Value, width: int) -> ir.Value:
    return add.reshape(add("Transpose", value, perm=_SWAP), 0, 0, width)


def _after(add: Writer, past: ir.Value | None, new: ir.Value) -> ir.Value:
    return new if past is None else add("Concat", past, new, axis=2)


def _fill(add: Writer, keeps: ir.Value, number: float) -> ir.Value:
    return add("Where", keeps, add.number(0), add.number(number), dtype=add.dtype)


def _is_seen(add: Writer, q: ir.Value, k: ir.Value, past: ir.Value | None) -> ir.Value:
    """Of [rows, keys]: each row sees the past, and the new keys up to its own."""
    rows = add.plus(add.count(add.size(q, 2)), past and add.size(past, 2))
    return add("Not", add("Greater", add.count(add.size(k, 2)), add.unsqueeze(rows, 1), dtype=BOOL))


def _probabilities(add: Writer, q: ir.Value, k: ir.Value, head_size: int, bias: ir.Value | None) -> ir.Value:
    scaled = add("Mul", q, add.number(add.setting("scale") or head_size**-0.5))
    scores = add("MatMul", scaled, add("Transpose", k, perm=[0, 1, 3, 2]))
    return add("Softmax", add.plus(scores, bias), axis=-1)


def _has_any(add: Writer, keeps: ir.Value) -> ir.Value:
    return add.cast(add.reduce("ReduceMax", add.cast(keeps, ir.DataType.INT32), [-1]), BOOL)


def _padding(add: Writer, mask: ir.Value, k: ir.Value, seen: ir.Value | None) -> ir.Value:
    """From the bounds of each row of the batch, or from a number for each key, or for each query and key."""
    dims, numbers = add.dims(mask, 1, 2, 3), add.cast(mask, INT64)
    if len(dims) > 1:
        keeps = add("Greater", add.unsqueeze(numbers, *range(1, 5 - len(dims))), add.editor.integers(0), dtype=BOOL)
    else:
        keeps = _within(add, numbers, k)
    if abs(fill := add.setting("mask_filter_value", _FILTER)) <= -_FILTER:
        # A mild fill on a whole row changes nothing in fp32, and in 16 bits it would round the scores away.
        keeps = add("Or", keeps, add("Not", _has_any(add, keeps if seen is None else add("And", keeps, seen))))
    return _fill(add, keeps, fill)


def _within(add: Writer, bounds: ir.Value, k: ir.Value) -> ir.Value:
    """`bounds` has where each row's keys end. If it is twice as long as the batch, where they start comes next."""
    batch, places = add.size(k, 0), add.count(add.size(k, 2))
    rows, has_starts = add.count(batch), add("Equal", add.size(bounds, 0), add("Add", batch, batch), dtype=BOOL)
    later = add("Gather", add("Concat", bounds, bounds, axis=0), add("Add", rows, batch))
    starts, ends = add("Mul", later, add.cast(has_starts, INT64)), add("Gather", bounds, rows)
    is_early, is_in_time = (add("Less", places, add.unsqueeze(each, 1, 2, 3), dtype=BOOL) for each in (starts, ends))
    return add("And", add("Not", is_early), is_in_time)


def _runtime_bias(
    add: Writer, q: ir.Value, k: ir.Value, past: ir.Value | None, mask: ir.Value | None, bias: ir.Value | None
) -> ir.Value | None:
    seen = _is_seen(add, q, k, past) if add.setting("unidirectional") else None
    padding = mask and _padding(add, mask, k, seen)
    if seen is not None:
        lowest = add.number(float(add.dtype.min))
        padding = add("Where", seen, padding or add.number(0), lowest, dtype=add.dtype)
    return add.plus(padding, bias) if padding else bias


def _columns(add: Writer, value: ir.Value, start: int, end: int) -> ir.Value:
    """A weight's columns stay a weight, which can be rescaled and stored in 16 bits."""
    if (tensor := weight(value)) is None:
        return add.part(value, start, end)
    shape = (*tensor.shape.numpy()[:-1], end - start)
    return add.editor.derive(
        lambda whole: np.ascontiguousarray(whole[..., start:end]), [value], f"{value.name}_part", shape=shape
    )


def _packed(add: Writer) -> list[ir.Value]:
    add.refuse("do_rotary", "past_present_share_buffer")
    x, weights, offsets, mask, past, bias = add.inputs(6)
    heads, widths = add.setting("num_heads"), add.setting("qkv_hidden_sizes") or [add.width(weights) // 3] * 3

    def projected(start: int, end: int) -> ir.Value:
        product = add("MatMul", x, _columns(add, weights, start, end))
        return _split(add, add.plus(product, offsets and _columns(add, offsets, start, end)), heads, end - start)

    q, k, v = (projected(*span) for span in pairwise([0, *accumulate(widths)]))
    past_k, past_v = (past and add("Gather", past, add.editor.integers(index)) for index in (0, 1))
    k, v = _after(add, past_k, k), _after(add, past_v, v)
    p = _probabilities(add, q, k, widths[0] // heads, _runtime_bias(add, q, k, past_k, mask, bias))
    return [_join(add, add("MatMul", p, v), widths[2]), add("Concat", add.unsqueeze(k, 0), add.unsqueeze(v, 0), axis=0)]


def _separate(add: Writer) -> list[ir.Value]:
    *tensors, offsets, mask, bias, past_k, past_v = add.inputs(8)
    if None in tensors:
        raise NearMiss("its Q, K and V are packed")
    heads, ranks = add.setting("num_heads"), [len(add.dims(value, 3, 4)) for value in tensors]
    widths = [add.width(value) * (heads if rank == 4 else 1) for value, rank in zip(tensors, ranks, strict=True)]
    q, k, v = (
        value if rank == 4 else _split(add, add.plus(value, offsets and _columns(add, offsets, *span)), heads, width)
        for value, rank, width, span in zip(tensors, ranks, widths, pairwise([0, *accumulate(widths)]), strict=True)
    )
    if add.setting("unidirectional") and add.dims(tensors[0])[1] != add.dims(tensors[1])[-2]:
        raise NearMiss("it is causal, and may have other keys than queries")
    if past_k is not None and len(add.node.outputs) < 3:
        raise NearMiss("it has a past and no present")
    k, v = _after(add, past_k, k), _after(add, past_v, v)
    p = _probabilities(add, q, k, widths[0] // heads, _runtime_bias(add, q, k, past_k, mask, bias))
    return [_join(add, add("MatMul", p, v), widths[2]), k, v]


def _standard(add: Writer) -> list[ir.Value]:
    add.refuse("softcap")
    if any(add.setting(name, -1) >= 0 for name in ("left_window_size", "right_window_size")):
        raise NearMiss("it has a window")
    *tensors, mask, past_k, past_v = add.inputs(6)
    is_flat = len(add.dims(add.x, 3, 4)) == 3
    stated = [add.setting(name) for name in ("q_num_heads", "kv_num_heads", "kv_num_heads")]
    heads: list[Any] = stated if is_flat else [add.dims(value, 4)[1] for value in tensors]
    if not all(isinstance(each, int) for each in heads) or any(value.dtype != add.dtype for value in tensors):
        raise NearMiss("its heads are not fixed, or differ in type")
    sizes = [add.width(value) // (count if is_flat else 1) for value, count in zip(tensors, heads, strict=True)]
    q, k, v = (
        _split(add, *each, add.width(each[0])) if is_flat else each[0] for each in zip(tensors, heads, strict=True)
    )
    k, v = _after(add, past_k, k), _after(add, past_v, v)

    def repeated(value: ir.Value, size: int) -> ir.Value:
        if heads[0] == heads[1]:
            return value
        copies = add("Expand", add.unsqueeze(value, 2), add.editor.integers([1, 1, heads[0] // heads[1], 1, 1]))
        return add.reshape(copies, 0, heads[0], -1, size)

    bias, live = _standard_bias(add, q, k, past_k, mask)
    result = add("MatMul", _probabilities(add, q, repeated(k, sizes[1]), sizes[0], bias), repeated(v, sizes[2]))
    result = (
        result if live is None or not add.has_empty_rows else add("Where", live, result, add.number(0), dtype=add.dtype)
    )
    return [_join(add, result, heads[0] * sizes[2]) if is_flat else result, k, v]


def _standard_bias(
    add: Writer, q: ir.Value, k: ir.Value, past: ir.Value | None, mask: ir.Value | None
) -> tuple[ir.Value | None, ir.Value | None]:
    """The bias, and which rows see any key. The op gives zeros for the others.

    ONNX Runtime, unlike the standard, takes the lowest float for a mask too.
    """
    seen = _is_seen(add, q, k, past) if add.setting("is_causal") else None
    lowest = float(add.dtype.min)
    if mask is None:
        return seen and _fill(add, seen, lowest), None
    if mask.dtype not in (BOOL, add.dtype):
        raise NearMiss("its mask is of integers")
    # From opset 24 a mask may be shorter than the keys. Broadcasting would take one of length 1 for all of them.
    length, keys = add.dims(mask)[-1], add.dims(add.inputs(6)[1])[-2]
    if add.editor.opset >= 24 and (past is not None or length != keys):
        missing = add("Sub", add.size(k, 2), add.size(mask, -1))
        before = add.editor.integers([0] * (2 * len(add.dims(mask)) - 1))
        pads = add("Concat", before, add.unsqueeze(missing, 0), axis=0)
        mask = add("Pad", mask, pads, None if mask.dtype == BOOL else add.number(-np.inf))
    keeps = mask if mask.dtype == BOOL else add("Greater", mask, add.number(lowest), dtype=BOOL)
    keeps = keeps if seen is None else add("And", keeps, seen)
    live = _has_any(add, keeps)
    return add("Where", keeps, add.number(0) if mask.dtype == BOOL else mask, add.number(lowest), dtype=add.dtype), live


def _rotary(add: Writer) -> list[ir.Value]:
    add.refuse("is_packed_batching")
    x, positions, *tables = add.inputs(4)
    half, width, is_flat = add.width(tables[0]), add.width(x), len(add.dims(x, 3, 4)) == 3
    heads = add.setting("num_heads") or width // (2 * half)
    size = width // heads if is_flat else width
    if (add.setting("rotary_embedding_dim") or size) != 2 * half or add.setting("scale", 1) != 1:
        raise NearMiss("it has a scale, or tables that are wider than it rotates")
    x = _split(add, x, heads, width) if is_flat else x
    if len(add.dims(positions, 0, 1, 2)) < 2:  # The first position.
        positions = add.unsqueeze(add("Add", add.count(add.size(x, 2)), positions), 0)
    cos, sin = (add.unsqueeze(add("Gather", table, positions), 1) for table in tables)
    is_interleaved = add.setting("interleaved")
    spans = ((0, 2 * half, 2), (1, 2 * half, 2)) if is_interleaved else ((0, half, 1), (half, 2 * half, 1))
    a, b = (add.part(x, *span) for span in spans)
    pair = [add("Sub", add("Mul", a, cos), add("Mul", b, sin)), add("Add", add("Mul", b, cos), add("Mul", a, sin))]
    if is_interleaved:
        pair = [add.reshape(add("Concat", *(add.unsqueeze(each, 4) for each in pair), axis=4), 0, 0, 0, 2 * half)]
    result = add("Concat", *pair, *([add.part(x, 2 * half, END)] if size > 2 * half else []), axis=3)
    return [_join(add, result, width) if is_flat else result]


SPELLINGS: dict[str, Spelling] = {
    "Attention": _standard,
    "com.microsoft.Attention": _packed,
    "com.microsoft.MultiHeadAttention": _separate,
    "com.microsoft.RotaryEmbedding": _rotary,
}
