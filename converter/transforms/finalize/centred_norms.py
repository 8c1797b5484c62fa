"""An fp32 norm on data less its mean, where the kernel takes the variance as E[x^2] - E[x]^2.

That loses the variance of data whose mean is hundreds of times its spread, as a depth map's or a price's may be. In 16
bits the check emulates the loss, so the repair takes such a norm to fp32. There the check would not see it.
"""

import onnx_ir as ir

from ...graph.nodes import FLOAT, attribute, is_tensor, op, operands, rank, scalar
from ..driver import Pattern


class CentredNorms(Pattern):
    kind, roots = "centred norms", ("InstanceNormalization", "LayerNormalization")

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        x, *parameters = operands(node)
        if not is_tensor(x, FLOAT) or _is_centred(x) or any(each.name for each in node.outputs[1:]):
            return None
        first = 2 if op(node) == "InstanceNormalization" else attribute(node, "axis", -1)
        if (end := 0 if first < 0 else rank(x)) is None:
            return None
        mean = self.builder.add("ReduceMean", x, axes=list(range(first, end)))
        return self.builder.copy(node, self.builder.add("Sub", x, mean, shape=x.shape), *parameters)


def _is_centred(x: ir.Value) -> bool:
    if (scaling := x.producer()) is not None and op(scaling) == "Mul" and scalar(scaling.inputs[1]) is not None:
        x = operands(scaling)[0]
    if (difference := x.producer()) is None or op(difference) != "Sub":
        return False
    data, mean = operands(difference)
    return (maker := mean.producer()) is not None and op(maker) == "ReduceMean" and maker.inputs[0] is data
