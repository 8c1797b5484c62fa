"""A weight that is computed from stored ones is stored as it is used.

Weight normalisation and a LoRA compute one, an exporter reorders a recurrent layer's gates, and position embeddings are
interpolated to a fixed size.
"""

import math
from graphlib import TopologicalSorter
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir

from ...analysis.flow import upstream
from ...analysis.shapes import Shapes
from ...analysis.shapes.known import static_sizes
from ...graph.nodes import FLOAT, array, attribute, attributes, is_tensor, op, operand, operands, weight
from ...graph.notes import PINNED
from ...ops import RESHAPES
from .constants import TINY, ConstantPool

# On these, onnx's evaluator and the runtimes agree.
_ARITHMETIC = ("Add", "Div", "MatMul", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub")
_KNOWN = {*_ARITHMETIC, *RESHAPES, "Concat", "ReduceL2", "ReduceMean", "ReduceSum", "Transpose"}
_MOST_NODES = 32
_TRAINING_MODE_SINCE = 14  # Before that, the evaluator takes a momentum to mean training.
# With these, each axis is interpolated by itself, and runtimes agree on how.
_PLAIN = {
    "mode": ("cubic", "linear"),
    "coordinate_transformation_mode": ("align_corners", "asymmetric", "half_pixel"),
    "antialias": (0,),
    "axes": (),
    "keep_aspect_ratio_policy": ("stretch",),
}
_LONGEST = 128  # Of an axis that changes: onnx's evaluator is slow.


def computed_weight(value: ir.Value, shapes: Shapes, pool: ConstantPool) -> ir.Value | None:
    """Only if that frees as much as it stores: nothing else may read the steps or the large weights."""
    if (
        not is_tensor(value, FLOAT)
        or value.is_graph_output()
        or (sizes := static_sizes(shapes[value], 1 << 31)) is None
    ):
        return None
    steps = count()
    nodes = upstream([value], lambda node: next(steps) < _MOST_NODES and _is_known(node, pool.editor.opset), operands)
    stored = list(dict.fromkeys(each for node in nodes for each in operands(node) if each.producer() not in nodes))
    tensors = list(filter(None, map(weight, stored)))
    if not nodes or len(tensors) < len(stored):
        return None

    def is_inner(each: ir.Value) -> bool:
        return (found := pool.readers.few(each)) is not None and nodes.keys() >= {*found}

    freed = sum(tensor.size for each, tensor in zip(stored, tensors, strict=True) if is_inner(each))
    results = (each for node in nodes for each in node.outputs if each is not value)
    if math.prod(sizes) > max(freed, TINY) or not all(map(is_inner, results)):
        return None
    protos, opsets = [ir.serde.serialize_node(node) for node in _in_order(nodes)], {"": pool.editor.opset}
    names, name = [str(each.name) for each in stored], str(value.name)
    graph = onnx.GraphProto(node=protos, input=[{"name": each} for each in names], output=[{"name": name}])

    def compute(*arrays: np.ndarray) -> np.ndarray:
        from onnx.reference import ReferenceEvaluator

        with np.errstate(all="ignore"):
            return ReferenceEvaluator(graph, opsets).run(None, dict(zip(names, arrays, strict=True)))[0]  # type: ignore[index]

    return pool.editor.derive(compute, stored, f"{name}_computed", shape=sizes, dtype=FLOAT)


def _is_known(node: ir.Node, opset: int) -> bool:
    is_standardising = op(node) == "BatchNormalization" and opset >= _TRAINING_MODE_SINCE
    return not PINNED.of(node) and (op(node) in _KNOWN or is_standardising or _is_forward_slice(node))


def _is_forward_slice(node: ir.Node) -> bool:
    """Going backwards, the evaluator does not clamp a start as the runtimes do."""
    if op(node) != "Slice":
        return False
    steps = array(operand(node, 4))
    return operand(node, 4) is None or (steps is not None and bool((steps > 0).all()))


def _in_order(nodes: dict[ir.Node, None]) -> list[ir.Node]:
    makers: dict[ir.Node | None, list[ir.Node | None]] = {
        node: [each.producer() for each in operands(node)] for node in nodes
    }
    return [node for node in TopologicalSorter(makers).static_order() if node is not None]


def resized_table(node: ir.Node, shapes: Shapes, pool: ConstantPool) -> ir.Value | None:
    settings = {"mode": "nearest"} | attributes(node)
    if PINNED.of(node) or any(settings[name] not in plain for name, plain in _PLAIN.items() if name in settings):
        return None
    source, moves = operand(node, 0), []
    while source is not None and pool.readers.is_private(source) and (move := source.producer()) is not None:
        if op(move) not in (*RESHAPES, "Transpose") or (sizes := static_sizes(shapes[source], 1 << 26)) is None:
            return None
        moves.append((op(move) == "Transpose", attribute(move, "perm"), sizes))
        source = move.inputs[0]
    if (
        source is None
        or (table := weight(source)) is None
        or not (is_tensor(source, FLOAT) and pool.readers.is_private(source))
    ):
        return None
    before, after = (static_sizes(shapes[value], table.size) for value in (node.inputs[0], node.outputs[0]))
    # Scales need not be the ratios of the sizes.
    if not before or not after or not math.prod(after) or operand(node, 3) is None:
        return None
    changed = [axis for axis, size in enumerate(before) if size != after[axis]]
    if any(max(before[axis], after[axis]) > _LONGEST or min(before[axis], after[axis]) < 2 for axis in changed):
        return None
    matrices = {axis: _interpolation(before[axis], after[axis], settings) for axis in changed}

    def compute(data: np.ndarray) -> np.ndarray:
        for is_transpose, order, sizes in reversed(moves):
            data = data.transpose(order) if is_transpose else data.reshape(sizes)
        for axis, matrix in matrices.items():
            data = np.moveaxis(np.tensordot(data, matrix, (axis, 0)), -1, axis)
        return np.ascontiguousarray(data, np.float32)

    return pool.editor.derive(compute, [source], f"{source.name}_resized", shape=after)


def _interpolation(before: int, after: int, settings: dict[str, object]) -> np.ndarray:
    """What each old entry gives to each new one."""
    from onnx.reference import ReferenceEvaluator

    node = onnx.helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], **settings)  # type: ignore[arg-type]
    evaluator, sizes = ReferenceEvaluator(node), np.array([after])
    return np.array([evaluator.run(None, {"x": row, "sizes": sizes})[0] for row in np.eye(before)])  # type: ignore[index]
