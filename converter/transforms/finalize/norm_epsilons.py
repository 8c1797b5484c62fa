"""An InstanceNormalization with the default epsilon, on data that is scaled to match.

WebGPU's shader for that op has the epsilon written into it, to six decimals, and the first such shader serves all later
nodes of the process. Rescaling a norm's input changes its epsilon, so a model that ran there before may no longer.
"""

import math

import onnx_ir as ir

from ...graph.nodes import FLOAT, attribute, is_low, op, operands, walk
from ..driver import Pattern

_DEFAULT = 1e-5
_LEAST = 1e-18  # It stands for none, and leaves fp32 room for the scaled squares.


class DefaultEpsilon(Pattern):
    kind, roots = "default epsilon", ("InstanceNormalization",)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        x, builder = operands(node)[0], self.builder
        if _is_same(_epsilon(node), _DEFAULT) or not (x.dtype == FLOAT or is_low(x)):
            return None
        wide, *parameters = (builder.cast(each, FLOAT) for each in operands(node))
        scaled = builder.add("Mul", wide, math.sqrt(_DEFAULT / _epsilon(node)), shape=x.shape)
        result = builder.copy(node, scaled, *parameters, epsilon=_DEFAULT)
        result.type, result.shape = scaled.type, x.shape
        return builder.cast(result, x.dtype or FLOAT)


class OneEpsilon(DefaultEpsilon):
    """For a target that is only sometimes WebGPU: norms that agree on an epsilon of six decimals stay as they are."""

    kind = "one epsilon"

    def prepare(self) -> None:
        epsilons = [_epsilon(node) for node in walk(self.editor.model.graph) if op(node) in self.roots]
        self._are_safe = all(_is_same(each, round(epsilons[0], 6)) for each in epsilons)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        return None if self._are_safe else super().rewrite(node)


def _epsilon(norm: ir.Node) -> float:
    return float(max(attribute(norm, "epsilon", _DEFAULT), _LEAST))


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6)
