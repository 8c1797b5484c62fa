"""The tensors whose padding may be NaN, which a factor of zero does not hide."""

import onnx_ir as ir

from ...graph.nodes import attribute, label, op, operand, operands, scalar
from ...ops import BIAS_INPUT, RESHAPES
from ...ops.attention import ATTENTION
from ..fills import FillFinder
from ..flow import downstream, upstream
from .entries import Entries

_POLES = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0}  # The input that must not be zero.


class Nans:
    def __init__(self, entries: Entries) -> None:
        masks = entries.contract.masks
        self._entries, self._fills, self._causes = entries, FillFinder(), dict[ir.Value, str]()
        self._masked = {*masks, *(each for node in downstream(masks) for each in node.outputs)}

    def learn(self, node: ir.Node, result: ir.Value) -> None:
        """For each result that has padding, in the graph's order."""
        if cause := self.read_by(node):
            self._causes[result] = cause
        elif self._may_make_nan(node):
            self._causes[result] = label(node)

    def read_by(self, node: ir.Node) -> str | None:
        """The label of a node that may have put NaN into the padding of one of this node's inputs."""
        return next(filter(None, map(self._causes.get, operands(node))), None)

    def _may_make_nan(self, node: ir.Node) -> bool:
        """In the padding. That differs from a real entry only where it is made from a mask."""
        entries, name = self._entries, op(node)
        if name in _POLES and (name != "Pow" or (scalar(node.inputs[1]) or -1) < 0):
            value = operands(node)[_POLES[name]]
            return value in self._masked and bool(entries.layouts.get(value)) and not _is_kept_from_zero(value)
        if name == "Softmax" and all(op(each) != "IsNaN" for each in node.outputs[0].consumers()):
            scores, axis = node.inputs[0], attribute(node, "axis", -1)
        elif name in BIAS_INPUT and name != ATTENTION:  # The standard op gives zeros for a row of -inf.
            scores, axis = operand(node, BIAS_INPUT[name]), -1
        else:
            return False
        if scores is None or not entries.layouts.get(scores) or not self._fills.of(scores).has_infinite:
            return False
        axis %= len(entries.dims(scores))
        rows, some = [each for each in entries.layouts[scores] if each != axis], entries.shapes.unknowns.fresh()
        return not any(entries.keeps(scores, {axis: key}, key, *rows) for key in (some, 0))


def _is_kept_from_zero(value: ir.Value) -> bool:
    """By an epsilon or a floor, as in a norm, or as an exponential is."""
    steps = upstream([value], lambda node: op(node) in (*RESHAPES, "Cast", "Expand", "Pow", "Sqrt"))
    makers = [value.producer(), *(operands(node)[0].producer() for node in steps)]
    floors = (node for node in makers if node is not None and op(node) in ("Add", "Clip", "Max"))
    return "Exp" in map(op, makers) or any(scalar(each) for node in floors for each in node.inputs[:2])
