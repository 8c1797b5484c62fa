"""Sizes that take part in the arithmetic, such as the cache's length added to the positions.

A size is on the CPU, and a GPU op that reads it needs a copy node, for which the runtime refuses CUDA graphs.
Range reads its bounds on the CPU and writes on the GPU, so `Range(n, n + 1, 1)` is that copy as a kernel.
"""

import onnx_ir as ir

from ...graph.nodes import SHAPE_READERS, op, operands, weight
from ...graph.shapes import Builder
from ...graph.shapes.contents import KNOWN_OPS
from ...graph.shapes.grids import INTEGERS
from ...graph.shapes.rules import BROADCASTING
from .rewriter import Rewriter

# These take a size and give a tensor on the GPU.
FILLS = ("ConstantOfShape", "Range")


class HostSizes:
    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self._on_host: set[ir.Value] = set()

    def move(self, node: ir.Node) -> None:
        name, values = op(node), [value for value in operands(node) if weight(value) is None]
        hosted = [value for value in values if value in self._on_host]
        if name in SHAPE_READERS or (hosted and hosted == values and name in KNOWN_OPS and name not in FILLS):
            self._on_host.update(node.outputs)
        elif (
            name in BROADCASTING and self.rewriter.editor.opset >= 11 and self.rewriter.target.name in ("cuda", "rocm")
        ):
            for index, value in enumerate(node.inputs):
                if value in hosted and (moved := self._on_device(value, node)) is not None:
                    node.replace_input_with(index, moved)

    def _on_device(self, value: ir.Value, before: ir.Node, depth: int = 0) -> ir.Value | None:
        rewriter, dims, node = self.rewriter, self.rewriter.shapes[value], value.producer()
        if value not in self._on_host or node is None:
            return value
        if dims is None or any(dim != 1 for dim in dims) or depth > 4:
            return None
        if value.dtype is not None and value.dtype in INTEGERS:
            one, size = rewriter.constant(1, value.dtype), rewriter.reshape(value, (), before)
            moved = rewriter.add(before, "Range", size, rewriter.add(before, "Add", size, one), one)
            return rewriter.reshape(moved, dims, before)
        # A float made from sizes: repeat its last few steps on the GPU.
        sources = [self._on_device(each, before, depth + 1) for each in operands(node)]
        if op(node) not in ("Cast", "Sqrt", *BROADCASTING) or None in sources:
            return None
        attributes = {name: each.value for name, each in node.attributes.items()}
        return Builder.add(rewriter, before, op(node), *filter(None, sources), dtype=value.dtype, **attributes)
