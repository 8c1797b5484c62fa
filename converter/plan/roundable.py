"""Tensors that are made in fp32 but lose nothing by being rounded, and so do not widen the ops that read them.

Without this, one fp32 rotary table or cache would pull every layer's Mul, Add and Concat into fp32.
"""

import onnx_ir as ir

from ..graph.flow import downstream, is_plain, upstream
from ..graph.nodes import FLOAT, MOVEMENT, NORMS, op, operands, readers, walk, weight
from .plan import Ranges
from .rules.indices import SMALL_TYPES
from .rules.sums import SUMS


def roundable_values(model: ir.Model) -> set[ir.Value]:
    nodes = list(walk(model.graph))
    summed = downstream(
        (node.outputs[0] for node in nodes if op(node) in SUMS), lambda n: is_plain(n) and op(n) != "Div"
    )
    found = set()
    for node in nodes:
        makers = [value.producer() for value in operands(node)] if op(node) == "Div" else []
        is_bounded = (
            op(node) in NORMS
            or op(node) in ("Sin", "Cos")
            or any(each in summed or op(each) in SUMS for each in makers)
        )
        if is_bounded and not node.meta.get("pinned"):
            found.add(node.outputs[0])
    for value in model.graph.inputs:
        ops = {op(node) for node in readers(value)}
        is_cache = ops == {"Concat"} and any(node.outputs[0].is_graph_output() for node in readers(value))
        if is_cache or value.is_initializer():
            found.add(value)
    entry = downstream(
        model.graph.inputs, lambda node: op(node) in MOVEMENT or (op(node) == "Add" and any(map(weight, node.inputs)))
    )
    found.update(
        filter(
            _starts_residual_stream,
            (*model.graph.inputs, *(node.outputs[0] for node in entry if not node.meta.get("pinned"))),
        )
    )
    return found


def _starts_residual_stream(value: ir.Value) -> bool:
    """Left wide, an input that a transformer adds to would keep the sums of all its layers in fp32."""
    sums = [node.outputs[0] for node in readers(value) if op(node) == "Add"]
    return bool(sums) and any(op(node) in NORMS for each in (value, *sums) for node in readers(each))


def small_integers(model: ir.Model, ranges: Ranges) -> set[ir.Value]:
    """Results of Casts that are exact in 16 bits: from bools and bytes, or from an input that was seen to be a mask."""
    found = set()
    for node in walk(model.graph):
        if op(node) == "Cast" and (result := node.outputs[0]).dtype == FLOAT:
            source, seen = operands(node)[0], ranges.get(str(result.name))
            is_mask = seen is not None and (seen.low, seen.high) == (0, 1) and _is_moved_input(source)
            if source.dtype in SMALL_TYPES or is_mask:
                found.add(result)
    return found


def _is_moved_input(value: ir.Value) -> bool:
    path = upstream([value], lambda node: op(node) in MOVEMENT, lambda node: operands(node)[:1])
    return (operands(list(path)[-1])[0] if path else value).is_graph_input()
