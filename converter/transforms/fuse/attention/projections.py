"""The projections to Q, K and V as one product."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ..base import FusionBuilder, Linear, linear
from ..layout import Axis, Factor, View, arrange, extent, leaves, part
from .match import Attention


@dataclass(frozen=True)
class Packing:
    source: View
    """What all three are made from."""
    layers: list[Linear]
    columns: list[np.ndarray]
    """Those of each layer's matrix that are used, ordered by head and depth. -1 stands for a column of zeros."""
    nodes: list[ir.Node]

    @property
    def has_bias(self) -> bool:
        return any(each.bias is not None for each in self.layers)

    def data(self, tokens: Sequence[Axis], builder: FusionBuilder) -> ir.Value:
        return arrange(self.source, [*tokens, self.source.axes[-1]], builder)

    def product(self, data: ir.Value, builder: FusionBuilder) -> ir.Value:
        matrix, bias = self.weights(builder)
        product = builder.add("MatMul", data, matrix)
        return builder.add("Add", product, bias) if self.has_bias else product

    def widened(self, depth: int, extra: int) -> "Packing":
        """With zeros behind each head, which change neither the scores nor the head's own columns of the result."""
        heads = (np.pad(each.reshape(-1, depth), ((0, 0), (0, extra)), constant_values=-1) for each in self.columns)
        return replace(self, columns=[each.ravel() for each in heads])

    def weights(self, builder: FusionBuilder, gain: float = 1.0) -> tuple[ir.Value, ir.Value]:
        """The packed matrix and bias, with Q's part times `gain`."""
        layers, columns = self.layers, self.columns
        matrices = [each.matrix for each in layers]
        biases = [each.bias for each in layers if each.bias is not None]
        has_bias = [each.bias is not None for each in layers]

        def joined(q: np.ndarray, *others: np.ndarray) -> np.ndarray:
            return np.concatenate([q if gain == 1 else (q.astype(np.float32) * gain).astype(q.dtype), *others], -1)

        def pack_matrices(*arrays: np.ndarray) -> np.ndarray:
            return joined(*(_taken(array, used) for array, used in zip(arrays, columns, strict=True)))

        def pack_biases(*arrays: np.ndarray) -> np.ndarray:
            rest = iter(arrays)
            parts = [
                _taken(next(rest), used) if has else np.zeros(len(used))
                for has, used in zip(has_bias, columns, strict=True)
            ]
            return joined(*(each.astype(np.float32) for each in parts))

        depth, width = builder.dims(matrices[0])[0], sum(map(len, columns))
        assert isinstance(depth, int)
        derive, name = builder.editor.derive, f"{matrices[0].name}_qkv"
        matrix = derive(pack_matrices, matrices, name, shape=[depth, width])
        return matrix, derive(pack_biases, biases, f"{name}_bias", shape=[width], dtype=builder.dtype)


def _taken(array: np.ndarray, columns: np.ndarray) -> np.ndarray:
    taken = array.take(columns, -1)
    taken[..., columns < 0] = 0
    return taken


def packing(
    ends: Sequence[View],
    widths: Sequence[Axis],
    near: ir.Node,
    builder: FusionBuilder,
    row_of: dict[Factor, Factor] | None = None,
) -> Packing | None:
    """If all three read one tensor in one way. `row_of` gives the query that is the same token as each key."""
    layers, columns, nodes = [], [], list[ir.Node]()
    tokens = leaves(*ends[0].axes[:-1])
    for view, width in zip(ends, widths, strict=True):
        value, start, cut = view.value, 0, part(view.value, builder.shapes)
        if cut is not None and cut[1::2] == (len(view.axes) - 1, 1):  # One product with parts of unequal widths.
            nodes += filter(None, [value.producer()])
            value, start = cut[0], cut[2]
        layer, used = linear(value, near, builder), _columns(leaves(view.axes[-1]), leaves(width))
        rows = [(row_of or {}).get(each, each) for each in leaves(*view.axes[:-1])]
        if layer is None or used is None or rows != tokens:
            return None
        layers.append(layer)
        columns.append(used + start)
        nodes += layer.nodes
    if len({each.data for each in layers}) != 1:
        return None
    data = layers[0].data
    return Packing(View(data, [*ends[0].axes[:-1], [Factor(builder.dims(data)[-1])]]), layers, columns, nodes)


def _columns(present: Axis, wanted: Axis) -> np.ndarray | None:
    free = [factor for factor in present if factor.pick is None]
    if set(free) != set(wanted):
        return None
    sizes = [factor.size for factor in present if isinstance(factor.size, int)]
    numbers = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)
    picked = numbers[tuple(slice(None) if factor.pick is None else factor.pick for factor in present)]
    return picked.transpose([free.index(factor) for factor in wanted]).ravel()


def own_projections(attention: Attention, batch: Axis, heads: Axis, builder: FusionBuilder) -> Packing | None:
    """The projections, if nothing else needs their results."""
    ends = [attention.q[-1], attention.k[-1], attention.v[-1]]
    rows, keys = leaves(attention.rows), leaves(attention.core.keys)
    if [factor.size for factor in rows] != [factor.size for factor in keys]:
        return None
    if extent(attention.depth) != extent(attention.value_depth):
        return None
    if set(leaves(*ends[0].axes[:-1])) != set(leaves(batch, rows)):
        return None
    widths = [[*heads, *depth] for depth in (attention.depth, attention.depth, attention.value_depth)]
    if (found := packing(ends, widths, attention.last, builder, dict(zip(keys, rows, strict=True)))) is None:
        return None
    nodes = [*found.nodes, *(node for view in ends for node in view.nodes)]
    inside = {*nodes, *attention.core.nodes}
    readers = [builder.readers.few(value) for node in nodes for value in node.outputs]
    return None if any(each is None or not inside.issuperset(each) for each in readers) else replace(found, nodes=nodes)
