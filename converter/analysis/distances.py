"""Outputs that say how far a network's result is from its target, as an anomaly score does.

Training drives such a distance towards 0 on real inputs. The subtraction then magnifies the layers' rounding, by a
factor that no generated sample shows: to such a model, each of those is an anomaly.
"""

from itertools import permutations

import onnx_ir as ir

from ..graph.nodes import op, operands, readers, scalar, size, walk, weight
from ..ops import HEAVY, RESHAPES
from .flow import downstream, is_plain, upstream
from .shapes import shapes_of

_MAGNITUDES = ("Abs", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_INSENSITIVE = ("ArgMin", "Exp", "LogSoftmax", "Softmax")  # To the relative error of a distance near 0.


def distance_outputs(model: ir.Model) -> list[ir.Value]:
    gaps = [node for node in walk(model.graph) if op(node) == "Sub" and _only_size_counts(node.outputs[0])]
    trained = (gap for gap in gaps for a, b in permutations(operands(gap)) if _is_trained(gap, a, b, model))
    after = downstream((node.outputs[0] for node in trained), _carries)
    return [value for value in model.graph.outputs if value.producer() in after]


def _carries(node: ir.Node) -> bool:
    """A Conv of one channel may blur a map of distances."""
    is_blur = op(node) == "Conv" and (kernel := weight(node.inputs[1])) is not None and kernel.shape[:2] == (1, 1)
    return is_blur or (is_plain(node) and op(node) not in _INSENSITIVE)


def _only_size_counts(gap: ir.Value) -> bool:
    def takes_size(node: ir.Node) -> bool:
        if op(node) in RESHAPES:
            return _only_size_counts(node.outputs[0])
        if op(node) == "Add" and any(map(scalar, node.inputs)):  # torch's pairwise_distance adds an epsilon.
            return _only_size_counts(node.outputs[0])
        if op(node) == "Pow":
            return scalar(node.inputs[1]) == 2
        return op(node) in _MAGNITUDES or (op(node) == "Mul" and node.inputs[0] is node.inputs[1])

    return bool(readers(gap)) and all(map(takes_size, readers(gap)))


def _is_trained(gap: ir.Node, result: ir.Value, target: ir.Value, model: ir.Model) -> bool:
    """Whether layers make the result, and its target is one stored centre, or is made from the same inputs.

    Distances to many centres, or between two inputs, are mostly large.
    """
    (own_layers, own_inputs), (layers, inputs) = _origins(result), _origins(target)
    if own_layers <= layers or not own_inputs:
        return False
    if inputs:
        return inputs == own_inputs
    shapes = shapes_of(model)
    return size(target) != 1 and shapes[result] == shapes[gap.outputs[0]]


def _origins(value: ir.Value) -> tuple[set[ir.Node], set[ir.Value]]:
    """The layers and the graph's inputs that it comes from."""
    nodes = upstream([value], lambda _: True, operands)
    read = {value, *(each for node in nodes for each in operands(node))}
    fed = {each for each in read if each.is_graph_input() and weight(each) is None}
    return {node for node in nodes if op(node) in HEAVY}, fed
