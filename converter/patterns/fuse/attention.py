"""Attention as the fastest op that the target has for it."""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import onnx_ir as ir

from ...graph.nodes import TYPE_NAMES, key, op, operands, origins
from ...graph.shapes.grids import Grids
from .attention_bias import build_bias, mask_views, plain_masks
from .attention_match import Attention, match_attention
from .attention_packed import pack
from .layout import RESHAPES, Axis, View, arrange, cost, extent, leaves, whole
from .rewriter import Fusion, NearMiss, Rewriter, made, missed, source
from .scores import PRODUCTS, feeds_product

PACKED, SEPARATE, STANDARD = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention", "Attention"
_PROJECTION = (*PRODUCTS, *RESHAPES, "Add", "Cast", "Div", "Gather", "Gemm", "Mul", "Slice", "Split", "Transpose")
LARGEST = 1024  # The kernels give a thread to each head, or to each element of one.


def fuse_attention(node: ir.Node, rewriter: Rewriter, grids: Grids) -> Fusion | None:
    if op(node) != "Softmax" or not feeds_product(node):
        return None
    try:
        if not (rewriter.has(SEPARATE) or rewriter.has(STANDARD)):
            raise NearMiss(
                f"the target has no {TYPE_NAMES[rewriter.dtype]} attention op at opset {rewriter.editor.opset}"
            )
        anchor = key(node)
        name, covers = _rewrite(match_attention(node, rewriter), rewriter, grids)
    except NearMiss as miss:
        return missed("attention", node, miss)
    return made("attention", anchor, name, covers)


def _rewrite(attention: Attention, rewriter: Rewriter, grids: Grids) -> tuple[str, list[ir.Node]]:
    for views in (attention.q, attention.k, attention.v):
        _require_low_source(views[-1].value, attention.last, rewriter)
    is_causal, masks = plain_masks(attention, grids)
    spread = mask_views(masks, rewriter, attention.last)
    batch, heads = _batch_and_heads(attention)
    rows, keys, depth, value_depth = attention.rows, attention.core.keys, attention.depth, attention.value_depth
    if not all(isinstance(size := extent(axis), int) and size <= LARGEST for axis in (heads, depth, value_depth)):
        raise NearMiss(f"its head size is not a fixed number up to {LARGEST}")

    # Grouped heads share their K and V.
    shared = {*whole(attention.k)[-1].factors, *whole(attention.v)[-1].factors}
    kv_heads = [factor for factor in heads if factor in shared]
    attributes: dict[str, Any]
    packed = pack(attention, batch, heads, rewriter) if rewriter.has(PACKED) else None
    if packed is not None:
        name, head_major = PACKED, False
        data, _ = _cheapest(packed.data, [batch, rows, packed.width], rewriter, attention.last)
        data_inputs, covers = [data, *packed.weights(rewriter)], packed.nodes
        scale = attention.q[-1].scale * attention.k[-1].scale
    else:
        name = SEPARATE if rewriter.has(SEPARATE) else STANDARD
        if name == SEPARATE and not is_causal and (not kv_heads or extent(rows) != extent(keys)):
            # As more rows of one head, a group needs no copies of K and V, which with a cache are the bulk.
            rows, heads = [*rows, *(factor for factor in heads if factor not in shared)], kv_heads
        if name == SEPARATE or kv_heads != heads[: len(kv_heads)]:
            kv_heads = heads
        head_major = _prefers_head_major(attention, batch, kv_heads)
        layouts = [
            _layout(batch, heads, rows, depth, head_major and name == STANDARD),
            _layout(batch, kv_heads, keys, depth, head_major),
            _layout(batch, kv_heads, keys, value_depth, head_major),
        ]
        traces = (whole(attention.q), whole(attention.k), whole(attention.v))
        chosen = [_cheapest(views, axes, rewriter, attention.last) for views, axes in zip(traces, layouts, strict=True)]
        data_inputs, covers = [value for value, _ in chosen], [node for _, view in chosen for node in view.nodes]
        scale = math.prod(view.scale for _, view in chosen)

    bias = build_bias(attention, masks, spread, [batch, heads, rows, keys], rewriter)
    attributes = {"scale": _unrounded(scale * attention.core.scale, depth, rewriter.dtype)}
    if name == STANDARD:
        attributes |= {"is_causal": int(is_causal)}
        attributes |= {} if head_major else {"q_num_heads": extent(heads), "kv_num_heads": extent(kv_heads)}
    else:
        attributes |= {"num_heads": extent(heads), "unidirectional": int(is_causal)}
    covers = [*covers, *attention.core.nodes]
    axes = _layout(batch, heads, rows, value_depth, head_major and name == STANDARD)
    arguments = [*data_inputs, bias] if name == STANDARD else [*data_inputs, None, None, bias]
    result = rewriter.fused(attention.last, name, arguments, [extent(axis) for axis in axes], covers, **attributes)
    rewriter.replace(
        attention.result.value, arrange(View(result, axes), attention.result.axes, rewriter, attention.last)
    )
    return name, covers


