"""Where a model reads its sizes from, and how they get to the GPU."""

import onnx_ir as ir

from ...analysis.flow import sources, upstream
from ...analysis.shapes.contents import KNOWN_OPS
from ...analysis.shapes.grids import INTEGERS
from ...analysis.shapes.rules import BROADCASTING
from ...graph.nodes import SHAPE_READERS, op, operands, weight
from ..driver import NearMiss
from ..simplify.shape_arithmetic import earlier_shape
from .base import Fusion, Phase, source

_FILLS = ("ConstantOfShape", "Range")  # These take a size and give a tensor on the GPU.


class EarlyShape(Fusion):
    """A Shape of a tensor that the fusions have left with nothing else to give reads its sizes where they first appear.

    Any other stays: the fusions assume more of the sizes than the graph shows, and only their own ops enforce that.
    """

    kind, roots, is_reported = "early shape", ("Shape",), False
    phase = Phase.LAST

    def prepare(self) -> None:
        self._live = upstream(self.editor.model.graph.outputs, lambda _: True, sources)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        maker = operands(node)[0].producer()
        if maker is None or maker in self._live or node.outputs[0].is_graph_output():
            return None
        return earlier_shape(node, self.builder, spares_cpu=self.target.spares_cpu)


class HostSizes(Fusion):
    """Sizes that take part in the arithmetic, such as the cache's length added to the positions.

    A size is on the CPU, and a GPU op that reads it needs a copy node, for which the runtime refuses CUDA graphs.
    Range reads its bounds on the CPU and writes on the GPU, so `Range(n, n + 1, 1)` is that copy as a kernel.
    """

    kind, roots, is_reported = "sizes on the device", BROADCASTING, False

    def prepare(self) -> None:
        self._on_host: set[ir.Value] = set()

    def visit(self, node: ir.Node) -> None:
        name, values = op(node), [value for value in operands(node) if weight(value) is None]
        follows = values and self._on_host.issuperset(values) and name in KNOWN_OPS and name not in _FILLS
        if name in SHAPE_READERS or follows:
            self._on_host.update(node.outputs)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        if node.outputs[0] in self._on_host or self._on_host.isdisjoint(node.inputs) or self.builder.opset < 11:
            return None
        inputs = [self._on_device(value) or value for value in operands(node)]
        if inputs == operands(node):
            raise NearMiss("what it reads on the CPU is more than one size")
        return self.builder.copy(node, *inputs)

    def _on_device(self, value: ir.Value, depth: int = 0) -> ir.Value | None:
        builder, dims, node = self.builder, self.shapes[value], value.producer()
        if value not in self._on_host or node is None:
            return value
        if dims is None or any(dim != 1 for dim in dims) or depth > 4:
            return None
        if value.dtype in INTEGERS:
            size = builder.reshape(value, ())
            return builder.reshape(builder.add("Range", size, builder.add("Add", size, 1), 1), dims)
        # A float made from sizes: repeat its last few steps on the GPU.
        inputs = [self._on_device(each, depth + 1) for each in operands(node)]
        if op(node) not in ("Cast", "Sqrt", *BROADCASTING) or None in inputs:
            return None
        return builder.repeat(node, *filter(None, inputs))


class GatheredRange(Fusion):
    """The runtime makes a Slice of a Gather that reads a Range, and copies its bounds to the GPU and back."""

    kind, roots, is_reported = HostSizes.kind, ("Gather",), False
    phase = Phase.LAST

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        table, indices = operands(node)
        if source(indices, node, "Range") is None:
            return None
        return self.builder.copy(node, table, self.builder.add("Reshape", indices, [-1]))
