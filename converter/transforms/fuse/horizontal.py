"""Layers on one tensor, as one product and a Split: Q, K and V, or a UNet's time embeddings."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import divide
from ...graph.nodes import attribute, op, operands, producer, weight
from ..driver import Rewrite
from .base import Fusion, Phase, with_bias

_FEWEST = {"Gemm": 4, "MatMul": 3}  # The Split is a launch too, and one more pass over the results.
_MOST = 32  # The equal outputs that Split's kernel takes as arguments. For more, it copies their addresses to the GPU.
_ALIGNED = 8


class HorizontalFusion(Fusion):
    kind, roots = "sibling layers", tuple(_FEWEST)
    phase = Phase.AFTER_EPILOGUES

    def prepare(self) -> None:
        families = defaultdict(list)
        for node in self.shapes.nodes():
            if self._is_plain(node):
                families[node.graph, op(node), node.inputs[0]].append(node)
        groups = (nodes[start : start + _MOST] for nodes in families.values() for start in range(0, len(nodes), _MOST))
        self._by_first = {nodes[0]: nodes for nodes in groups if len(nodes) >= _FEWEST[op(nodes[0])]}

    def _is_plain(self, node: ir.Node) -> bool:
        """A product with a matrix of its own."""
        if op(node) not in self.roots or len(operands(node)) != 2 or node.outputs[0].dtype != self.builder.dtype:
            return False
        matrix, dims = weight(node.inputs[1]), self.shapes[node.outputs[0]]
        if matrix is None or len(matrix.shape) != 2 or not dims or divide(dims[-1], _ALIGNED) is None:
            return False
        is_scaled = attribute(node, "transA") or attribute(node, "alpha", 1) != 1
        return not is_scaled and self.builder.readers.is_private(operands(node)[1])

    def rewrite(self, first: ir.Node) -> Rewrite | None:
        builder, layers = self.builder, self._by_first.get(first)
        if layers is None or not (builder.has("MatMul") and builder.has("Split")):
            return None
        data, turned = operands(first)[0], [attribute(node, "transB") for node in layers]
        matrices = [operands(node)[1] for node in layers]
        sizes = [
            tensor.shape.numpy()[:: -1 if each else 1]
            for tensor, each in zip(filter(None, map(weight, matrices)), turned, strict=True)
        ]
        widths = [width for _, width in sizes]

        def joined(*arrays: np.ndarray) -> np.ndarray:
            return np.concatenate([array.T if each else array for array, each in zip(arrays, turned, strict=True)], 1)

        matrix = builder.editor.derive(joined, matrices, f"{matrices[0].name}_joined", shape=[sizes[0][0], sum(widths)])
        dims = (*builder.dims(first.outputs[0])[:-1], sum(widths))
        whole = builder.fused("MatMul", [data, matrix], dims, layers)
        ends, biases = zip(*(with_bias(node.outputs[0], builder) for node in layers), strict=True)
        adders = [producer(end) for end, bias in zip(ends, biases, strict=True) if bias is not None]
        if adders:
            whole = builder.fused("Add", [whole, self._joined_bias(biases, widths)], dims, adders)
        part = builder.fused("Split", [whole], None, layers, axis=len(dims) - 1, split=widths, outputs=len(layers))
        return Rewrite(dict(zip(ends, producer(part).outputs, strict=True)), "MatMul", [*layers, *adders])

    def _joined_bias(self, biases: Sequence[ir.Value | None], widths: Sequence[int]) -> ir.Value:
        zeros = (self.builder.constant([0] * width, self.builder.dtype) for width in widths)
        parts = [bias or zero for bias, zero in zip(biases, zeros, strict=True)]
        return self.editor.derive(lambda *arrays: np.concatenate(arrays), parts, "bias_joined", shape=[sum(widths)])
