"""Move Casts across ops that only move values. The numbers stay the same; the Casts get smaller or fewer."""

from collections.abc import Callable, Container, Mapping, Sequence
from fractions import Fraction
from functools import cache

import onnx_ir as ir

from ..analysis.flow import float_sources
from ..graph.nodes import SHAPE_READERS, op, operands, readers, size, weight
from ..ops import MOVEMENT
from .plan import Decision

Decide = Callable[[ir.Node, bool, str, str], Decision]


def _reads(
    value: ir.Value, decisions: Mapping[ir.Node, Decision], low_io: Container[ir.Value]
) -> dict[ir.Node | None, bool]:
    """Who reads the value, and whether in 16 bits. None stands for the caller, or the node that owns the body."""
    reads: dict[ir.Node | None, bool] = {
        node: index in decisions[node].low_inputs or (op(node) == "Cast" and decisions[node].is_low)
        for node, index in value.uses()
        if op(node) not in SHAPE_READERS
    }
    if value.is_graph_output():
        reads[None] = value in low_io
    return reads


def reads_low(value: ir.Value, decisions: Mapping[ir.Node, Decision], low_io: Container[ir.Value]) -> bool:
    return all(_reads(value, decisions, low_io).values())


def move_casts(
    followers: Sequence[ir.Node],
    decisions: dict[ir.Node, Decision],
    low_io: Container[ir.Value],
    decide: Decide,
    caches: Container[ir.Value] = (),
) -> None:
    """`followers` are the nodes, in order, whose precision nothing but their inputs decided.

    A cache is cast before it is moved, so that its attention can read it as it lies.
    """
    movers = [node for node in followers if op(node) in MOVEMENT]
    # The type that all of a node's readers want, where they agree, looking through other movers.
    wanted: dict[ir.Node | None, bool] = {}
    for node in reversed(movers):
        reads = [each for value in node.outputs for each in _reads(value, decisions, low_io).items()]
        if len(wishes := {wanted.get(reader, low) for reader, low in reads}) == 1:
            wanted[node] = wishes.pop()

    cast_anyway: dict[ir.Value, set[bool]] = {}

    def is_at_hand(value: ir.Value, low: bool) -> bool:
        """Whether the value is made in that type, or cast to it for a reader that will not move."""
        if value not in cast_anyway:
            reads = _reads(value, decisions, low_io).items()
            cast_anyway[value] = {each for reader, each in reads if reader not in wanted}
        producer = value.producer()
        is_low = value in low_io if producer is None else value.index() in decisions[producer].low_outputs
        return weight(value) is not None or is_low == low or low in cast_anyway[value] or (low and value in caches)

    @cache
    def is_cut_up(value: ir.Value, low: bool) -> bool:
        """Whether Slices that all want that type take the whole value between them, so that one Cast serves all."""
        parts = [node for node in readers(value) if op(node) == "Slice" and wanted.get(node) == low]
        return len(parts) > 1 and sum(map(_share, parts)) >= 1

    for node in movers:
        low = wanted.get(node)
        if low is None or low == decisions[node].is_low:
            continue
        missing = {value for value in float_sources(node) if not is_at_hand(value, low)}
        is_cheaper = _grows(node) or (op(node) == "Slice" and is_cut_up(operands(node)[0], low))
        if not missing or (len(missing) == 1 and is_cheaper):
            decisions[node] = decide(node, low, "follows", "the Cast is cheaper on its other side")


def _grows(node: ir.Node) -> bool:
    before, after = size(node.inputs[0]), size(node.outputs[0])
    if op(node) in ("Expand", "Tile", "Split"):
        return True
    return op(node).startswith("Gather") and before is not None and after is not None and after > before


def _share(node: ir.Node) -> Fraction:
    """How much of its input a Slice returns. 0 unless it is known to cut a fixed axis."""
    pairs = zip(operands(node)[0].shape or (), node.outputs[0].shape or (), strict=False)
    fixed = [(whole, part) for whole, part in pairs if isinstance(whole, int) and isinstance(part, int)]
    cuts = [Fraction(part, whole) for whole, part in fixed if part < whole]
    return cuts[0] if len(cuts) == 1 else Fraction(0)
