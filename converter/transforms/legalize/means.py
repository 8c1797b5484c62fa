"""The means of a feature map as pools, whose kernels sum in fp32 and so need no Casts."""

import onnx_ir as ir

from ...analysis.flow import downstream, feature_makers, is_plain, is_read_only_by, leading_to_layers
from ...graph.nodes import FLOAT, TO_FIRST, TO_LAST, attribute, is_tensor, is_transpose, operands, rank, reduced_axes
from ...ops import ELEMENTWISE, MOVEMENT
from ...ops.base import Decomposer
from .base import Legalization

_CHANNELS_FIRST, _CHANNELS_LAST = [2, 3], [1, 2]  # Where the pixels are.
_ALLOWZERO_SINCE = 14
_ARITHMETIC = {"Add", "Div", "Mul", "ReduceL2", "Sub"}  # With no root, which a rounded mean could make negative.
_WIDEST = 4096  # One thread adds up each window.


class PooledMean(Legalization):
    """Over the pixels, as GlobalAveragePool."""

    kind, roots = "pooled mean", ("ReduceMean",)

    def prepare(self) -> None:
        self._features = feature_makers(self.editor.model)
        transposes = [node for node in self._features if is_transpose(node, TO_LAST)]
        self._channels_last = {*transposes, *downstream((node.outputs[0] for node in transposes), is_plain)}

    def applies(self, node: ir.Node) -> bool:
        x = operands(node)[0]
        if rank(x) != 4 or not is_tensor(x, FLOAT) or x.producer() not in self._features:
            return False
        # The runtime cancels the Transposes that come here against the model's own.
        is_last = _axes(node) == _CHANNELS_LAST and x.producer() in self._channels_last
        return is_last or _axes(node) == _CHANNELS_FIRST

    def write(self, g: Decomposer) -> list[ir.Value]:
        is_last = _axes(g.node) == _CHANNELS_LAST
        pooled = g.add("GlobalAveragePool", g.add("Transpose", g.x, perm=TO_FIRST) if is_last else g.x)
        if not attribute(g.node, "keepdims", 1):
            return [g.add("Flatten", pooled)]
        return [g.add("Transpose", pooled, perm=TO_LAST) if is_last else pooled]


class ChannelMean(Legalization):
    """Over the channels, as AveragePool, where the next layer rounds it: a cost volume's, for one.

    For one image or one pixel, a 16-bit ReduceMean adds or stores its sum in 16 bits. The pool never does.
    """

    kind, roots = "channel mean", ("ReduceMean",)

    def prepare(self) -> None:
        self._features = feature_makers(self.editor.model)
        self._rounding = leading_to_layers(self.editor.model, MOVEMENT | ELEMENTWISE | _ARITHMETIC)

    def applies(self, node: ir.Node) -> bool:
        x = operands(node)[0]
        if self.editor.opset < _ALLOWZERO_SINCE or not is_tensor(x, FLOAT) or x.producer() not in self._features:
            return False
        return is_read_only_by(node, self._rounding) and _channels(node) is not None

    def write(self, g: Decomposer) -> list[ir.Value]:
        channels, shape = _channels(g.node), g.add("Shape", g.x)
        assert channels is not None
        axis, count = channels
        sizes = [g.add("Gather", shape, [each]) for each in range(rank(g.x) or 0)]
        one = pixels = g.constant([1])
        for size in sizes[axis + 1 :]:
            pixels = g.add("Mul", pixels, size)
        pixels = g.add("Max", pixels, one)  # A pool takes an empty tensor only as an empty batch.
        columns = g.add("Reshape", g.x, g.add("Concat", [-1, 1, count], pixels, axis=0))
        pooled = g.add("AveragePool", columns, kernel_shape=[count, 1])
        sizes[axis : axis + 1] = [one] if attribute(g.node, "keepdims", 1) else []
        return [g.add("Reshape", pooled, g.add("Concat", *sizes, axis=0), allowzero=1)]


def _axes(mean: ir.Node) -> list[int]:
    listed = reduced_axes(mean)
    return [] if listed is None else sorted(axis % 4 for axis in listed)


def _channels(mean: ir.Node) -> tuple[int, int] | None:
    """Its one axis and that axis's size, if this is fixed and the axis is not the last."""
    shape, listed = operands(mean)[0].shape, reduced_axes(mean)
    if not shape or listed is None or len(listed) != 1:
        return None
    axis = int(listed[0]) % len(shape)
    count = shape[axis]
    return (axis, count) if axis < len(shape) - 1 and isinstance(count, int) and 1 < count <= _WIDEST else None
