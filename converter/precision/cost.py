"""What a node costs to run, from the shapes seen on the samples. Without them, a dynamic axis counts as 1."""

import math
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from ..graph.nodes import FLOAT, attribute, key, op, operand, walk
from ..ops import HEAVY
from .plan import Ranges

# On a GPU, reading and writing an element takes about as long as this many multiply-adds.
_ELEMENT = 100


def arithmetic(model: ir.Model, ranges: Ranges) -> dict[str, int]:
    """The multiply-adds of each heavy op that has float32 data."""
    nodes = (node for node in walk(model.graph) if op(node) in HEAVY and any(v.dtype == FLOAT for v in node.outputs))
    return {key(node): multiply_adds(node, partial(_dims, ranges=ranges)) for node in nodes}


def costs(model: ir.Model, ranges: Ranges) -> dict[str, int]:
    """Each node's arithmetic and memory traffic together, in multiply-adds."""
    heavy = arithmetic(model, ranges)
    return {
        key(node): heavy.get(key(node), 0) + _ELEMENT * math.prod(_dims(node.outputs[0], ranges))
        for node in walk(model.graph)
    }


def _dims(value: ir.Value | None, ranges: Ranges) -> list[int]:
    if value is not None and value.name in ranges:
        return list(ranges[str(value.name)].shape) or [1]
    return [dim if isinstance(dim, int) else 1 for dim in (value and value.shape) or [1]]


def multiply_adds(node: ir.Node, dims: Callable[[ir.Value | None], list[int]]) -> int:
    data, weights, result = map(dims, (operand(node, 0), operand(node, 1), node.outputs[0]))
    match op(node):
        case "Conv" | "DeformConv":
            return math.prod(result) * math.prod(weights[1:])
        case "ConvTranspose":
            return math.prod(data) * math.prod(weights[1:])
        case "LSTM" | "GRU" | "RNN":
            return math.prod(data[:2]) * (math.prod(weights) + math.prod(dims(operand(node, 2))))
        case "Gemm" if attribute(node, "transA", 0):
            return math.prod(result) * data[0]
        case "MatMul" if len(result) == 1 and len(weights) == 2:
            return math.prod(data[:-1]) * math.prod(weights)
    return math.prod(result) * data[-1]
