"""Bring tensors that overflow, or nearly do, into range by powers of two. It is exact and adds no node.

A tensor's *region* is every tensor that must be scaled with it: sums, ReLUs and moves keep a scale, so they join their
inputs and outputs. A region ends where a constant can make or cancel the factor: in the weights of a linear op, or in
a norm, which only needs its epsilon adjusted. If it reaches anything else, it cannot be scaled.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from ..graph.edit import Editor, sweep
from ..graph.flow import float_sources
from ..graph.nodes import FLOAT, MOVEMENT, NORMS, attribute, is_tensor, op, operand, operands, readers, walk, weight
from .constants import Constants
from .masks import find_masks
from .plan import Range, Ranges

# A tensor is scaled when it comes within this factor of the type's limit, and is left with up to this much headroom.
_TRIGGER, _HEADROOM = 4, 16
_KEEP_SCALE = MOVEMENT | {
    *("Abs", "Add", "AveragePool", "Clip", "GlobalAveragePool", "GlobalMaxPool", "LeakyRelu", "Max", "MaxPool"),
    *("Mean", "Min", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Sub", "Sum"),
}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Div")
_NORMS = {name for name in NORMS if "Skip" not in name}


def choose_scales(model: ir.Model, ranges: Ranges, constants: Constants) -> dict[str, int]:
    limit = float(constants.limits.max)
    if not any(each.peak * _TRIGGER > limit for each in ranges.values()):
        return {}
    masks = find_masks(model, ir.DataType.from_numpy(constants.limits.dtype)).limits
    scales: Counter[str] = Counter()
    tried: set[ir.Value] = set()

    def peak(value: ir.Value) -> float:
        name = str(value.name)
        return ranges[name].peak / 2 ** scales[name] if name in ranges else 0

    for seed in (value for node in walk(model.graph) for value in node.outputs):
        if seed in tried or seed in masks or peak(seed) * _TRIGGER <= limit:
            continue
        region, is_closed = _region(seed)
        tried |= region
        if not is_closed or any(value in masks for value in region):
            continue
        need = max(map(peak, region)) / limit
        nodes = {node for value in region for node in (value.producer(), *readers(value)) if node is not None}
        # Less headroom is better than weights that no longer fit.
        for exponent in range(math.ceil(math.log2(need * _HEADROOM)), max(0, math.ceil(math.log2(need))), -1):
            trial = {str(value.name): scales[str(value.name)] + exponent for value in region}
            edits = [(node, *edit) for node in nodes for edit in _constant_edits(node, {**scales, **trial}) if edit[1]]
            tensors = ((weight(node.inputs[index]), node, 2.0**-by) for node, index, by in edits)
            if not any(tensor is not None and constants.misfit(tensor, node, factor) for tensor, node, factor in tensors):
                dict.update(scales, trial)
                break
    return dict(sorted(scales.items()))


def _variables(node: ir.Node, count: int | None = None) -> list[ir.Value]:
    return [value for value in operands(node)[:count] if is_tensor(value, FLOAT) and weight(value) is None]


def _region(seed: ir.Value) -> tuple[set[ir.Value], bool]:
    """The tensors that scale with `seed`, and whether constants can make and cancel the factor all around them."""
    region, pending, is_closed = {seed}, [seed], True
    products = set()
    while pending:
        value = pending.pop()
        producer = value.producer()
        joined: list[ir.Value] = []
        is_closed &= producer is not None and not value.is_graph_output()
        for node in filter(None, (producer, *readers(value)), ):
            factors = _variables(node, 2)
            if node.meta.get("excluded") or (op(node) == "Clip" and node.attributes) or "value" in node.attributes:
                is_closed = False
            elif op(node) in _KEEP_SCALE:
                joined += [*_variables(node), *(each for each in node.outputs if is_tensor(each, FLOAT))]
            elif op(node) in _NORMS:
                parameters = operands(node)[1:]
                is_closed &= all(map(weight, parameters)) if node is producer else value not in parameters
                is_closed &= not any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
            elif op(node) not in _PRODUCTS or len(_variables(node)) > len(factors):
                is_closed = False
            elif op(node) == "Div" and weight(node.inputs[1]) is None:
                is_closed = False
            elif len(factors) == 2:
                # With no constant to absorb it, the factor passes between one operand and the result.
                products.add(node)
                if node is not producer:
                    joined.append(node.outputs[0])
                elif region.isdisjoint(factors):
                    joined.append(min(factors, key=lambda each: op(each.producer()) not in _SCALABLE))
        pending += [each for each in dict.fromkeys(joined) if each not in region]
        region.update(joined)
    return region, is_closed and all(sum(each in region for each in _variables(node, 2)) == 1 for node in products)


_SCALABLE = {*_PRODUCTS, *_KEEP_SCALE}


def _constant_edits(node: ir.Node, scales: Mapping[str, int]) -> Iterator[tuple[int, int]]:
    """For each constant input: its index, and the power of two to divide it by."""
    result = scales.get(str(node.outputs[0].name), 0)
    given = sum(scales.get(str(value.name), 0) for value in _variables(node, 2))
    constants = [index for index, value in enumerate(node.inputs) if is_tensor(value, FLOAT) and weight(value)]
    for index in constants:
        if op(node) not in _PRODUCTS or index == 2:
            yield index, result
        elif op(node) == "Div" and index == 1:
            yield index, given - result
        elif index == max(each for each in constants if each < 2):
            yield index, result - given


def apply_scales(model: ir.Model, scales: Mapping[str, int]) -> None:
    editor = Editor(model)
    scaled: dict[tuple[ir.Value, int], ir.Value] = {}
    for node in walk(model.graph):
        if not any(value.name in scales for value in (*float_sources(node), *node.outputs)):
            continue
        for index, exponent in _constant_edits(node, scales):
            if exponent and (value := node.inputs[index]) is not None:
                if (value, exponent) not in scaled:
                    scaled[value, exponent] = _divided(value, exponent, editor)
                node.replace_input_with(index, scaled[value, exponent])
        if op(node) in _NORMS and (source := operand(node, 0)) is not None:
            epsilon = attribute(node, "epsilon", 1e-5) / 4.0 ** scales.get(str(source.name), 0)
            node.attributes.add(ir.AttrFloat32("epsilon", epsilon))
    sweep(model)


def _divided(value: ir.Value, exponent: int, editor: Editor) -> ir.Value:
    return editor.derive(lambda contents: contents * np.float32(2.0**-exponent), [value], f"{value.name}_scaled")


def scaled_ranges(ranges: Ranges, scales: Mapping[str, int]) -> dict[str, Range]:
    factors = {name: 2.0 ** -scales.get(name, 0) for name in ranges}
    return {name: Range(each.low * factors[name], each.high * factors[name], each.shape) for name, each in ranges.items()}
