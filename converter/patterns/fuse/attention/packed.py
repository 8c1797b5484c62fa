"""Self-attention whose three projections become one product, inside com.microsoft.Attention."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from ....graph.nodes import weight
from ...driver import NearMiss, Rewrite
from ..base import FusionBuilder
from ..layout import Axis, arrange, extent, leaves, trace_back, whole
from .call import Call
from .match import Attention
from .projections import Packing, packing


class Packed(Call):
    op = "com.microsoft.Attention"
    _found: Packing

    def fits(self) -> bool:
        if (found := _projections(self.attention, self.batch, self.heads, self.builder)) is not None:
            self._found = found
        return found is not None

    @property
    def _scale(self) -> float:
        return self.scale(self.attention.q[-1], self.attention.k[-1])

    @property
    def _gain(self) -> float:
        """Where the kernel has one scale of its own, Q's weights make up the difference."""
        return 1.0 if self.form.reads_scale else self._scale / self.usual_scale

    def check(self) -> None:
        if self._gain == 1:
            return
        layer, limits = self._found.layers[0], ml_dtypes.finfo(self.builder.dtype.numpy())
        tensors = filter(None, map(weight, (layer.matrix, layer.bias)))
        peak = self._gain * max(float(np.abs(each.numpy()[..., self._found.columns[0]]).max()) for each in tensors)
        if not float(limits.smallest_normal) * 64 < peak < float(limits.max):
            raise NearMiss("the kernel ignores its scale, and Q's weights have no room to take it in")

    def write(self) -> Rewrite:
        attention, found = self.attention, self._found
        axes = [self.batch, attention.rows, found.source.axes[-1]]
        views = whole(trace_back(found.source, attention.last, self.builder.shapes))
        data = arrange(self.cheapest(views, axes), axes, self.builder, attention.last)
        return self.made(
            [data, *found.weights(self.builder, self._gain), None, None, self.bias(self.heads, attention.rows)],
            self.layout(self.heads, attention.rows, attention.value_depth),
            found.nodes,
            **({"scale": self._scale} if self.form.reads_scale else {}),
            num_heads=extent(self.heads),
            unidirectional=int(self.is_causal),
        )


def _projections(attention: Attention, batch: Axis, heads: Axis, builder: FusionBuilder) -> Packing | None:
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
