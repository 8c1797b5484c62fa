"""Self-attention whose three projections become one product, inside com.microsoft.Attention."""

import ml_dtypes
import numpy as np

from ....analysis.attention import PACKED
from ....graph.nodes import weight
from ...driver import NearMiss, Rewrite
from ..layout import extent
from .call import Call
from .projections import Packing, own_projections


class Packed(Call):
    op = PACKED
    _found: Packing

    def fits(self) -> bool:
        if (found := own_projections(self.attention, self.batch, self.heads, self.builder)) is not None:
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
        found, depth = self.with_fast_heads(self._found)
        data, bias = self.projected_from(found), self.bias(self.heads, self.attention.rows)
        return self.made_from_projections(
            [data, *found.weights(self.builder, self._gain), None, None, bias],
            found,
            depth,
            **({"scale": self._scale} if self.form.reads_scale else {}),
            num_heads=extent(self.heads),
            unidirectional=int(self.is_causal),
        )
