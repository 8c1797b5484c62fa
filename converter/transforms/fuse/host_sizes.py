"""Sizes that take part in the arithmetic, such as the cache's length added to the positions.

A size is on the CPU, and a GPU op that reads it needs a copy node, for which the runtime refuses CUDA graphs.
Range reads its bounds on the CPU and writes on the GPU, so `Range(n, n + 1, 1)` is that copy as a kernel.
"""

import onnx_ir as ir

from ...analysis.shapes import Builder
from ...analysis.shapes.contents import KNOWN_OPS
from ...analysis.shapes.grids import INTEGERS
from ...analysis.shapes.rules import BROADCASTING
from ...graph.nodes import SHAPE_READERS, attributes, op, operands, weight
from ..driver import NearMiss, Rewrite
from .base import Fusion, FusionBuilder, source

# These take a size and give a tensor on the GPU.
FILLS = ("ConstantOfShape", "Range")


class HostSizes(Fusion[ir.Node]):
    kind, roots, is_reported = "sizes on the device", BROADCASTING, False

    def __init__(self, builder: FusionBuilder) -> None:
        super().__init__(builder)
        self._on_host: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> None:
        name, values = op(node), [value for value in operands(node) if weight(value) is None]
        follows = values and self._on_host.issuperset(values) and name in KNOWN_OPS and name not in FILLS
        if name in SHAPE_READERS or follows:
            self._on_host.update(node.outputs)

    def match(self, node: ir.Node) -> ir.Node | None:
        is_mixed = node.outputs[0] not in self._on_host and not self._on_host.isdisjoint(node.inputs)
        return node if is_mixed and self.builder.editor.opset >= 11 else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        inputs = [self._on_device(value, match) or value for value in operands(match)]
        if inputs == operands(match):
            raise NearMiss("what it reads on the CPU is more than one size")
        return Rewrite({match.outputs[0]: self.builder.editor.copy(match, *inputs)})

    def _on_device(self, value: ir.Value, before: ir.Node, depth: int = 0) -> ir.Value | None:
        builder, dims, node = self.builder, self.builder.shapes[value], value.producer()
        if value not in self._on_host or node is None:
            return value
        if dims is None or any(dim != 1 for dim in dims) or depth > 4:
            return None
        if value.dtype is not None and value.dtype in INTEGERS:
            one, size = builder.constant(1, value.dtype), builder.reshape(value, (), before)
            moved = builder.add(before, "Range", size, builder.add(before, "Add", size, one), one)
            return builder.reshape(moved, dims, before)
        # A float made from sizes: repeat its last few steps on the GPU.
        sources = [self._on_device(each, before, depth + 1) for each in operands(node)]
        if op(node) not in ("Cast", "Sqrt", *BROADCASTING) or None in sources:
            return None
        return Builder.add(builder, before, op(node), *filter(None, sources), dtype=value.dtype, **attributes(node))


class GatheredRange(Fusion[ir.Node]):
    """The runtime makes a Slice of a Gather that reads a Range, and copies its bounds to the GPU and back."""

    kind, roots, is_reported = HostSizes.kind, ("Gather",), False

    def match(self, node: ir.Node) -> ir.Node | None:
        return node if source(node.inputs[1], node, "Range") else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        table, indices = operands(match)
        apart = self.builder.add(match, "Reshape", indices, self.builder.constant([-1]))
        return Rewrite({match.outputs[0]: self.builder.editor.copy(match, table, apart)})
