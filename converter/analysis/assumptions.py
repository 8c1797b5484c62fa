"""Shapes for a pass that needs more than the graph proves, and the record of what it has assumed.

An export does not say that its mask is as long as its tokens: either might be 1, and be broadcast. No attention can be
fused on that footing. So in a model with attention, two input axes of one name are taken to be equal where they meet,
as are the lengths of caches under one mask. `finalize/size_guards.py` makes the model fail where they are not.
"""

from collections.abc import Mapping

import onnx_ir as ir

from ..graph.nodes import op, rank, walk
from ..graph.notes import EQUAL_AXES, EqualAxes
from ..ops import CACHE_SLOTS
from .flow import downstream
from .roles import Role, roles_of
from .shapes import Shapes

_FEW_ROWS = 16  # A table of segments, and not of words.


def assuming_shapes(model: ir.Model, masked: Mapping[ir.Node, ir.Value] | None = None) -> Shapes:
    """Call `record_assumptions` once the pass is done."""
    if not _may_attend(model):
        return Shapes(model, masked)
    shared = {value for value, role in roles_of(model).items() if _may_serve_all_rows(value, role)}
    return Shapes(model, masked, may_assume=True, broadcast_rows=shared)


def record_assumptions(shapes: Shapes) -> None:
    """Each goes on the graph in which it was made, since another branch may get dummy inputs."""
    for graph, one, other, may_be_one in shapes.unknowns.assumed:
        assert isinstance(graph, ir.Graph)
        found = EqualAxes(shapes.input_axes[one], shapes.input_axes[other], may_be_one)
        if found not in (known := EQUAL_AXES.of(graph)):
            EQUAL_AXES.set(graph, (*known, found))


def _may_serve_all_rows(value: ir.Value, role: Role) -> bool:
    """Whether callers often give it a batch of 1, whatever its axis is called."""
    if role.kind == "time":
        return bool(rank(value)) and "Expand" in map(op, value.consumers())
    is_by_place = role.kind == "positions" or (role.kind == "ids" and role.rows <= _FEW_ROWS)
    return is_by_place and (rank(value) or 0) > 1


def _may_attend(model: ir.Model) -> bool:
    nodes = list(walk(model.graph))
    weighed = downstream(node.outputs[0] for node in nodes if op(node) == "Softmax")
    return any(op(node) in ("Einsum", "MatMul") for node in weighed) or any(op(node) in CACHE_SLOTS for node in nodes)
