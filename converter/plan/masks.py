"""Attention masks, whose fill (-1e9, -3.4e38) only has to stay hugely negative.

A tensor is a mask if it carries such a fill and its contents go nowhere but onto scores and into a Softmax. On its way
into 16 bits the fill is cut to a limit that leaves room for all the masks that are summed, and for the scores. So
nothing becomes infinite: no NaN from 0 * inf, or from a fully masked row. A stored -inf stays, with its own meaning.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..graph.flow import float_sources
from ..graph.nodes import FLOAT, MOVEMENT, SHAPE_READERS, array, attribute, is_tensor, op, operands, scalar, walk

_HUGE = 1e4
# Half of fp16's range. bf16 has more, but attention kernels scale their bias before they take exponents.
_BUDGET = {ir.DataType.FLOAT16: 2.0**15, ir.DataType.BFLOAT16: 2.0**40}
_SUMS = ("Add", "Sub", "Sum")
_CARRIERS = MOVEMENT | {*_SUMS, "Cast", "Div", "Max", "Min", "Mul", "Neg", "ScatterND"}
_BIAS_INPUT = {"Attention": 3, "com.microsoft.Attention": 5, "com.microsoft.MultiHeadAttention": 5}
_LARGEST_MASK = 1 << 26


@dataclass
class Masks:
    limits: dict[ir.Value, float] = field(default_factory=dict)
    flags: set[ir.Value] = field(default_factory=set)
    """The tensors of zeros and ones that masks are built from."""
    roundable: set[ir.Value] = field(default_factory=set)
    """Masks that may arrive in fp32 without widening the scores that they join."""


def find_masks(model: ir.Model, dtype: ir.DataType) -> Masks:
    nodes = list(walk(model.graph))
    joins = _joins_scores(model, nodes)
    flags = _flags(model, nodes)
    masks = Masks()
    # How many fills a tensor may hold, summed. An fp32 input that goes onto the scores may hold one.
    loads = {value: 1.0 for value in model.graph.inputs if joins.get(value) and not _only_scaled(value)}
    loads |= {value: 1.0 for value in model.graph.initializers.values() if _is_fill(value, flags)}
    masks.roundable.update(loads)
    for node in nodes:
        result = node.outputs[0]
        if op(node) == "ConstantOfShape" and is_tensor(result, FLOAT) and "value" in node.attributes:
            if attribute(node, "value").numpy().item() <= -_HUGE:
                loads[result] = 1.0
        elif op(node) in _CARRIERS and (carried := [value for value in float_sources(node) if value in loads]):
            if (load := _load(node, [loads[value] for value in carried], flags)) is None:
                # Something else is computed from the fill, so all that leads here keeps its true values.
                masks.limits.update(dict.fromkeys(carried, math.inf))
                continue
            loads |= dict.fromkeys(node.outputs, load)
            if all(value in flags or value in masks.roundable or value.is_initializer() for value in float_sources(node)):
                masks.roundable.update(node.outputs)
            if joins.get(result) is not None:
                masks.flags.update(value for value in float_sources(node) if value in flags)
    for node in reversed(nodes):
        if op(node) in _CARRIERS and node.outputs[0] in masks.limits:
            masks.limits.update({value: math.inf for value in float_sources(node) if value in loads})
        if node.outputs[0] in masks.flags:
            masks.flags.update(float_sources(node))
    loads = {value: load for value, load in loads.items() if joins.get(value) and value not in masks.limits}
    unit = _BUDGET[dtype] / 2 ** math.ceil(math.log2(max([1.0, *loads.values()])))
    # A mask that is added in every one of many layers would have to be cut too far to still mask.
    masks.limits = {value: unit * load for value, load in loads.items() if unit >= 1024}
    masks.roundable &= masks.limits.keys()
    return masks


def _joins_scores(model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Value, bool]:
    """The tensors whose contents reach nothing but Softmaxes: True if each way there merges them with another."""
    joins: dict[ir.Value, bool] = {}
    results = [value for node in reversed(nodes) for value in node.outputs]
    for value in (*results, *model.graph.inputs, *model.graph.initializers.values()):
        if not is_tensor(value, FLOAT) or value.is_graph_output():
            continue
        ways: list[bool | None] = []
        for node, index in value.uses():
            if op(node) == "Softmax" or _BIAS_INPUT.get(op(node)) == index:
                ways.append(op(node) != "Softmax")
            elif op(node) in _CARRIERS and all(each in joins for each in node.outputs):
                ways.append(op(node) in (*_SUMS, "Where", "Min") or all(joins[each] for each in node.outputs))
            elif op(node) not in SHAPE_READERS:
                ways.append(None)
        if ways and None not in ways:
            joins[value] = all(ways)
    return joins


def _flags(model: ir.Model, nodes: list[ir.Node]) -> set[ir.Value]:
    """Tensors that are taken for zeros and ones if a fill is multiplied by them: bools, inputs, and their opposites."""
    flags = set(model.graph.inputs)
    for node in nodes:
        result, rest = node.outputs[0], [value for value in operands(node) if not _is_binary(value)]
        if op(node) in MOVEMENT:
            rest = [value for value in rest if value.dtype == result.dtype and (op(node) == "Concat" or value in node.inputs[:1] or op(node) == "Where")]
        is_ones = op(node) == "ConstantOfShape" and abs(attribute(node, "value", ir.tensor(0)).numpy().item()) in (0, 1)
        keeps = op(node) in MOVEMENT or op(node) in ("Cast", "Mul", "Neg") or (op(node) in ("Add", "Sub") and len(rest) < 2)
        if result.dtype == ir.DataType.BOOL or is_ones or (keeps and all(value in flags for value in rest)):
            flags.add(result)
    return flags


def _is_binary(value: ir.Value) -> bool:
    contents = array(value, _LARGEST_MASK) if value.dtype == FLOAT and _is_one_plane(value) else None
    return contents is not None and bool(np.isin(contents.flat[:64], (-1, 0, 1)).all() and np.isin(contents, (-1, 0, 1)).all())


def _is_one_plane(value: ir.Value) -> bool:
    """Whether only elementwise and moving ops read the constant. This keeps the layers' weights from being read."""
    return all(op(node) in _CARRIERS and op(node) not in ("Gather", "Transpose") for node in value.consumers())


