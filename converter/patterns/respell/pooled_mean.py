"""The mean over a feature map's pixels as GlobalAveragePool, whose kernel sums in fp32 and so needs no Casts."""

import onnx_ir as ir

from amp_lists.targets import KernelTable

from ...graph.edit import Editor
from ...graph.flow import downstream, is_plain
from ...graph.nodes import FLOAT, array, attribute, is_tensor, op, operand, rank, walk
from .base import Respelling, Speller


class PooledMean(Respelling):
    kind, roots = "pooled mean", ("ReduceMean",)

    def __init__(self, editor: Editor, kernels: KernelTable) -> None:
        super().__init__(editor, kernels)
        layers = [node for node in walk(editor.model.graph) if op(node) == "Conv"]
        self._features = {*layers, *downstream((node.outputs[0] for node in layers), is_plain)}

    def match(self, node: ir.Node) -> ir.Node | None:
        x, axes = operand(node, 0), attribute(node, "axes", array(operand(node, 1)))
        if x is None or axes is None or rank(x) != 4 or not is_tensor(x, FLOAT) or x.producer() not in self._features:
            return None
        return node if sorted(axis % 4 for axis in axes) == [2, 3] else None

    def spell(self, speller: Speller) -> ir.Value:
        pooled = speller("GlobalAveragePool", speller.x)
        return pooled if attribute(speller.node, "keepdims", 1) else speller("Flatten", pooled)
