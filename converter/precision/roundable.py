"""Tensors that are made in fp32 but lose nothing by being rounded, and so do not widen the ops that read them.

Without this, one fp32 rotary table, cache or position embedding would pull every layer's Mul, Add and Concat into fp32.
"""

import math
from collections.abc import Container, Iterator, Mapping

import onnx_ir as ir

from ..analysis.flow import downstream, is_plain, is_read_only_by, leading_to_layers, upstream
from ..analysis.roles import roles_of
from ..graph.nodes import (
    COMPOSITE_DOMAIN,
    FLOAT,
    SHAPE_READERS,
    is_integer,
    op,
    operand,
    operands,
    producer,
    readers,
    reduced_axes,
    scalar,
    walk,
    weight,
)
from ..graph.notes import NEAR_ONE, PINNED
from ..ops import MOVEMENT, NORMS, RESHAPES
from ..transforms.canonicalize.divisor import is_dot_product
from .plan import Ranges
from .rules import SMALL_TYPES, SUMS

_LEAST_EPSILON = 2.0**-30  # The inverse of its root is half of fp16's largest number.
_LONGEST_VECTOR = 1 << 13  # Its length overflows fp16 only if its entries are over 700 on average.
_LONGEST_LOGIT = 16
_LARGEST_EXACT = 256  # bf16 holds every integer up to it.


def roundable_values(model: ir.Model, ranges: Ranges) -> set[ir.Value]:
    nodes = list(walk(model.graph))
    found = {*_bounded(nodes, ranges), *_caches_and_weights(model), *_residual_streams(model, nodes, ranges)}
    found.update(_modulated_inputs(model))
    return {value for value in found if (node := value.producer()) is None or not PINNED.of(node)}


def _bounded(nodes: list[ir.Node], ranges: Ranges) -> Iterator[ir.Value]:
    sums = [node for node in nodes if op(node) in SUMS]
    summed = {*sums, *downstream((each.outputs[0] for each in sums), lambda node: is_plain(node) and op(node) != "Div")}
    for node in nodes:
        match op(node):
            case "Div":
                is_bounded = any(value.producer() in summed for value in operands(node))
            case "Reciprocal":
                is_bounded = _is_fixed_length(operands(node)[0])
            case "Pow" | "Sqrt":
                is_bounded = _is_root_of_size(node)
            case "Resize":  # An interpolated table is no larger than the table.
                is_bounded = weight(_before_moves(operands(node)[0])) is not None
            case "Where":
                is_bounded = _picks_constants(node, ranges)
            case name:
                is_bounded = name in NORMS or name in ("Sin", "Cos", "LpNormalization")
        if is_bounded or NEAR_ONE.of(node):
            yield node.outputs[0]


def _is_fixed_length(value: ir.Value) -> bool:
    """Whether it is the root of a sum that does not grow with the sizes, and whose epsilon leaves its inverse room."""
    if op(value.producer()) == "ReduceL2":
        pad = operands(producer(value))[0].producer()
        entry = scalar(operand(pad, 2)) if pad is not None and op(pad) == "Pad" else None
        return _count(producer(value)) is not None and (entry or 0) ** 2 >= _LEAST_EPSILON
    if op(value.producer()) != "Sqrt":
        return False
    total = operands(producer(value))[0]
    if op(total.producer()) == "Add":
        total, epsilon = sorted(operands(producer(total)), key=lambda each: weight(each) is not None)
        if (scalar(epsilon) or 0) < _LEAST_EPSILON:
            return False
    return op(total.producer()) == "ReduceSum" and _count(producer(total)) is not None


def _is_root_of_size(node: ir.Node) -> bool:
    """Or its inverse. fp16 holds either, up to sizes that no GPU does."""
    base, *given = operands(node)
    if op(base.producer()) != "Cast" or not is_integer(operands(producer(base))[0]):
        return False
    if given and abs(scalar(given[0]) or 0) != 0.5:
        return False
    steps = upstream(operands(producer(base)), lambda _: True, operands)
    ends = (value for step in (producer(base), *steps) for value in operands(step) if value.producer() not in steps)
    return all(weight(value) is not None or op(value.producer()) in SHAPE_READERS for value in ends)


def _picks_constants(where: ir.Node, ranges: Ranges) -> bool:
    """Whether two masked fills in a row were seen to leave nothing beyond their own constants."""
    inner = [node for value in operands(where)[1:] if (node := value.producer()) is not None and op(node) == "Where"]
    constants = {scalar(value) for node in (where, *inner) for value in operands(node)[1:]}
    seen = ranges.get(str(where.outputs[0].name))
    return seen is not None and seen.low < seen.high and {seen.low, seen.high} <= constants


def _caches_and_weights(model: ir.Model) -> Iterator[ir.Value]:
    for value in model.graph.inputs:
        nodes = readers(value)
        is_cache = {op(node) for node in nodes} == {"Concat"} and any(n.outputs[0].is_graph_output() for n in nodes)
        if is_cache or value.is_initializer():
            yield value


def _modulated_inputs(model: ir.Model) -> Iterator[ir.Value]:
    """Features that layers read once a computed style has scaled them. A constant may be there to make them fit."""
    rounding = leading_to_layers(model, MOVEMENT)

    def modulates(node: ir.Node) -> bool:
        return op(node) == "Mul" and not any(map(weight, node.inputs)) and is_read_only_by(node, rounding)

    return (value for value in model.graph.inputs if all(map(modulates, readers(value))))


