"""The mean over a feature map's pixels as GlobalAveragePool, whose kernel sums in fp32 and so needs no Casts."""

import onnx_ir as ir

from amp_lists.targets import KernelTable

from ...analysis.flow import downstream, feature_makers, is_plain
from ...graph.edit import Editor
from ...graph.nodes import FLOAT, attribute, is_tensor, op, operand, rank, reduced_axes
from ..fuse.images import TO_FIRST, TO_LAST
from .base import Respelling, Speller

_CHANNELS_FIRST, _CHANNELS_LAST = [2, 3], [1, 2]  # Where the pixels are.


class PooledMean(Respelling):
    kind, roots = "pooled mean", ("ReduceMean",)

    def __init__(self, editor: Editor, kernels: KernelTable) -> None:
        super().__init__(editor, kernels)
        self._features = feature_makers(editor.model)
        turns = [node for node in self._features if op(node) == "Transpose" and _order(node) == TO_LAST]
        self._channels_last = {*turns, *downstream((node.outputs[0] for node in turns), is_plain)}

    def match(self, node: ir.Node) -> ir.Node | None:
        x = operand(node, 0)
        if x is None or rank(x) != 4 or not is_tensor(x, FLOAT) or x.producer() not in self._features:
            return None
        # The runtime cancels the Transposes that come here against the model's own.
        is_last = _axes(node) == _CHANNELS_LAST and x.producer() in self._channels_last
        return node if is_last or _axes(node) == _CHANNELS_FIRST else None

    def spell(self, speller: Speller) -> ir.Value:
        is_last = _axes(speller.node) == _CHANNELS_LAST
        image = speller("Transpose", speller.x, perm=TO_FIRST) if is_last else speller.x
        pooled = speller("GlobalAveragePool", image)
        if not attribute(speller.node, "keepdims", 1):
            return speller("Flatten", pooled)
        return speller("Transpose", pooled, perm=TO_LAST) if is_last else pooled


def _order(transpose: ir.Node) -> list[int]:
    return list(attribute(transpose, "perm", ()))


def _axes(mean: ir.Node) -> list[int]:
    listed = reduced_axes(mean)
    return [] if listed is None else sorted(axis % 4 for axis in listed)
