"""Self-attention whose three projections become one product, inside com.microsoft.Attention."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .attention_match import Attention
from .layout import Axis, Factor, View, extent, leaves, trace, whole
from .linear import Linear, linear
from .rewriter import Rewriter, few_readers


@dataclass(frozen=True)
class Packed:
    data: list[View]
    width: Axis
    projections: list[Linear]
    columns: list[np.ndarray]  # Those of each projection's matrix that are used, ordered by head and depth.
    nodes: list[ir.Node]

    def weights(self, rewriter: Rewriter) -> tuple[ir.Value, ir.Value]:
        """The packed matrix and bias."""
        projections, columns = self.projections, self.columns
        matrices = [each.matrix for each in projections]
        biases = [each.bias for each in projections if each.bias is not None]
        has_bias = [each.bias is not None for each in projections]

        def pack_matrices(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate([array.take(used, 1) for array, used in zip(arrays, columns, strict=True)], 1)

        def pack_biases(*arrays: np.ndarray) -> np.ndarray:
            rest = iter(arrays)
            parts = [
                next(rest)[used] if has else np.zeros(len(used)) for has, used in zip(has_bias, columns, strict=True)
            ]
            return np.concatenate([part.astype(np.float32) for part in parts])

        depth, width = rewriter.dims(matrices[0])[0], sum(map(len, columns))
        assert isinstance(depth, int)
        derive, name = rewriter.editor.derive, f"{matrices[0].name}_qkv"
        matrix = derive(pack_matrices, matrices, name, shape=[depth, width])
        return matrix, derive(pack_biases, biases, f"{name}_bias", shape=[width], dtype=rewriter.dtype)


def pack(attention: Attention, batch: Axis, heads: Axis, rewriter: Rewriter) -> Packed | None:
    """The projections, if all three read one tensor in one way and nothing else needs their results."""
    ends = [attention.q[-1], attention.k[-1], attention.v[-1]]
    found = [linear(view.value, attention.last, rewriter) for view in ends]
    projections = [each for each in found if each is not None]
    rows, keys = leaves(attention.rows), leaves(attention.core.keys)
    if len(projections) != 3 or len({each.data for each in projections}) != 1:
        return None
    if [factor.size for factor in rows] != [factor.size for factor in keys]:
        return None
    if extent(attention.depth) != extent(attention.value_depth):
        return None
    row_of = dict(zip(keys, rows, strict=True))
    tokens = leaves(*ends[0].axes[:-1])
    if set(tokens) != set(leaves(batch, rows)):
        return None
    if any([row_of.get(factor, factor) for factor in leaves(*view.axes[:-1])] != tokens for view in ends[1:]):
        return None
    depths = (attention.depth, attention.depth, attention.value_depth)
    columns = [_columns(leaves(view.axes[-1]), leaves(heads, depth)) for view, depth in zip(ends, depths, strict=True)]
    nodes = [node for view, each in zip(ends, projections, strict=True) for node in (*each.nodes, *view.nodes)]
    inside = {*nodes, *attention.core.nodes}
    readers = [few_readers(value) for node in nodes for value in node.outputs]
    if any(each is None for each in columns) or any(each is None or not inside.issuperset(each) for each in readers):
        return None
    data = projections[0].data
    width = [Factor(rewriter.dims(data)[-1])]
    views = whole(trace(View(data, [*ends[0].axes[:-1], width]), attention.last, rewriter.shapes))
    return Packed(views, width, projections, [each for each in columns if each is not None], nodes)


def _columns(present: Axis, wanted: Axis) -> np.ndarray | None:
    free = [factor for factor in present if factor.pick is None]
    if set(free) != set(wanted):
        return None
    sizes = [factor.size for factor in present if isinstance(factor.size, int)]
    numbers = np.arange(np.prod(sizes, dtype=int)).reshape(sizes)
    picked = numbers[tuple(slice(None) if factor.pick is None else factor.pick for factor in present)]
    return picked.transpose([free.index(factor) for factor in wanted]).ravel()
