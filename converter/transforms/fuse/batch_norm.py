"""A BatchNormalization that no layer took in, as a Mul and an Add.

In 16 bits, CUDA's kernel casts its four parameters in every run, which makes five launches.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import array, attribute, operands, rank
from ...graph.notes import PARAMETERS_FOLDED
from ..canonicalize.layer import per_channel
from ..driver import NearMiss, Rewrite
from .base import Fusion, source


class _Line(NamedTuple):
    x: ir.Value
    scale: np.ndarray
    covers: list[ir.Node]


class BatchNormArithmetic(Fusion[_Line]):
    kind, roots = "BatchNorm as arithmetic", ("BatchNormalization",)

    def match(self, node: ir.Node) -> _Line | None:
        x, gamma = operands(node)[:2]
        # Its mean is then 0, and its variance 1.
        if not PARAMETERS_FOLDED.of(node) or (numbers := array(gamma)) is None or (rank(x) or 0) < 2:
            return None
        scale = numbers.astype(np.float64) / np.sqrt(1 + attribute(node, "epsilon"))
        earlier = source(x, node, "Mul") if self.builder.readers.is_private(x) else None
        for data, factor in (operands(earlier), operands(earlier)[::-1]) if earlier else ():
            factors = per_channel(factor, len(scale), (rank(x) or 0) - 2, x)
            if earlier and factors is not None and data.shape == x.shape:
                return _Line(data, scale * factors, [earlier, node])
        return _Line(x, scale, [node])

    def check(self, match: _Line) -> None:
        self.builder.require_type(match.covers)
        if np.abs(match.scale).max() > np.finfo(np.float16).max:
            raise NearMiss("its scale is too large")

    def rewrite(self, match: _Line) -> Rewrite:
        builder, norm = self.builder, match.covers[-1]
        shape, bias = (len(match.scale), *[1] * ((rank(match.x) or 0) - 2)), operands(norm)[2]
        scale = builder.editor.constant(match.scale.reshape(shape).astype(builder.dtype.numpy()), "norm_scale")
        shift = builder.derived(bias, "by_channel", lambda numbers: numbers.reshape(shape), shape)
        result = builder.add(norm, "Add", builder.add(norm, "Mul", match.x, scale), shift)
        return Rewrite({norm.outputs[0]: result}, "Mul", match.covers)
