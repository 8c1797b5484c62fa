"""What the original gives for a query that keeps no key.

In fp32, a huge fill swallows the scores that it is added to, so such a row is the mean of the values. A fused kernel
adds a 16-bit bias in fp32, where the scores survive. So that row's query is set to zero, which takes one launch.

In self-attention under padding and causal masks, only a padding token's row is empty. Such rows are left as they are,
unless the check finds that an output shows them, as a classifier's does for a sequence that is all padding.
"""

import math
from enum import Enum, auto
from functools import cache

import numpy as np
import onnx_ir as ir

from ....analysis.flow import float_sources, is_plain, upstream
from ....analysis.mask_bounds import KEY, ONE, QUERY, ZERO, Interval, MaskBounds
from ....analysis.shapes.grids import Grids
from ....graph.nodes import FLOAT, MASKING, array, attribute, op, operands, walk, weight
from ....graph.notes import Note
from ....ops import HEAVY, NORMS, RESHAPES
from ..base import FusionBuilder, number, source
from ..layout import Axis, View, arrange, extent, leaves
from .match import Attention, Mask, mask_steps

# On a Softmax: the size of the largest fill that goes onto its scores, before it is cut to fit 16 bits.
_FILL: Note[float] = Note("fill", 0.0)
_SWALLOWING = 2.0**26  # fp32 numbers of this size are 8 apart.
_LARGEST_TABLE = 1 << 24


class EmptyRow(Enum):
    MEAN = auto()
    ZEROS = auto()  # The fill is -inf, and the model turns NaN into 0.


def note_fills(model: ir.Model) -> None:
    """For the model in fp32."""

    @cache
    def largest(value: ir.Value) -> float:
        maker = value.producer()
        is_filled = maker is not None and op(maker) == "ConstantOfShape" and "value" in maker.attributes
        contents = attribute(maker, "value").numpy() if maker and is_filled else array(value, _LARGEST_TABLE)
        return 0.0 if contents is None else float(np.abs(contents).max(initial=0))

    for softmax in (node for node in walk(model.graph) if op(node) == "Softmax"):
        terms = [each for node, scores in mask_steps(softmax) for each in float_sources(node) if each is not scores]
        sources = [*terms, *(each for node in upstream(terms, is_plain) for each in float_sources(node))]
        fill = max(map(largest, sources), default=0.0)
        is_fed = any(each.is_graph_input() and each.dtype == FLOAT for each in sources)
        _FILL.set(softmax, _SWALLOWING if is_fed and fill < -MASKING else fill)


def empty_row(attention: Attention, masks: list[Mask], grids: Grids, *, ignores_padding: bool) -> EmptyRow | None:
    """None if no row that matters can be empty, or if the fused op gives for one what the original does."""
    nodes = attention.core.nodes
    choices = [number(each) or 0 for node in nodes if op(node) == "Where" for each in node.inputs[1:]]
    fill = max(*map(_FILL.of, nodes), _SWALLOWING * any(mask.keeps is not None for mask in masks), *map(abs, choices))
    if fill < _SWALLOWING or not any(_may_empty(mask, attention, grids, ignores_padding) for mask in masks):
        return None
    if fill < math.inf:
        return EmptyRow.MEAN
    return EmptyRow.ZEROS if "IsNaN" in map(op, nodes) else None  # Otherwise the original gives NaN.


def _may_empty(mask: Mask, attention: Attention, grids: Grids, ignores_padding: bool) -> bool:
    rows, keys = leaves(attention.rows), leaves(attention.core.keys)
    labels = tuple({tuple(rows): QUERY, tuple(keys): KEY}.get(tuple(leaves(axis))) for axis in mask.axes)
    if (table := array(mask.value, _LARGEST_TABLE)) is not None and table.ndim and labels[-1] == KEY:
        kept = table.astype(np.float32) > MASKING / 10 if mask.keeps is None else table == mask.keeps
        return not kept.any(-1).all()
    own_key = MaskBounds(grids, Interval(0, 0)).of(mask.value, labels)
    if own_key.is_masked if mask.keeps is None else own_key == (ZERO if mask.keeps else ONE):
        return True
    sources = (mask.value, *(each for node in upstream([mask.value], _is_no_size, operands) for each in operands(node)))
    fed = [each for each in sources if each.producer() is None and weight(each) is None]
    is_cross = _projected_from(attention.q[-1].value).isdisjoint(_projected_from(attention.k[-1].value))
    if fed and (is_cross or not ignores_padding):
        return True
    # An input with an entry for each query and key, such as a graph's edges, may leave a real token with none.
    for dims in (grids.shapes[each] or () for each in fed):
        is_batch = len(dims) == 2 and dims[0] in map(extent, attention.outer)
        if dims[-2:] == (extent(rows), extent(keys)) and not is_batch:
            return True
    return False


def _is_no_size(node: ir.Node) -> bool:
    return op(node) not in ("ConstantOfShape", "Range")


def _is_layer(node: ir.Node) -> bool:
    return op(node) in HEAVY or "MatMul" in node.op_type


def _projected_from(value: ir.Value) -> set[ir.Value]:
    """The features that Q or K is made from: what the nearest layers read, and the tensor itself."""
    between = upstream([value], lambda node: not _is_layer(node) and op(node) not in ("Cos", "Sin"), operands)
    makers = (each.producer() for each in (value, *(each for node in between for each in operands(node))))
    found = {value, *(operands(node)[0] for node in makers if node is not None and _is_layer(node))}
    moves = (*RESHAPES, *NORMS, "Cast", "DynamicQuantizeLinear", "Transpose")
    earlier = upstream(found, lambda node: op(node) in moves, lambda node: operands(node)[:1])
    return found | {operands(node)[0] for node in earlier}


def rows_with_keys(bias: View, attention: Attention, builder: FusionBuilder) -> View:
    """A flag for each row of a bias. Layers with one bias share it."""
    # A fed bias may have a mild fill, which swallows nothing. A huge one has been cut, but not as far as that.
    is_fed = _SWALLOWING in map(_FILL.of, attention.core.nodes)
    value, dims = _before_expand(bias.value, builder), (*builder.dims(bias.value)[:3], 1)
    is_expanded, own = value is not bias.value, builder.dims(value)
    if not (builder.has("ReduceMax") and builder.has("Greater")):
        value = builder.cast(value, FLOAT)
    flags = builder.add("Greater", builder.add("ReduceMax", value, axes=[3]), MASKING * (1.25 if is_fed else 0.1))
    if is_expanded:
        flags = builder.add("Expand", builder.declare(flags, (*own[:3], 1)), builder.vector(dims))
    return View(builder.declare(flags, dims), [*bias.axes[:3], []])


def zeroed(value: ir.Value, axes: list[Axis], flags: View, builder: FusionBuilder) -> ir.Value:
    """The tensor of these axes, with zeros in the rows that have no flag."""
    own = [axis if any(factor in flags.factors for factor in leaves(axis)) else [] for axis in axes]
    condition = _before_expand(arrange(flags, own, builder), builder)  # Where broadcasts it.
    return builder.declare(builder.add("Where", condition, value, 0), builder.dims(value))


def _before_expand(value: ir.Value, builder: FusionBuilder) -> ir.Value:
    """What the value repeats, if that has as many axes. Otherwise the value itself."""
    if (expand := source(value, builder.node, "Expand")) is None:
        return value
    dims = builder.shapes[expand.inputs[0]]
    return operands(expand)[0] if dims is not None and len(dims) == len(builder.dims(value)) else value
