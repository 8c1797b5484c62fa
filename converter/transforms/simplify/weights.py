"""A layer's weight that is computed from stored ones, as by weight normalisation or a LoRA, is stored as it is used."""

import math
from graphlib import TopologicalSorter
from itertools import count

import numpy as np
import onnx
import onnx_ir as ir

from ...analysis.flow import upstream
from ...analysis.shapes import Shapes
from ...analysis.shapes.known import static_sizes
from ...graph.nodes import FLOAT, attribute, is_tensor, op, operands, weight
from ...graph.notes import PINNED
from ...ops import RESHAPES
from .constants import TINY, ConstantPool

LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# On these, onnx's evaluator and the runtimes agree.
_ARITHMETIC = ("Add", "Div", "MatMul", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub")
_KNOWN = {*_ARITHMETIC, *RESHAPES, "Concat", "ReduceL2", "ReduceMean", "ReduceSum", "Transpose"}
_MOST_NODES = 32


def computed_weight(value: ir.Value, shapes: Shapes, pool: ConstantPool) -> ir.Value | None:
    """Only if that frees as much as it stores: nothing else may read the steps or the large weights."""
    if (
        not is_tensor(value, FLOAT)
        or value.is_graph_output()
        or (sizes := static_sizes(shapes[value], 1 << 31)) is None
    ):
        return None
    steps = count()
    nodes = upstream([value], lambda node: next(steps) < _MOST_NODES and _is_known(node), operands)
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


def _is_known(node: ir.Node) -> bool:
    is_standardising = op(node) == "BatchNormalization" and attribute(node, "training_mode", 0)
    return not PINNED.of(node) and bool(op(node) in _KNOWN or is_standardising)


def _in_order(nodes: dict[ir.Node, None]) -> list[ir.Node]:
    makers: dict[ir.Node | None, list[ir.Node | None]] = {
        node: [each.producer() for each in operands(node)] for node in nodes
    }
    return [node for node in TopologicalSorter(makers).static_order() if node is not None]
