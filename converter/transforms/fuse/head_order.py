"""A Transpose that only puts heads in another order goes into the weights that make or read them."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...graph.nodes import attribute, op, operands, producer, weight
from ...ops import NORMS
from ..driver import Rewrite
from .base import Fusion, source
from .layout import LONGEST_CHAIN, scaling
from .linear import linear
from .rotary import CONTRIB


class _Shuffle(NamedTuple):
    node: ir.Node
    columns: np.ndarray
    """For each place along the heads of the result, where it was in the input."""
    earlier: list[ir.Node]
    """From a projection up to the Transpose. If there are none, the order goes into `product`."""
    product: ir.Node


class HeadOrder(Fusion[_Shuffle]):
    kind, roots, is_reported = "head order", ("Transpose",), False

    def match(self, node: ir.Node) -> _Shuffle | None:
        dims, order = self.shapes[node.inputs[0]] or (), list(attribute(node, "perm", ()))
        moved = [axis for axis, each in enumerate(order) if axis != each]
        if len(dims) != len(order) or not moved or moved[-1] == len(dims) - 1:
            return None
        sizes = [each for each in dims[moved[0] :] if isinstance(each, int)]
        if len(sizes) != len(dims) - moved[0] or math.prod(sizes) > 1 << 16:
            return None
        columns = np.arange(math.prod(sizes)).reshape(sizes).transpose([each - moved[0] for each in order[moved[0] :]])
        return self._before(node, columns.ravel(), sizes[-1]) or self._after(node, columns.ravel())

    def _before(self, node: ir.Node, columns: np.ndarray, depth: int) -> _Shuffle | None:
        builder, chain = self.builder, [node]
        while len(chain) < LONGEST_CHAIN:
            value = scaled[0] if (scaled := scaling(chain[-1])) else operands(chain[-1])[0]
            if builder.readers.only(value) is not chain[-1]:
                return None
            if (layer := linear(value, node, builder)) is not None:
                fits = builder.dims(layer.matrix)[1] == len(columns) and self._is_own(layer.nodes[0])
                return _Shuffle(node, columns, [*layer.nodes, *chain[:0:-1]], layer.nodes[0]) if fits else None
            earlier = source(value, node, "Div", "Mul", "Reshape", CONTRIB, *NORMS)
            if earlier is None or not self._treats_heads_alike(earlier, len(columns), depth):
                return None
            chain.append(earlier)
        return None

    def _treats_heads_alike(self, node: ir.Node, whole: int, depth: int) -> bool:
        width = (self.shapes[node.outputs[0]] or (0,))[-1]
        if op(node) == CONTRIB:
            return width == whole == attribute(node, "num_heads") * depth
        if op(node) in ("LayerNormalization", "RMSNormalization"):
            is_shared = all(self.shapes[each] == (depth,) for each in operands(node)[1:])
            return width == depth and attribute(node, "axis", -1) == -1 and is_shared and len(node.outputs) == 1
        return op(node) == "Reshape" or scaling(node) is not None

    def _after(self, node: ir.Node, columns: np.ndarray) -> _Shuffle | None:
        value = node.outputs[0]
        while op(reader := self.builder.readers.only(value)) == "Reshape":
            assert reader is not None
            value = reader.outputs[0]
        if reader is None or op(reader) != "MatMul" or not self._is_own(reader):
            return None
        fits = self.shapes[value] and self.builder.dims(reader.inputs[1])[:-1] == (len(columns),)
        return _Shuffle(node, columns, [], reader) if fits else None

    def _is_own(self, product: ir.Node) -> bool:
        """A matrix that is shared, as by the branches of a merged decoder, would be stored twice."""
        matrix = operands(product)[1]
        return weight(matrix) is not None and self.builder.readers.is_private(matrix)

    def rewrite(self, match: _Shuffle) -> Rewrite:
        (node, columns, earlier, product), builder = match, self.builder

        def reordered(value: ir.Value, order: np.ndarray, axis: int) -> ir.Value:
            return builder.editor.derive(lambda each: each.take(order, axis), [value], f"{value.name}_reordered")

        if not earlier:
            data, matrix = operands(product)
            flat = builder.reshape(operands(node)[0], builder.dims(data), product)
            return Rewrite(
                {product.outputs[0]: builder.editor.copy(product, flat, reordered(matrix, columns.argsort(), 0))}
            )
        new: dict[ir.Value | None, ir.Value] = {}
        for each in earlier:
            is_layer = each is product or (op(each) == "Add" and product.outputs[0] in each.inputs)
            weights = {value: reordered(value, columns, -1) for value in operands(each) if is_layer and weight(value)}
            copy = new[each.outputs[0]] = builder.editor.copy(each, *((new | weights).get(v, v) for v in each.inputs))
            producer(copy).domain = each.domain
            builder.declare(copy, self.shapes[each.outputs[0]])
        result = builder.add(node, "Reshape", copy, builder.vector(builder.dims(node.outputs[0]), node))
        return Rewrite({node.outputs[0]: result})
