"""A convolution with zeros for further input channels, where WebGPU's shader would be wrong without them.

With output channels in fours, and input channels in threes but not in fours, it reads its input three at a time. That
is right for three channels only, even in fp32: https://github.com/microsoft/onnxruntime/issues/29651.
"""

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, operands, weight
from ..driver import Pattern

_PADS_AS_INPUT_SINCE = 11


class ConvChannels(Pattern):
    kind, roots = "Conv channels", ("Conv",)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        data, kernel, *bias = operands(node)
        dims = kernel.shape or self.shapes[kernel] or ()
        sizes = [each for each in dims if isinstance(each, int)]
        if len(dims) not in (3, 4) or len(sizes) < len(dims) or not _is_misread(node, sizes):
            return None
        before, after = [0] * len(sizes), [0, -sizes[1] % 4, *[0] * (len(sizes) - 2)]
        shape = [size + more for size, more in zip(sizes, after, strict=True)]

        def with_zeros(contents: np.ndarray) -> np.ndarray:
            return np.pad(contents, list(zip(before, after, strict=True)))

        def padded(value: ir.Value) -> ir.Value:
            if weight(value) is not None and value is kernel:
                return self.editor.derive(with_zeros, [value], f"{value.name}_padded", shape=shape)
            if self.builder.opset < _PADS_AS_INPUT_SINCE:
                return self.builder.add("Pad", value, pads=before + after)
            return self.builder.add("Pad", value, before + after)

        return self.builder.copy(node, padded(data), padded(kernel), *bias)


def _is_misread(conv: ir.Node, sizes: list[int]) -> bool:
    """A grouped convolution has another shader, and so has one that is a matrix product."""
    outputs, inputs, *window = sizes
    is_product = {*window, *attribute(conv, "strides", ())} == {1} and not any(attribute(conv, "pads", ()))
    is_in_threes = inputs > 3 and inputs % 3 == 0 and inputs % 4 != 0
    return is_in_threes and outputs % 4 == 0 and attribute(conv, "group", 1) == 1 and not is_product
