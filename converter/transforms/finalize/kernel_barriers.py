"""Keep ONNX Runtime from two fusions that it makes when it loads a model, and that go wrong only in 16 bits.

1. It moves the projections and rotary embeddings before a GroupQueryAttention inside. It then takes the first product
   for Q's, gives all three one input, and does not test what the op's own rotation can take.
2. It makes an EmbedLayerNormalization of the lookups before a norm. That kernel takes the variance in 16 bits.
"""

import onnx_ir as ir

from ...graph.nodes import is_low, op, operands, sole_reader
from ...ops.attention import GROUP_QUERY_ATTENTION, ROTARY, STANDARD_ROTARY
from ..driver import Pattern


class KernelBarrier(Pattern):
    kind, roots = "kernel barrier", ("Gather", ROTARY, STANDARD_ROTARY)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        result = node.outputs[0]
        is_fused = _starts_an_embedding(result) if op(node) == "Gather" else _is_grouped_query(result)
        return self.builder.behind_barrier(node) if is_fused and is_low(result) else None


def _is_grouped_query(value: ir.Value) -> bool:
    return any(op(node) == GROUP_QUERY_ATTENTION and index == 0 for node, index in value.uses())


def _starts_an_embedding(words: ir.Value) -> bool:
    """Whether positions and perhaps segments are added to it, and the sum is normalised."""
    for _ in range(2):
        add = sole_reader(words)
        if add is None or op(add) != "Add" or operands(add)[0] is not words:
            return False
        words = add.outputs[0]
        if any(op(node) == "LayerNormalization" for node in words.consumers()):
            return True
    return False
