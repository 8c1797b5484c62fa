"""A stored bias such as ALiBi's grows with the distance. At 1000, fp16 rounds a score by a quarter."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ...analysis.flow import downstream, float_sources, upstream
from ...graph.nodes import array, op, scalar, walk
from ...ops import MOVEMENT

_LARGE = 128
_LEVELS = 8  # A mask has one or two large values. A bias has a slope.
_READ = 1 << 26


def stored_biases(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    def carries(node: ir.Node) -> bool:
        is_scaling = op(node) in ("Div", "Mul") and any(scalar(value) for value in node.inputs)
        return is_scaling or op(node) in MOVEMENT | {"Add", "Cast", "Max", "Softmax", "Sub"}

    softmaxes = dict.fromkeys(node for node in walk(model.graph) if op(node) == "Softmax")
    region = upstream((node.inputs[0] for node in softmaxes), lambda node: node not in softmaxes and carries(node))
    tables = dict.fromkeys(value for node in region for value in float_sources(node))
    for node in downstream(filter(_has_slope, tables), lambda node: node in region or node in softmaxes):
        yield node, "adds a large stored bias to attention scores"


def _has_slope(value: ir.Value) -> bool:
    contents = array(value, _READ)
    return contents is not None and len(np.unique(contents[np.abs(contents) >= _LARGE])) >= _LEVELS
