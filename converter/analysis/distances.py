"""Outputs that say how far a network's result is from its target, as an anomaly score does.

Training drives such a distance towards 0 on real inputs. The subtraction then magnifies the layers' rounding, by a
factor that no generated sample shows: to such a model, each of those is an anomaly.
"""

from itertools import permutations

import onnx_ir as ir

from ..graph.nodes import op, operands, readers, scalar, size, walk, weight
from ..ops import HEAVY, MOVEMENT
from .flow import Test, downstream, float_sources, is_plain, learned, upstream
from .shapes import shapes_of

_MAGNITUDES = ("Abs", "Pow", "ReduceL1", "ReduceL2", "ReduceSumSquare")
_PRODUCTS = ("Einsum", "Gemm", "MatMul", "Mul")
_INSENSITIVE = ("ArgMin", "Exp", "LogSoftmax", "Softmax")  # To the relative error of a distance near 0.


def distance_outputs(model: ir.Model) -> list[ir.Value]:
    """One that is summed with other learned terms, as in a likelihood, is a small part of that sum."""
    nodes = list(walk(model.graph))
    distances = {*_lengths_of_gaps(nodes, model), *filter(_is_cosine_distance, nodes)}
    if not distances:
        return []
    features = learned(model)
    for node in nodes:
        makers = {each for value in float_sources(node) if (each := value.producer()) in features or each in distances}
        if makers and (makers <= distances or (op(node) == "If" and makers & distances)) and _carries(node):
            distances.add(node)
    return [value for value in model.graph.outputs if value.producer() in distances]


def _carries(node: ir.Node) -> bool:
    """A Conv of one channel may blur a map of distances."""
    is_blur = op(node) == "Conv" and (kernel := weight(node.inputs[1])) is not None and kernel.shape[:2] == (1, 1)
    is_complement = op(node) == "Exp" and "Sub" in map(op, readers(node.outputs[0]))  # As in 1 - exp(-distance).
    return is_blur or is_complement or (is_plain(node) and op(node) not in _INSENSITIVE)


def _lengths_of_gaps(nodes: list[ir.Node], model: ir.Model) -> list[ir.Node]:
    found = [node for node in nodes if op(node) == "Sub" and op(operands(node)[1].producer()) != "ReduceMean"]
    reads = [value for node in _lengths(found, _keeps_gap) for value in operands(node)]
    measured = {*reads, *(value for node in upstream(reads, _keeps_gap) for value in operands(node))}
    found = [node for node in found if node.outputs[0] in measured]
    # Under a covariance, a centre is the mean of features that no training has drawn to it.
    centred = [node for node in found if _has_centre(node, model)]
    from_centres = _lengths(centred, lambda node: is_plain(node) and _keeps_gap(node))
    return [*from_centres, *_lengths(list(filter(_has_target, found)), _keeps_gap)]


def _keeps_gap(node: ir.Node) -> bool:
    """It may be moved, weighted, or given an epsilon, as by torch's `pairwise_distance`."""
    is_weighted = op(node) == "Div" or (op(node) in _PRODUCTS and any(map(weight, node.inputs)))
    return is_weighted or op(node) in MOVEMENT or (op(node) == "Add" and any(map(scalar, node.inputs)))


def _lengths(subtractions: list[ir.Node], through: Test) -> list[ir.Node]:
    kept = downstream((node.outputs[0] for node in subtractions), through)
    gaps = dict.fromkeys(value for node in (*subtractions, *kept) for value in node.outputs)
    return [
        node
        for gap in gaps
        for node in readers(gap)
        if (op(node) in _MAGNITUDES and gap is node.inputs[0])
        or (op(node) in _PRODUCTS and sum(each in gaps for each in node.inputs) > 1)
    ]


def _is_cosine_distance(node: ir.Node) -> bool:
    if op(node) != "Sub" or scalar(node.inputs[0]) != 1:
        return False
    steps = upstream(node.inputs[1:], lambda each: op(each) in (*MOVEMENT, "Div", "ReduceMean", "ReduceSum"))
    products = (operands(each)[0].producer() for each in steps if op(each) == "ReduceSum")
    return any(each is not None and op(each) == "Mul" and _has_target(each) for each in products)


def _has_target(node: ir.Node) -> bool:
    """Whether layers make one operand, and the other is their own input or another network's result for it.

    Distances between two inputs, or between two heads of one network, are mostly large.
    """
    for (layers, inputs), (other_layers, other_inputs) in permutations(map(_origins, operands(node))):
        if layers and inputs and inputs == other_inputs and (other_layers < layers or layers.isdisjoint(other_layers)):
            return True
    return False


def _has_centre(sub: ir.Node, model: ir.Model) -> bool:
    """Whether layers make one operand, and the other is one stored point. Most of many centres are far away."""
    for result, centre in permutations(operands(sub)):
        if (size(centre) or 0) > 1 and not _origins(centre)[1] and all(_origins(result)):
            return shapes_of(model)[result] == shapes_of(model)[sub.outputs[0]]
    return False


def _origins(value: ir.Value) -> tuple[set[ir.Value], set[ir.Value]]:
    """The layers that it comes from, each by its weights, and the graph's inputs. A code that is picked has neither."""
    nodes = upstream([value], lambda node: op(node) != "ArgMin", operands)
    read = {value, *(each for node in nodes for each in operands(node))}
    fed = {each for each in read if each.is_graph_input() and weight(each) is None}
    return {operands(node)[:2][-1] for node in nodes if op(node) in HEAVY}, fed
