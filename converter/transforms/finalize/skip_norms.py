"""The Skip norm in the place of an RMSNorm, for a provider that fuses none itself."""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, attribute, operands, size
from ...ops.composites import STANDARD_SINCE
from ...ops.norms import SKIP_RMS_NORM
from ..driver import Pattern
from .gemm_rows import ALLOWZERO_SINCE


class RmsNormKernel(Pattern):
    """Below the standard op's opset, an RMSNorm is one kernel only as the Skip norm with a skip of zeros."""

    kind, roots = "RMSNorm kernel", ("RMSNormalization",)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        builder, (x, scale) = self.builder, operands(node)[:2]
        if node.domain != COMPOSITE_DOMAIN or not ALLOWZERO_SINCE <= builder.opset < STANDARD_SINCE[node.op_type]:
            return None
        if attribute(node, "axis", -1) != -1 or not (width := size(scale)) or len(scale.shape or ()) != 1:
            return None
        if list(x.shape or ())[-1:] != [width] and width == 1:
            return None
        zeros = builder.constant(np.zeros((1, 1, width)), x.dtype or FLOAT)
        rows = builder.add("Reshape", x, [-1, 1, width])
        normed = builder.add(SKIP_RMS_NORM, rows, zeros, scale, epsilon=attribute(node, "epsilon", 1e-5))
        return builder.add("Reshape", normed, builder.add("Shape", x), allowzero=1)
