"""A BatchNormalization that no layer took in, as a Mul and an Add.

In 16 bits, CUDA's kernel casts its four parameters in every run, which makes five launches.
"""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import array, attribute, operand_orders, operands, rank
from ...graph.notes import PARAMETERS_FOLDED
from ..canonicalize.layer import per_channel
from ..driver import NearMiss, Rewrite
from .base import Fusion, Phase, source


class BatchNormArithmetic(Fusion):
    kind, roots = "BatchNorm as arithmetic", ("BatchNormalization",)
    phase = Phase.BEFORE_LAYOUT

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        builder, covers, (x, gamma, bias, *_) = self.builder, [node], operands(node)
        trailing = (rank(x) or 0) - 2
        # Its mean is then 0, and its variance 1.
        if not PARAMETERS_FOLDED.of(node) or (numbers := array(gamma)) is None or trailing < 0:
            return None
        scale = numbers.astype(np.float64) / np.sqrt(1 + attribute(node, "epsilon"))
        earlier = source(x, node, "Mul") if builder.readers.is_private(x) else None
        for data, factor in operand_orders(earlier) if earlier else ():
            factors = per_channel(factor, len(scale), trailing, x)
            if earlier and factors is not None and data.shape == x.shape:
                x, scale, covers = data, scale * factors, [earlier, node]
                break
        builder.require_type(covers)
        if np.abs(scale).max() > np.finfo(np.float16).max:
            raise NearMiss("its scale is too large")
        shape = (len(scale), *[1] * trailing)
        factor = self.editor.constant(scale.reshape(shape).astype(builder.dtype.numpy()), "norm_scale")
        shift = builder.derived(bias, "by_channel", lambda numbers: numbers.reshape(shape), shape)
        return Rewrite({node.outputs[0]: builder.add("Add", builder.add("Mul", x, factor), shift)}, "Mul", covers)
