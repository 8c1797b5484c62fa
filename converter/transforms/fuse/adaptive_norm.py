"""AdaIN: an instance norm, then a scale and a shift for each channel of each image, as the norm's own parameters.

The batch becomes one image of N * C channels. That is also the one form in which CUDA's kernel is fp32 inside.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import product
from ...graph.nodes import array, attribute, op, operands
from ..driver import Rewrite
from .base import Fusion, uncast

INSTANCE_NORM = "InstanceNormalization"


class _Styled(NamedTuple):
    covers: list[ir.Node]
    parameters: list[ir.Value]


class AdaptiveInstanceNorm(Fusion[_Styled]):
    kind, roots = "adaptive instance norm", (INSTANCE_NORM,)

    def match(self, node: ir.Node) -> _Styled | None:
        x, scale, bias = operands(node)
        if (dims := self.shapes[x]) is None or (uniform(scale), uniform(bias)) != (1, 0):
            return None
        covers, parameters = [node], []
        for kind in ("Mul", "Add"):
            result = covers[-1].outputs[0]
            reader = self.builder.readers.only(result)
            if reader is None or op(reader) != kind or not self.builder.readers.is_private(result):
                return None
            covers.append(reader)
            parameters.append(operands(reader)[reader.inputs[0] is result])
        each_channel = (*dims[:2], *[1] * (len(dims) - 2))
        return _Styled(covers, parameters) if all(self.shapes[each] == each_channel for each in parameters) else None

    def check(self, match: _Styled) -> None:
        self.builder.require_type(match.covers)

    def rewrite(self, match: _Styled) -> Rewrite:
        builder, (norm, _, last), x = self.builder, match.covers, operands(match.covers[0])[0]
        dims = builder.dims(x)
        one_image = (1, product(dims[:2]), *dims[2:])
        inputs = [builder.reshape(x, one_image, last)]
        inputs += [builder.reshape(each, one_image[1:2], last) for each in match.parameters]
        epsilon = attribute(norm, "epsilon", 1e-5)
        result = builder.fused(last, INSTANCE_NORM, inputs, one_image, match.covers, epsilon=epsilon)
        return Rewrite({last.outputs[0]: builder.reshape(result, dims, last)}, INSTANCE_NORM, match.covers)


def uniform(value: ir.Value) -> float | None:
    """The one number that a constant holds everywhere."""
    numbers = array(uncast(value))
    return float(numbers.flat[0]) if numbers is not None and len(np.unique(numbers)) == 1 else None
