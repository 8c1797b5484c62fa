"""A model's own standard Attention, read as the pattern that it stands for.

Exporters leave the op between Transposes, behind three products. Written anew, it gets all that a spelled-out one does.
"""

import math

import onnx_ir as ir

from ....analysis.attention import attention_site, is_causal
from ....analysis.fills import FillFinder, Fills
from ....analysis.shapes import divide
from ....graph.nodes import BOOL, attribute, operands
from ....graph.notes import PINNED
from ..base import FusionBuilder
from ..layout import Axis, View, follow, fresh_axes, trace_back
from .empty_rows import EMPTY_ROWS, EmptyRows
from .match import Attention, Core, Mask

# What the op gives for a row that a mask of bools or of -inf leaves empty.
ZEROED = EmptyRows(Fills(frozenset({math.inf}), is_pure=True), are_zeroed=True)
_UNDERSTOOD = {"is_causal", "kv_num_heads", "q_num_heads", "qk_matmul_output_mode", "scale"}


def match_own_op(node: ir.Node, builder: FusionBuilder) -> Attention | None:
    """None for a form that stays as it is, such as one with a past inside or a mask of finite fills."""
    site = attention_site(node, builder.shapes)
    has_extras = any(each.value for name, each in node.attributes.items() if name not in _UNDERSTOOD)
    if site is None or has_extras or PINNED.of(node) or EMPTY_ROWS.of(node):
        return None
    tensors, mask = operands(node)[:3], site.bias
    if any(each.dtype != builder.dtype for each in tensors) or (mask and (is_causal(node) or not _only_hides(mask))):
        return None
    dims = [builder.dims(each) for each in tensors]
    is_flat = len(dims[0]) == 3
    names = ("q_num_heads", "kv_num_heads", "kv_num_heads")
    counts = [attribute(node, name, 0) if is_flat else own[1] for name, own in zip(names, dims, strict=True)]
    if not all(isinstance(each, int) and each > 0 for each in counts):
        return None
    size, _, value_size = (divide(own[-1], count if is_flat else 1) for own, count in zip(dims, counts, strict=True))
    repeats, agree = divide(counts[0], counts[1]), {own[0] for own in dims} == {site.batch} and dims[1][-2] == site.keys
    if not (agree and repeats and value_size and isinstance(size, int)):
        return None
    batch, shared, group, rows, keys, depth, value_depth = fresh_axes(
        (site.batch, counts[1], repeats, site.rows, site.keys, size, value_size)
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


def _only_hides(mask: ir.Value) -> bool:
    return mask.dtype == BOOL or FillFinder().of(mask)._replace(are_summed=False) == ZEROED.fills
