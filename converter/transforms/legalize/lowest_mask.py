"""The standard Attention takes the lowest float for -inf, but not the fill that 16 bits would make of it."""

import math

import onnx_ir as ir

from ...analysis.attention import HIDING
from ...analysis.fills import CARRIERS, FillFinder
from ...graph.nodes import op, operands, scalar
from ...ops import BIAS_INPUT
from ...ops.attention import ATTENTION
from ..driver import Pattern
from ..fuse.attention.empty_rows import EMPTY_ROWS, shows_scores


class LowestMask(Pattern):
    """A mask with no other fill gets -inf, which spares each layer the guard of its empty rows."""

    kind, roots = "lowest mask", CARRIERS - {"Split"}

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        mask, builder, (flags, *sides) = node.outputs[0], self.builder, operands(node)
        if mask.is_graph_output() or {(op(each), at) for each, at in mask.uses()} != {
            (ATTENTION, BIAS_INPUT[ATTENTION])
        }:
            return None
        fills = FillFinder().of(mask)
        if not (fills.is_pure and fills.has_huge and min(fills.sizes) >= -HIDING) or any(
            map(shows_scores, mask.consumers())
        ):
            return None
        for reader in mask.consumers():
            EMPTY_ROWS.set(reader, None)
        if op(node) == "Where" and None not in map(scalar, sides):
            return builder.add("Where", flags, *(-math.inf if scalar(each) else 0 for each in sides))
        return builder.add("Where", builder.add("Greater", builder.copy(node, *node.inputs), HIDING), 0, -math.inf)
