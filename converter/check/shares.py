"""Shares of a sum over so many positions, at the usual sizes, that fp16 has few digits for them.

A Softmax over an image's pixels makes such, as does a mask times the inverse of its area. They are found by how they
shrink from a sample to the same sample at another size.
"""

import onnx_ir as ir

from ..analysis.flow import sources
from ..graph.nodes import FLOAT, is_tensor, key, op, opset_of, walk
from ..ops import MOVEMENT
from ..ops.terms import most_terms
from ..precision.plan import Range, Ranges
from .edges import Resized

_SHARING = ("Div", "Exp", "Mul", "Pow", "Reciprocal", "Softmax")
_CARRYING = (MOVEMENT - {"Concat"}) | {"Cast"}
# As powers of the size. A share of one axis of an image has -0.5, and one of all its pixels -1.
_SHRINKS, _IS_EXTRAPOLATED = -0.4, -0.7
_PEAK_SHARES = 3  # The largest share is taken to be so many times the typical one.
_LEAST_SHARE = 2.0**-17  # fp16 rounds this by up to 0.4%.


def faint_shares(model: ir.Model, before: Ranges, after: Ranges, change: Resized) -> set[str]:
    """Their names. What is made from them counts too, for as long as it shrinks as they do."""
    shrinking, faint = set[str](), set[str]()
    for node in walk(model.graph):
        names, name = {str(value.name) for value in sources(node)}, key(node)
        follows = not shrinking.isdisjoint(names)
        if not (follows or op(node) in _SHARING) or not is_tensor(node.outputs[0], FLOAT):
            continue
        if name in before and name in after and op(node) not in _CARRYING:
            shrinks, is_faint = _trend(node, (before[name], after[name]), change, opset_of(node, model))
        else:
            shrinks, is_faint = follows, False
        if shrinks:
            results = [str(value.name) for value in node.outputs]
            shrinking.update(results)
            faint.update(results if is_faint or not faint.isdisjoint(names) else ())
    return faint


def _trend(node: ir.Node, seen: tuple[Range, Range], change: Resized, opset: int) -> tuple[bool, bool]:
    """Whether its result shrinks with the size, and whether it is too small at the usual sizes."""
    if not all(each.peak for each in seen):
        return False, False
    if op(node) == "Softmax":  # Some input leaves it flat, however it peaks on the samples.
        old, new = (1 / (most_terms(node, [each.shape], opset) or 1) for each in seen)
    else:
        old, new = (each.peak / _PEAK_SHARES for each in seen)
    # One with an entry for each pair of positions is out of memory long before a 4K image.
    fall, room = change.power(old, new), min(change.room, change.room_for(*seen))
    return fall <= _SHRINKS, fall <= _IS_EXTRAPOLATED and old * max(room, 1) ** max(fall, -2) < _LEAST_SHARE
