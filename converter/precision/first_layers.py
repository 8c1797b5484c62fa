"""Safety rules for a first layer whose features may be raw, since what follows it hides their size or their offset.

No weight then shows where the real features lie, so no generated sample is like them.
"""

from collections.abc import Iterator

import onnx_ir as ir

from ..analysis.flow import downstream
from ..graph.nodes import FLOAT, attribute, is_tensor, op, operands, rank, readers, size, walk, weight
from ..ops import ELEMENTWISE, HEAVY, MOVEMENT, NORMS

_MOST_FEATURES = 128


def unscaled_features(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """With a norm behind its first layer, a model works on features of any size, such as incomes.

    The Cast then moves behind the norm.
    """

    def activates(node: ir.Node) -> bool:
        is_gate = op(node) == "Mul" and "Sigmoid" in (op(each.producer()) for each in operands(node))
        has_weights = op(node) in ("Add", "PRelu") and any(map(weight, node.inputs))
        is_scaling = op(node) == "Mul" and 1 in map(size, node.inputs)
        return is_gate or has_weights or is_scaling or op(node) in (*ELEMENTWISE, "Reshape", "Transpose")

    for layer in (node for node in _first_layers(model) if op(node) != "Conv"):
        between = downstream(layer.outputs, activates)
        ends = (each for node in (layer, *between) for each in readers(node.outputs[0]))
        norms = [node for node in ends if op(node) in (*NORMS, "BatchNormalization")]
        for node in (layer, *between, *norms) if norms else ():
            yield node, "reads features that may be of any size, since a norm follows"


def offset_features(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """Where a first layer's results lose their neighbours or their mean, features may lie far from 0, as kelvins do.

    The difference would magnify the rounding of the offset.
    """

    def keeps_offset(node: ir.Node) -> bool:
        is_bias = op(node) == "Add" and any(map(weight, node.inputs))
        return is_bias or op(node) in MOVEMENT | {"AveragePool", "GlobalAveragePool", "ReduceMean"}

    for layer in _first_layers(model):
        views = {each for node in (layer, *downstream(layer.outputs, keeps_offset)) for each in node.outputs}
        subtractions = (node for view in views for node in readers(view) if op(node) == "Sub")
        if any(views.issuperset(node.inputs) for node in subtractions):
            yield layer, "reads features that may lie far from 0, since a difference of its results follows"


def _first_layers(model: ir.Model) -> list[ir.Node]:
    """Those that read a few features of a row or a sequence, unless that is the model's only layer."""
    if sum(op(node) in HEAVY for node in walk(model.graph)) < 2:
        return []
    rows = [each for each in model.graph.inputs if is_tensor(each, FLOAT) and rank(each) in (2, 3) and not weight(each)]
    moved = [value for node in downstream(rows, lambda node: op(node) in MOVEMENT) for value in node.outputs]
    return list(dict.fromkeys(node for value in (*rows, *moved) for node in readers(value) if _embeds(node)))


def _embeds(node: ir.Node) -> bool:
    """A layer that keeps its width reads hidden states. One that narrows a sequence reads frames of a spectrum."""
    matrix = weight(node.inputs[1]) if op(node) in ("Conv", "Gemm", "MatMul") else None
    if matrix is None or (len(matrix.shape) != 2 and op(node) != "Conv"):
        return False
    has_outputs_first = op(node) == "Conv" or attribute(node, "transB", 0)
    features, width = matrix.shape.numpy()[:2][:: -1 if has_outputs_first else 1]
    features *= attribute(node, "group", 1)
    return features <= _MOST_FEATURES and (features < width or (features > width and rank(node.inputs[0]) == 2))
