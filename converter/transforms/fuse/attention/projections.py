"""The projections to Q, K and V as one product."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ..base import FusionBuilder, Linear, linear
from ..layout import Axis, Factor, View, extent, leaves, part
from .match import Attention


@dataclass(frozen=True)
class Projections:
    source: View
    """What all three are made from."""
    layers: list[Linear]
    columns: list[np.ndarray]
    """Those of each layer's matrix that are used, ordered by head and depth. -1 stands for a column of zeros."""
    nodes: list[ir.Node]

    def product(self, data: ir.Value, builder: FusionBuilder) -> ir.Value:
        matrix, bias = self.weights(builder)
        product = builder.add("MatMul", data, matrix)
        return builder.add("Add", product, bias) if any(each.bias for each in self.layers) else product

    def widened(self, depth: int, extra: int) -> "Projections":
        """With zeros behind each head, which change neither the scores nor the head's own columns of the result."""
        heads = (np.pad(each.reshape(-1, depth), ((0, 0), (0, extra)), constant_values=-1) for each in self.columns)
        return replace(self, columns=[each.ravel() for each in heads])

    def weights(self, builder: FusionBuilder, gain: float = 1.0) -> tuple[ir.Value, ir.Value]:
        """The packed matrix and bias, with Q's part times `gain`."""
        matrices, biases = [each.matrix for each in self.layers], [each.bias for each in self.layers]
        depth, width = builder.dims(matrices[0])[0], sum(map(len, self.columns))
        assert isinstance(depth, int)
        name = f"{matrices[0].name}_qkv"

        def packed(sources: Sequence[ir.Value | None], name: str, shape: list[int]) -> ir.Value:
            join = partial(_joined, self.columns, [each is not None for each in sources], gain)
            return builder.editor.derive(join, [*filter(None, sources)], name, shape=shape, dtype=builder.dtype)

        return packed(matrices, name, [depth, width]), packed(biases, f"{name}_bias", [width])


def _joined(columns: list[np.ndarray], are_given: list[bool], gain: float, *arrays: np.ndarray) -> np.ndarray:
    """The used columns of Q's, K's and V's arrays, side by side. Zeros stand for an array that is not given."""
    rest, parts = iter(arrays), []
    for used, is_given in zip(columns, are_given, strict=True):
        taken = next(rest).take(used, -1) if is_given else np.zeros(len(used), np.float32)
        taken[..., used < 0] = 0
        parts.append(taken)
    if gain != 1:
        parts[0] = parts[0].astype(np.float32) * gain
    return np.concatenate(parts, -1)


def packing(
    ends: Sequence[View],
    widths: Sequence[Axis],
    near: ir.Node,
    builder: FusionBuilder,
    row_of: dict[Factor, Factor] | None = None,
) -> Projections | None:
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
    return Projections(View(data, [*ends[0].axes[:-1], [Factor(builder.dims(data)[-1])]]), layers, columns, nodes)


def _columns(present: Axis, wanted: Axis) -> np.ndarray | None:
    free = [factor for factor in present if factor.pick is None]
    sizes = [factor.size for factor in present if isinstance(factor.size, int)]
    if set(free) != set(wanted) or len(sizes) < len(present):
        return None
    numbers = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)
    picked = numbers[tuple(slice(None) if factor.pick is None else factor.pick for factor in present)]
    return picked.transpose([free.index(factor) for factor in wanted]).ravel()


def own_projections(attention: Attention, batch: Axis, heads: Axis, builder: FusionBuilder) -> Projections | None:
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