def _only_scaled(value: ir.Value) -> bool:
    """Whether an input is a flag that a fill is multiplied by, not a mask itself."""
    return all(op(node) == "Mul" or (op(node) in _SUMS and any(map(_is_binary, operands(node)))) for node in value.consumers())


def _is_fill(value: ir.Value, flags: set[ir.Value]) -> bool:
    contents = array(value, _LARGEST_MASK) if value.dtype == FLOAT and _is_one_plane(value) else None
    if contents is None or not contents.size:
        return False
    if contents.size == 1 and contents.item() >= _HUGE:
        # As in `scores - 1e9 * padding` and `(mask - 1) * 1e9`.
        return all(op(node) == "Mul" and any(each in flags for each in operands(node)) for node in value.consumers())
    return bool(contents.min() <= -_HUGE and contents.max() < _HUGE)


def _load(node: ir.Node, loads: list[float], flags: set[ir.Value]) -> float | None:
    """How many fills the node's result may hold, or None if it is no longer a mask."""
    if op(node) in _SUMS:
        return sum(loads)
    if op(node) not in ("Mul", "Div"):
        return max(loads)
    first, second = operands(node)
    if len(loads) == 1 and op(node) == "Mul" and (first in flags or second in flags or _is_binary(first) or _is_binary(second)):
        return loads[0]
    factors = [abs(number) for number in (scalar(second), scalar(first) if op(node) == "Mul" else None) if number]
    if len(loads) > 1 or not factors or not 1 / 32 <= factors[0] <= 32:
        return None
    return loads[0] * (factors[0] if op(node) == "Mul" else 1 / factors[0])