def _require_low_source(value: ir.Value, near: ir.Node, rewriter: Rewriter) -> None:
    """A projection that was kept in fp32, or a node that the user chose, keeps its attention as it is."""
    if (node := source(value, near, "Cast")) is None:
        return
    values = operands(node)
    for value in values:
        node = source(value, near, *_PROJECTION)
        if node is None or len(values) > 32:
            continue
        if value.dtype != rewriter.dtype and (op(node) in (*PRODUCTS, "Gemm") or node.meta.get("pinned")):
            raise NearMiss(f"{op(node)} {origins(node)[0]} is not {TYPE_NAMES[rewriter.dtype]}")
        if op(node) not in (*PRODUCTS, "Gemm"):
            values += operands(node) if op(node) in ("Add", "Mul") else operands(node)[:1]


def _batch_and_heads(attention: Attention) -> tuple[Axis, Axis]:
    """Any split of the shared axes is right. The one that needs no Transpose has the heads after the rows."""
    outer, order = leaves(*attention.outer), whole(attention.q)[-1].factors
    last_row = max((order.index(factor) for factor in leaves(attention.rows) if factor in order), default=len(order))
    candidates = [factor for factor in order[last_row:] if factor in outer] or leaves(*attention.outer[1:])
    heads = [factor for factor in outer if factor in candidates and isinstance(factor.size, int)]
    return [factor for factor in outer if factor not in heads], heads


def _layout(batch: Axis, heads: Axis, tokens: Axis, depth: Axis, head_major: bool) -> list[Axis]:
    return [batch, heads, tokens, depth] if head_major else [batch, tokens, [*heads, *depth]]


def _prefers_head_major(attention: Attention, batch: Axis, heads: Axis) -> bool:
    """Whether K and V already have their heads before their tokens, as a cache does."""
    pairs = ((attention.k, attention.depth), (attention.v, attention.value_depth))

    def kernels(head_major: bool) -> int:
        layouts = (
            (whole(views), _layout(batch, heads, attention.core.keys, depth, head_major)) for views, depth in pairs
        )
        return sum(cost(views[-1], axes) for views, axes in layouts)

    return extent(attention.depth) == extent(attention.value_depth) and kernels(True) < kernels(False)


def _cheapest(views: list[View], axes: Sequence[Axis], rewriter: Rewriter, before: ir.Node) -> tuple[ir.Value, View]:
    """The data with these axes, made from the tensor for which that takes the fewest kernels in all."""
    wanted = set(leaves(*axes))

    def kernels(view: View) -> int:
        return cost(view, axes) - sum(op(node) not in RESHAPES for node in view.nodes)

    view = min((view for view in views[::-1] if wanted.issuperset(view.factors)), key=kernels, default=views[-1])
    return arrange(view, axes, rewriter, before), view


def _unrounded(scale: float, depth: Axis, dtype: ir.DataType) -> float:
    """The scale's factors were rounded to the type. The op takes it in fp32, so give it the usual one exactly."""
    size = extent(depth)
    assert isinstance(size, int)
    return size**-0.5 if abs(scale * size**0.5 - 1) <= float(ml_dtypes.finfo(dtype.numpy()).eps) else scale
