"""AdaIN: an instance norm, then a scale and a shift for each channel of each image, as the norm's own parameters.

The batch becomes one image of N * C channels. That is also the one form in which CUDA's kernel is fp32 inside.
"""

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import product
from ...graph.nodes import array, attribute, op, operands, other_operand
from ..driver import Rewrite
from .base import Fusion, Phase, uncast

INSTANCE_NORM = "InstanceNormalization"


class AdaptiveInstanceNorm(Fusion):
    kind, roots = "adaptive instance norm", (INSTANCE_NORM,)
    phase = Phase.BEFORE_LAYOUT

    def rewrite(self, node: ir.Node) -> Rewrite | None:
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
            parameters.append(other_operand(reader, result))
        each_channel = (*dims[:2], *[1] * (len(dims) - 2))
        if any(self.shapes[each] != each_channel for each in parameters):
            return None
        builder, one_image = self.builder.at(covers[-1]), (1, product(dims[:2]), *dims[2:])
        builder.require_type(covers)
        inputs = [builder.reshape(x, one_image), *(builder.reshape(each, one_image[1:2]) for each in parameters)]
        result = builder.fused(INSTANCE_NORM, inputs, one_image, covers, epsilon=attribute(node, "epsilon", 1e-5))
        return Rewrite({covers[-1].outputs[0]: builder.reshape(result, dims)}, INSTANCE_NORM, covers)


def uniform(value: ir.Value) -> float | None:
    """The one number that a constant holds everywhere."""
    numbers = array(uncast(value))
    return float(numbers.flat[0]) if numbers is not None and len(np.unique(numbers)) == 1 else None
