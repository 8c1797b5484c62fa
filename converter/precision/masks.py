"""Attention masks, whose fill (-1e9, -3.4e38) only has to stay hugely negative.

A tensor is a mask if it carries such a fill and its contents go nowhere but onto scores and into a Softmax. On its way
into 16 bits the fill is cut to a limit that leaves room for all the masks that are summed, and for the scores. So
nothing becomes infinite: no NaN from 0 * inf, or from a fully masked row. A stored -inf stays, with its own meaning.
What the cut does to a row that keeps no key is made good in `transforms/fuse/attention/row_guards.py`.
"""

import math
from collections.abc import Set
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..analysis.fills import CARRIERS, LEAST_FILL, SUMS
from ..analysis.flow import downstream, float_sources, upstream
from ..graph.nodes import FLOAT, MASKING, SHAPE_READERS, array, attribute, is_tensor, op, operands, scalar, walk, weight
from ..ops import BIAS_INPUT, MOVEMENT
from ..transforms.fuse.attention.empty_rows import fed_masks

_HUGE = -MASKING
# Half of fp16's range. bf16 has more, but attention kernels scale their bias before they take exponents.
_BUDGET = {ir.DataType.FLOAT16: 2.0**15, ir.DataType.BFLOAT16: 2.0**40}
_LARGEST_MASK = 1 << 26
# Both types hold these shares exactly, and the least of them still tells a huge fill from a mild one.
_RANK_STEP, _LOWEST_RANK = 1 / 16, 3


@dataclass(frozen=True)
class Masks:
    limits: dict[ir.Value, float]
    flags: set[ir.Value]
    """The tensors of zeros and ones that the masks are built from."""
    roundable: set[ir.Value]
    """The masks and flags that hold no scores. They may arrive in fp32 without widening the scores that they join."""


def find_masks(model: ir.Model, dtype: ir.DataType) -> Masks:
    nodes = list(walk(model.graph))
    if not any(op(node) == "Softmax" or op(node) in BIAS_INPUT for node in nodes):
        return Masks({}, set(), set())
    joins, flags = _joins_scores(model, nodes), _flags(model, nodes)
    loads = _loads(model, nodes, joins, flags)
    # A fill that is computed with in any other way keeps its true value, and so does all that leads there.
    spoiled = {value for value, load in loads.items() if load == math.inf}
    for node in reversed(nodes):
        if not spoiled.isdisjoint(node.outputs):
            spoiled.update(value for value in operands(node) if value in loads)
    candidates = {value for value in loads if value in joins and value not in spoiled}
    # With no scores to join, a huge number in front of a Softmax is a temperature.
    found = {value for value in candidates if joins[value]}
    pure = {value for value in loads if value.producer() is None} | flags
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(candidates.intersection(node.outputs))
        if node.outputs[0] in loads and all(value in pure or weight(value) for value in float_sources(node)):
            pure.update(node.outputs)
    unit = _BUDGET[dtype] / 2 ** math.ceil(math.log2(max([1.0, *(loads[value] for value in found)])))
    if unit < LEAST_FILL:
        return Masks({}, set(), set())
    used = {each for value in found if (maker := value.producer()) for each in float_sources(maker) if each in flags}
    used |= {node.outputs[0] for node in upstream(used, lambda node: node.outputs[0] in flags)}
    units = _ranked(_depths(nodes, loads), found, unit)
    return Masks({value: units[value] * loads[value] for value in found}, used, (found & pure) | used)


def _depths(nodes: list[ir.Node], loads: dict[ir.Value, float]) -> dict[ir.Value, float]:
    """The size of the largest finite fill that each mask is made from. Infinite for one that is fed."""
    depths = dict.fromkeys(loads, math.inf)
    for value in loads:
        if (contents := array(value, _LARGEST_MASK) if value.producer() is None else None) is not None:
            depths[value] = float(np.abs(contents).max(initial=0, where=np.isfinite(contents)))
    for node in (node for node in nodes if node.outputs[0] in loads):
        carried = [depths[value] for value in operands(node) if value in loads]
        depths |= dict.fromkeys(node.outputs, max(carried) if carried else -_filled_with(node))
    return depths


def _ranked(depths: dict[ir.Value, float], masks: Set[ir.Value], unit: float) -> dict[ir.Value, float]:
    """What one fill is cut to. Unequal fills keep their order: a row that keeps no key takes the least masked ones."""
    deepest = sorted({depths[value] for value in masks if unit < depths[value] < math.inf}, reverse=True)
    ranks = {depth: min(rank, _LOWEST_RANK) for rank, depth in enumerate(deepest)}
    return {value: max(unit * (1 - ranks.get(depths[value], 0) * _RANK_STEP), LEAST_FILL) for value in masks}


