"""The forms of a model's own attention ops that are right in fp32, and in 16 bits reach a kernel that is not.

Such an op is decomposed and fused again, which gives it a safe form. One that cannot be stays fp32.
"""

import math
from collections.abc import Iterator

import onnx_ir as ir

from ....analysis.attention import attention_site, is_causal
from ....analysis.shapes import Dim, Shapes, divide, shapes_of
from ....graph.nodes import attribute, op, operand, walk
from ....ops import BIAS_INPUT, CACHE_SLOTS, OFFSETS_INPUT
from ....ops.attention import MULTI_HEAD_ATTENTION
from ....targets import AttentionForm, Target
from .alignment import FIRST_OPSET, MULTIPLE

_PAST_KEYS = min(CACHE_SLOTS[MULTI_HEAD_ATTENTION])


def faulty_attention(model: ir.Model, target: Target, *, fuses: bool) -> Iterator[tuple[ir.Node, str]]:
    """Each with the reason. With `fuses`, the fusions will pad the keys of an op whose sizes they know."""
    forms = {form.op: form for form in target.attention if form.op in OFFSETS_INPUT}
    nodes = [node for node in walk(model.graph) if op(node) in forms]
    shapes = shapes_of(model) if nodes else None
    may_pad = fuses and model.opset_imports.get("", 0) >= FIRST_OPSET
    for node in nodes:
        assert shapes is not None
        if why := _fault(node, forms[op(node)], shapes, may_pad=may_pad):
            yield node, why


def _fault(node: ir.Node, form: AttentionForm, shapes: Shapes, *, may_pad: bool) -> str:
    if (mask := operand(node, OFFSETS_INPUT[op(node)])) is not None:
        is_wrong = not form.takes_lengths and len(shapes[mask] or ()) < 2
        return "given key lengths, some of its 16-bit kernels read the wrong keys" if is_wrong else ""
    if op(node) != MULTI_HEAD_ATTENTION:
        return ""
    if operand(node, BIAS_INPUT[op(node)]) is not None:
        is_padded = may_pad and attention_site(node, shapes) is not None
        is_refused = form.aligns_rows and not is_padded and not _has_aligned_keys(node, shapes)
        return "with a bias, its 16-bit kernel fails on some numbers of keys" if is_refused else ""
    has_cache = any(each.name for each in node.outputs[1:])
    is_head_major = len(shapes[operand(node, 1)] or ()) == 4
    if has_cache or is_head_major or is_causal(node) or operand(node, 1) is None:
        return ""
    width, scale = (shapes[node.inputs[0]] or (None,))[-1], attribute(node, "scale")
    depth = width // attribute(node, "num_heads") if isinstance(width, int) else 0
    has_usual_scale = not scale or math.isclose(scale**2 * depth, 1, rel_tol=1e-3)
    if form.takes_flat_unmasked(depth, has_usual_scale=has_usual_scale):
        return ""
    return "on some cards its 16-bit kernel ignores its scale, or needs a head size that is a multiple of 8"


def _has_aligned_keys(node: ir.Node, shapes: Shapes) -> bool:
    """The runtime picks its kernel by the rows, and that kernel then refuses unaligned keys."""
    q, k, past = (shapes[operand(node, index)] or () for index in (0, 1, _PAST_KEYS))
    if len(q) == 5:  # Q, K and V in one tensor.
        return True
    if len(q) != 3 or len(k) < 3 or (operand(node, _PAST_KEYS) is not None and len(past) != 4):
        return False
    return suits_bias(q[1], k[2 if len(k) == 4 else 1] + (past[2] if past else 0))


def suits_bias(rows: Dim, keys: Dim) -> bool:
    """Whether a MultiHeadAttention of these sizes takes a bias on every card."""
    return rows == keys or divide(keys, MULTIPLE) is not None or (isinstance(rows, int) and rows % MULTIPLE != 0)
