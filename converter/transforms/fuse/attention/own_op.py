"""A model's own standard Attention, read as the pattern that it stands for.

Exporters leave the op between Transposes, behind three products. Written anew, it gets all that a spelled-out one does.
"""

import math

import onnx_ir as ir

from ....analysis.attention import is_causal
from ....analysis.shapes import divide
from ....graph.nodes import BOOL, attribute, operand, operands
from ....graph.notes import PINNED
from ....ops.attention import WINDOW_SIZES, is_windowed
from ..base import FusionBuilder
from ..layout import Axis, View, follow, fresh_axes, trace_back
from .match import Attention, Core, Mask

_UNDERSTOOD = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale", *WINDOW_SIZES}


def match_own_op(node: ir.Node, builder: FusionBuilder) -> Attention | None:
    """None for a form that stays as it is, such as one with a past inside."""
    has_extras = any(each.value for name, each in node.attributes.items() if name not in _UNDERSTOOD)
    if has_extras or is_windowed(node) or any(node.inputs[4:]) or any(each.name for each in node.outputs[1:]):
        return None
    tensors, mask = operands(node)[:3], operand(node, 3)
    if PINNED.of(node) or any(each.dtype != builder.dtype for each in tensors):
        return None
    dims = [builder.dims(each) for each in tensors]
    if {len(own) for own in dims} not in ({3}, {4}) or len({own[0] for own in dims}) > 1 or dims[1][-2] != dims[2][-2]:
        return None
    is_flat, (row_count, key_count) = len(dims[0]) == 3, (own[-2] for own in dims[:2])
    if is_causal(node) and (mask is not None or row_count != key_count):
        return None
    # From opset 24, a mask that is too short hides the last keys.
    if mask is not None and (
        mask.dtype not in (BOOL, builder.dtype) or (builder.opset > 23 and builder.dims(mask)[-1] != key_count)
    ):
        return None
    names = ("q_num_heads", "kv_num_heads", "kv_num_heads")
    counts = [attribute(node, name, 0) if is_flat else own[1] for name, own in zip(names, dims, strict=True)]
    if not all(isinstance(each, int) and each > 0 for each in counts):
        return None
    size, _, value_size = (divide(own[-1], count if is_flat else 1) for own, count in zip(dims, counts, strict=True))
    if not ((repeats := divide(counts[0], counts[1])) and value_size and isinstance(size, int)):
        return None
    batch, shared, group, rows, keys, depth, value_depth = fresh_axes(
        (dims[0][0], counts[1], repeats, row_count, key_count, size, value_size)
    )
    heads = [*shared, *group]

    def view(value: ir.Value, own_heads: Axis, tokens: Axis, width: Axis) -> View:
        return View(value, [batch, tokens, [*own_heads, *width]] if is_flat else [batch, own_heads, tokens, width])

    q = trace_back(view(tensors[0], heads, rows, depth), node, builder.shapes, scales=True)
    k = trace_back(view(tensors[1], shared, keys, depth), node, builder.shapes, scales=True)
    v = trace_back(view(tensors[2], shared, keys, value_depth), node, builder.shapes)
    result = follow(view(node.outputs[0], heads, rows, value_depth), builder)
    core = Core([node, *result.nodes], keys, attribute(node, "scale") or size**-0.5, guarded=True)
    core.is_causal = is_causal(node)
    if mask is not None:
        keeps = True if mask.dtype == BOOL else None
        core.masks = [Mask(mask, [batch, heads, rows, keys], keeps=keeps, fill=-math.inf if keeps else 0.0)]
    return Attention(core, q, k, v, result, node, [batch, heads], rows, depth, value_depth)