def _residual_streams(model: ir.Model, nodes: list[ir.Node], ranges: Ranges) -> Iterator[ir.Value]:
    """What a transformer's layers add to: the model's own input, or any tensor whose range is known."""

    def is_normalised(value: ir.Value) -> bool:
        return any(op(node) in NORMS for node in readers(value))

    def is_projected(value: ir.Value) -> bool:
        return any(op(node) in ("Conv", "MatMul") and node.inputs[0] is value for node in readers(value))

    def keeps_size(node: ir.Node) -> bool:
        return op(node) in MOVEMENT or (op(node) == "Add" and any(map(weight, node.inputs)))

    fed = {*model.graph.inputs, *(node.outputs[0] for node in downstream(model.graph.inputs, keeps_size))}
    for value in (*model.graph.inputs, *(node.outputs[0] for node in nodes)):
        sums = [node.outputs[0] for node in readers(value) if op(node) == "Add"]
        is_pre_norm = bool(sums) and is_normalised(value)
        # With no norm, each layer rounds the stream to read it: fp32 sums would cost two Casts a layer.
        has_no_norm = is_projected(value) and any(map(is_projected, sums))
        is_stream = is_pre_norm or has_no_norm or any(map(is_normalised, sums))
        if (is_pre_norm and value.name in ranges) or (value in fed and is_stream):
            yield value


def small_integers(model: ir.Model, ranges: Ranges) -> set[ir.Value]:
    """Results of Casts that are exact in 16 bits: from bools, bytes, small remainders, or a mask of 0 and 1."""
    found, masks = set(), {value for value, role in roles_of(model).items() if role.is_proven} if ranges else ()
    for node in walk(model.graph):
        if op(node) == "Cast" and (result := node.outputs[0]).dtype == FLOAT:
            source, seen = operands(node)[0], ranges.get(str(result.name))
            is_mask = seen is not None and (seen.low, seen.high) == (0, 1) and _before_moves(source) in masks
            if source.dtype in SMALL_TYPES or is_mask or _is_small_remainder(_before_moves(source)):
                found.add(result)
    return found


def _is_small_remainder(value: ir.Value) -> bool:
    """Such as a detector's class, which it takes from an index."""
    if op(value.producer()) != "Mod" or not is_integer(value):
        return False
    return abs(scalar(operands(producer(value))[1]) or math.inf) <= _LARGEST_EXACT


def _before_moves(value: ir.Value) -> ir.Value:
    moves = MOVEMENT - {"Concat", "Where"}
    path = upstream([value], lambda node: op(node) in moves, lambda node: operands(node)[:1])
    return operands(list(path)[-1])[0] if path else value


def rounded_sums(model: ir.Model, wide_sums: Mapping[str, Container[str]]) -> set[ir.Node]:
    """Sums that gain nothing from fp32: the kernel adds in fp32 (`wide_sums`), and the next layer rounds at once.

    So does a short one that is only a gate's logit.
    """
    rounding = leading_to_layers(model, MOVEMENT)
    gates = {node for node in walk(model.graph) if op(node) == "Sigmoid"}
    sums = [node for node in walk(model.graph) if op(node) in wide_sums]
    # Linear attention's divisor may be spelled out as a Mul and a sum. It is then a layer like the others.
    divisors = {node for node in sums if is_dot_product(node) and _only_divides(node, COMPOSITE_DOMAIN)}
    factors = (producer(operands(node)[0]) for node in divisors)
    rounding |= {node for node in factors if is_read_only_by(node, divisors)}
    divisors |= {node for node in sums if _is_short_length(node) and _only_divides(node, COMPOSITE_DOMAIN, "")}
    logits = {node for node in sums if is_read_only_by(node, gates) and (_count(node) or math.inf) <= _LONGEST_LOGIT}
    rounded = (node for node in sums if is_read_only_by(node, rounding) or node in divisors or node in logits)
    return {node for node in rounded if _position(node) in wide_sums[op(node)]}


def _is_short_length(node: ir.Node) -> bool:
    return op(node) == "ReduceL2" and (_count(node) or math.inf) <= _LONGEST_VECTOR


def _only_divides(total: ir.Node, *domains: str) -> bool:
    """Whether it only divides computed tensors, whose rounding is as coarse as its own, in a Div of these domains."""

    def carries(node: ir.Node) -> bool:
        return op(node) in RESHAPES or (op(node) == "Mul" and any(map(scalar, node.inputs)))

    def is_divided_by(node: ir.Node, value: ir.Value) -> bool:
        is_division = op(node) == "Div" and node.domain in domains
        return is_division and node.inputs[0] is not value and weight(node.inputs[0]) is None

    values = [each.outputs[0] for each in (total, *downstream(total.outputs, carries))]
    uses = ((node, value) for value in values for node in readers(value))
    is_returned = any(value.is_graph_output() for value in values)
    return not is_returned and all(carries(node) or is_divided_by(node, value) for node, value in uses)


def _count(reduction: ir.Node) -> int | None:
    """How many entries go into each result, if that is fixed."""
    shape, axes = operands(reduction)[0].shape, reduced_axes(reduction)
    if not shape or axes is None or not len(axes):
        return None
    sizes = [size for axis in axes if isinstance(size := shape[int(axis)], int)]
    return math.prod(sizes) if len(sizes) == len(axes) else None


def _position(reduction: ir.Node) -> str:
    """Where its axes may lie among those that are longer than 1. An open axis may have a size of 1."""
    shape, listed = operands(reduction)[0].shape, reduced_axes(reduction)
    if not shape or listed is None or not len(listed):
        return "first"
    axes = [axis % len(shape) for axis in listed]
    long = [axis for axis, size in enumerate(shape) if isinstance(size, int) and size > 1]
    if not long or long[0] >= min(axes):
        return "first"
    return "middle" if long[-1] > max(axes) else "last"
