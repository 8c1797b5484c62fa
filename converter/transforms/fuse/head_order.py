"""A Transpose that only puts heads in another order goes into the weights that make or read them."""

import math

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, op, operands, producer, weight
from ...ops import NORMS
from ...ops.attention import ROTARY
from ..driver import Rewrite
from .base import Fusion, Phase, linear, source
from .layout import LONGEST_CHAIN, scaling


class HeadOrder(Fusion):
    kind, roots, is_reported = "head order", ("Transpose",), False
    phase = Phase.AFTER_ATTENTION

    def rewrite(self, node: ir.Node) -> Rewrite | ir.Value | None:
        dims, order = self.shapes[node.inputs[0]] or (), list(attribute(node, "perm", ()))
        moved = [axis for axis, each in enumerate(order) if axis != each]
        if len(dims) != len(order) or not moved or moved[-1] == len(dims) - 1:
            return None
        sizes = [each for each in dims[moved[0] :] if isinstance(each, int)]
        if len(sizes) != len(dims) - moved[0] or math.prod(sizes) > 1 << 16:
            return None
        # For each place along the heads of the result, where it was in the input.
        columns = np.arange(math.prod(sizes)).reshape(sizes).transpose([each - moved[0] for each in order[moved[0] :]])
        return self._before(node, columns.ravel(), sizes[-1]) or self._after(node, columns.ravel())

    def _before(self, node: ir.Node, columns: np.ndarray, depth: int) -> ir.Value | None:
        builder, chain = self.builder, [node]
        while len(chain) < LONGEST_CHAIN:
            value = scaled[0] if (scaled := scaling(chain[-1])) else operands(chain[-1])[0]
            if builder.readers.only(value) is not chain[-1]:
                return None
            if (layer := linear(value, node, builder)) is not None:
                fits = builder.dims(layer.matrix)[1] == len(columns) and self._is_own(layer.nodes[0])
                return self._into_projection([*layer.nodes, *chain[:0:-1]], columns) if fits else None
            earlier = source(value, node, "Div", "Mul", "Reshape", ROTARY, *NORMS)
            if earlier is None or not self._treats_heads_alike(earlier, len(columns), depth):
                return None
            chain.append(earlier)
        return None

    def _treats_heads_alike(self, node: ir.Node, whole: int, depth: int) -> bool:
        width = (self.shapes[node.outputs[0]] or (0,))[-1]
        if op(node) == ROTARY:
            return width == whole == attribute(node, "num_heads", 0) * depth
        if op(node) in ("LayerNormalization", "RMSNormalization"):
            is_shared = all(self.shapes[each] == (depth,) for each in operands(node)[1:])
            return width == depth and attribute(node, "axis", -1) == -1 and is_shared and len(node.outputs) == 1
        return op(node) == "Reshape" or scaling(node) is not None

    def _after(self, node: ir.Node, columns: np.ndarray) -> Rewrite | None:
        value = node.outputs[0]
        while op(reader := self.builder.readers.only(value)) == "Reshape":
            assert reader is not None
            value = reader.outputs[0]
        if reader is None or op(reader) != "MatMul" or not self._is_own(reader):
            return None
        builder, (data, matrix) = self.builder.at(reader), operands(reader)
        if not self.shapes[value] or builder.dims(matrix)[:-1] != (len(columns),):
            return None
        flat = builder.reshape(operands(node)[0], builder.dims(data))
        return Rewrite({reader.outputs[0]: builder.copy(reader, flat, self._reordered(matrix, columns.argsort(), 0))})

    def _is_own(self, product: ir.Node) -> bool:
        """A matrix that is shared, as by the branches of a merged decoder, would be stored twice."""
        matrix = operands(product)[1]
        return weight(matrix) is not None and self.builder.readers.is_private(matrix)

    def _into_projection(self, chain: list[ir.Node], columns: np.ndarray) -> ir.Value:
        """`chain` has the nodes from the projection up to the Transpose."""
        builder, product = self.builder, chain[0]
        new: dict[ir.Value | None, ir.Value] = {}
        for each in chain:
            is_layer = each is product or (op(each) == "Add" and product.outputs[0] in each.inputs)
            weights = {
                value: self._reordered(value, columns, -1) for value in operands(each) if is_layer and weight(value)
            }
            copy = new[each.outputs[0]] = builder.copy(each, *((new | weights).get(v, v) for v in each.inputs))
            producer(copy).domain = each.domain
            builder.declare(copy, self.shapes[each.outputs[0]])
        return builder.add("Reshape", copy, builder.vector(builder.dims(builder.node.outputs[0])))

    def _reordered(self, value: ir.Value, order: np.ndarray, axis: int) -> ir.Value:
        return self.editor.derive(lambda each: each.take(order, axis), [value], f"{value.name}_reordered")
