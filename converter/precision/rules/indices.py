"""Floats that become integers, and integers that become floats: fp16 is exact up to 2048, bf16 up to 256."""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import downstream, is_plain, sources, upstream
from ...graph.nodes import FLOAT, is_tensor, op, operand, operands, readers, walk
from ...ops import HEAVY, MOVEMENT

SMALL_TYPES = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8)
_SIZE_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_SELECTING = ("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK")


def _is_integer(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def _rounds(node: ir.Node) -> bool:
    makes_integers = op(node) in ("Ceil", "Floor", "Round") or (op(node) == "Cast" and _is_integer(node.outputs[0]))
    return makes_integers and is_tensor(node.inputs[0], FLOAT)


def indices(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    ends = (node.outputs[0] for node in walk(model.graph) if _rounds(node) or op(node) in ("Mod", "Range"))
    for node in upstream(ends, is_plain):
        yield node, "computes a shape, an index or an integer"


def lengths(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """A predicted length (a speech model's durations) is rounded, so the least error can change a tensor's shape."""
    sizes = (operand(node, index) for node in walk(model.graph) for index in _SIZE_INPUTS.get(op(node), ()))
    arithmetic = upstream(sizes, lambda node: is_plain(node) and op(node) not in _SELECTING, sources)
    for node in upstream((node.outputs[0] for node in arithmetic if _rounds(node)), lambda _: True, sources):
        yield node, "predicts a length, which the least error could round the other way"


def large_integers(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Elsewhere such integers stay fp32 by themselves, as the widest input. Only a heavy op would cast them down."""
    small: set[ir.Value] = set()
    large = []
    for node in walk(model.graph):
        source, result = operand(node, 0), node.outputs[0]
        is_small = source is not None and (source.dtype in SMALL_TYPES or source in small)
        if op(node) == "OneHot" or (
            is_small and op(node) in MOVEMENT | {"Cast"} and op(node) not in ("Concat", "Where")
        ):
            small.add(result)
        elif op(node) == "Cast" and _is_integer(operands(node)[0]) and result.dtype == FLOAT:
            large.append(result)
    moved = [value for node in downstream(large, lambda node: op(node) in MOVEMENT) for value in node.outputs]
    for value in (*large, *moved):
        for node in readers(value):
            if op(node) in HEAVY:
                yield node, "reads integers that may be too large for 16 bits"
