"""The safety rule for a first layer whose features may be raw, since a norm behind it hides their size."""

from collections.abc import Iterator

import onnx_ir as ir

from ..analysis.flow import downstream
from ..graph.nodes import FLOAT, attribute, is_tensor, op, operands, rank, readers, size, walk, weight
from ..ops import ELEMENTWISE, HEAVY, MOVEMENT, NORMS

_MOST_FEATURES = 128


def unscaled_features(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """With a norm behind its first layer, a model works on features of any size, such as incomes, and shows none.

    Only for a few features, and not for a model's only layer. The Cast then moves behind the norm.
    """
    rows = [each for each in model.graph.inputs if is_tensor(each, FLOAT) and rank(each) in (2, 3) and not weight(each)]
    moved = [value for node in downstream(rows, lambda node: op(node) in MOVEMENT) for value in node.outputs]
    has_more_layers = sum(op(node) in HEAVY for node in walk(model.graph)) > 1
    for layer in dict.fromkeys(node for value in (*rows, *moved) for node in readers(value) if _embeds(node)):
        between = downstream(layer.outputs, _activates)
        ends = (each for node in (layer, *between) for each in readers(node.outputs[0]))
        norms = [node for node in ends if op(node) in (*NORMS, "BatchNormalization")]
        for node in (layer, *between, *norms) if norms and has_more_layers else ():
            yield node, "reads features that may be of any size, since a norm follows"


def _activates(node: ir.Node) -> bool:
    is_gate = op(node) == "Mul" and "Sigmoid" in (op(each.producer()) for each in operands(node))
    is_scaling = op(node) == "Mul" and 1 in map(size, node.inputs)
    has_weights = op(node) in ("Add", "PRelu") and any(map(weight, node.inputs))
    return is_gate or is_scaling or has_weights or op(node) in (*ELEMENTWISE, "Reshape", "Transpose")


def _embeds(node: ir.Node) -> bool:
    """A layer that keeps its width reads hidden states. One that narrows a sequence reads frames of a spectrum."""
    matrix = weight(node.inputs[1]) if op(node) in ("Gemm", "MatMul") else None
    if matrix is None or len(matrix.shape) != 2:
        return False
    features, width = matrix.shape.numpy()[:: -1 if attribute(node, "transB", 0) else 1]
    return features <= _MOST_FEATURES and (features < width or (features > width and rank(node.inputs[0]) == 2))