def _joins_scores(model: ir.Model, nodes: list[ir.Node]) -> dict[ir.Value, bool]:
    """The tensors whose contents reach nothing but Softmaxes: True if each way there merges them with another."""
    joins: dict[ir.Value, bool] = {}
    results = [value for node in reversed(nodes) for value in node.outputs]
    for value in (*results, *model.graph.inputs, *model.graph.initializers.values()):
        if not is_tensor(value, FLOAT) or value.is_graph_output():
            continue
        ways: list[bool | None] = []
        for node, index in value.uses():
            if op(node) == "Softmax" or BIAS_INPUT.get(op(node)) == index:
                ways.append(op(node) != "Softmax")
            elif op(node) in CARRIERS and all(each in joins for each in node.outputs):
                ways.append(op(node) in (*SUMS, "Max", "Min", "Where") or all(joins[each] for each in node.outputs))
            elif op(node) not in SHAPE_READERS:
                ways.append(None)
        if ways and None not in ways:
            joins[value] = all(ways)
    return joins


def _flags(model: ir.Model, nodes: list[ir.Node]) -> set[ir.Value]:
    """Tensors that are taken for zeros and ones where a fill is built from them: bools, inputs, and their opposites."""
    flags = set(model.graph.inputs)
    for node in nodes:
        name, result = op(node), node.outputs[0]
        if name == "ConstantOfShape":
            is_flag = _filled_with(node) in (0, 1)
        elif name in MOVEMENT or name in ("Add", "Cast", "Mul", "Neg", "Sub"):
            data = operands(node)[name == "Where" : 1 if name in MOVEMENT - {"Concat", "Where"} else None]
            variables = [value for value in data if weight(value) is None]
            is_flag = bool(variables) or name in ("Expand", "Where")  # A lookup's table is not worth reading.
            is_flag = (
                is_flag and flags.issuperset(variables) and all(_is_binary(value) for value in data if weight(value))
            )
            is_flag &= name not in SUMS or len(variables) < 2
        else:
            is_flag = False
        if is_flag or result.dtype == ir.DataType.BOOL:
            flags.add(result)
    return flags


def _loads(
    model: ir.Model, nodes: list[ir.Node], joins: dict[ir.Value, bool], flags: Set[ir.Value]
) -> dict[ir.Value, float]:
    """How many fills each tensor may hold, summed. An fp32 input that goes onto an attention's may hold one."""
    fed = [value for value in model.graph.inputs if joins.get(value) and not _is_multiplied(value)]
    attending = fed_masks(model) if fed else ()
    fed = [value for value in fed if value in attending]
    loads = dict.fromkeys([*fed, *(each for each in model.graph.initializers.values() if _is_fill(each, flags))], 1.0)
    for node in nodes:
        carried = [loads[value] for value in operands(node) if value in loads]
        if op(node) == "ConstantOfShape" and _filled_with(node) <= MASKING:
            loads[node.outputs[0]] = 1.0
        elif carried and op(node) in CARRIERS and is_tensor(node.outputs[0], FLOAT):
            load = sum(carried) if op(node) in SUMS else max(carried)
            if op(node) in ("Mul", "Div"):
                load *= _factor(node, next((each for each in operands(node) if each not in loads), None), flags)
            loads |= dict.fromkeys(node.outputs, load)
    return loads


def _factor(node: ir.Node, other: ir.Value | None, flags: Set[ir.Value]) -> float:
    """What a Mul or a Div does to the size of a fill. Infinite if the result is no longer a mask."""
    if other is None or (op(node) == "Div" and other is not node.inputs[1]):
        return math.inf
    if (number := abs(scalar(other) or 0)) and 1 / 32 <= number <= 32:
        return number if op(node) == "Mul" else 1 / number
    return 1.0 if op(node) == "Mul" and (other in flags or _is_binary(other)) else math.inf


def _filled_with(node: ir.Node) -> float:
    return attribute(node, "value").numpy().item() if "value" in node.attributes else 0


def _is_binary(value: ir.Value) -> bool:
    contents = array(value, _LARGEST_MASK)
    return contents is not None and all(np.isin(part, (-1, 0, 1)).all() for part in (contents.flat[:64], contents))


def _is_multiplied(value: ir.Value) -> bool:
    """Whether an input is the flag in `(1 - mask) * -1e9`, and so no fill itself."""
    path = downstream(
        [value], lambda node: op(node) in CARRIERS and sum(not weight(v) for v in float_sources(node)) == 1
    )
    return any(op(node) == "Mul" and abs(scalar(each) or 0) >= _HUGE for node in path for each in operands(node))


def _is_fill(value: ir.Value, flags: Set[ir.Value]) -> bool:
    # Asking first who reads it keeps the layers' weights from being read.
    is_carried = any(op(node) in CARRIERS - {"Gather", "Transpose"} for node in value.consumers())
    contents = array(value, _LARGEST_MASK) if is_carried and value.dtype == FLOAT else None
    if contents is None or not contents.size:
        return False
    if contents.size == 1 and contents.item() >= _HUGE:
        # As in `scores - 1e9 * padding` and `(mask - 1) * 1e9`.
        return all(op(node) == "Mul" and not flags.isdisjoint(node.inputs) for node in value.consumers())
    return bool(contents.min() <= MASKING and contents.max() < _HUGE)
