"""The mean over a feature map's channels as AveragePool, where the next layer rounds it: a cost volume's, for one.

For one image or one pixel, a 16-bit ReduceMean adds or stores its sum in 16 bits. The pool never does.
"""

import onnx_ir as ir

from amp_lists.targets import KernelTable

from ...analysis.flow import feature_makers, is_read_only_by, leading_to_layers
from ...graph.edit import Editor
from ...graph.nodes import FLOAT, attribute, is_tensor, operands, reduced_axes
from ...ops import ELEMENTWISE, MOVEMENT
from .base import Respelling, Speller

INT64 = ir.DataType.INT64
_ALLOWZERO_SINCE = 14
_WIDEST = 4096  # One thread adds up each window.


class ChannelMean(Respelling):
    kind, roots = "channel mean", ("ReduceMean",)

    def __init__(self, editor: Editor, kernels: KernelTable) -> None:
        super().__init__(editor, kernels)
        self._features = feature_makers(editor.model)
        self._rounding = leading_to_layers(editor.model, MOVEMENT | ELEMENTWISE)

    def match(self, node: ir.Node) -> ir.Node | None:
        x = operands(node)[0]
        if self.editor.opset < _ALLOWZERO_SINCE or not is_tensor(x, FLOAT) or x.producer() not in self._features:
            return None
        return node if is_read_only_by(node, self._rounding) and _channels(node) is not None else None

    def spell(self, speller: Speller) -> ir.Value:
        channels, integers = _channels(speller.node), self.editor.integers
        assert channels is not None and speller.x.shape is not None
        axis, count = channels
        shape = speller("Shape", speller.x, dtype=INT64)
        sizes = [speller("Gather", shape, integers([each])) for each in range(len(speller.x.shape))]
        # A pool takes an empty tensor only as an empty batch.
        one = pixels = integers([1])
        for size in sizes[axis + 1 :]:
            pixels = speller("Mul", pixels, size)
        pixels = speller("Max", pixels, one)
        columns = speller("Reshape", speller.x, speller("Concat", integers([-1, 1, count]), pixels, axis=0))
        pooled = speller("AveragePool", columns, kernel_shape=[count, 1])
        sizes[axis : axis + 1] = [one] if attribute(speller.node, "keepdims", 1) else []
        return speller("Reshape", pooled, speller("Concat", *sizes, axis=0), allowzero=1)


def _channels(mean: ir.Node) -> tuple[int, int] | None:
    """Its one axis and that axis's size, if this is fixed and the axis is not the last."""
    shape, listed = operands(mean)[0].shape, reduced_axes(mean)
    if not shape or listed is None or len(listed) != 1:
        return None
    axis = int(listed[0]) % len(shape)
    count = shape[axis]
    return (axis, count) if axis < len(shape) - 1 and isinstance(count, int) and 1 < count <= _WIDEST else None
