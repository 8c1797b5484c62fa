"""Bring tensors that overflow, or nearly do, into range by powers of two. It is exact and adds no node.

A tensor's *region* is every tensor that must be scaled with it: sums, ReLUs and moves keep a scale, so they join their
inputs and outputs. A region ends where a constant can make or cancel the factor: in the weights of a linear op, or in
a norm, which only needs its epsilon adjusted. If it reaches anything else, it cannot be scaled.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.flow import Owners, float_sources, sources
from ..graph.edit import Editor, sweep
from ..graph.nodes import (
    FLOAT,
    SHAPE_READERS,
    attribute,
    bodies,
    graphs_in,
    is_tensor,
    label,
    op,
    operand,
    operands,
    readers,
    size,
    walk,
    weight,
)
from ..graph.notes import EXCLUDED
from ..ops import MOVEMENT, NORMS
from .fit import ConstantFit
from .masks import find_masks
from .plan import Range, Ranges


class _Room(NamedTuple):
    trigger: int
    """A tensor is scaled when it comes within this factor of the type's limit."""
    headroom: int
    """It is left with up to this much."""
    footroom: int = 1
    """The weights must still fit if they shrink by this factor more."""
    most: int = 126
    """The largest exponent."""


_FOR_SAMPLES = _Room(4, 16)
# A bound needs no headroom. But real values may lie far below it, where they must not underflow.
_FOR_BOUNDS = _Room(1, 1, footroom=16, most=10)
_RESIZES = ("Resize", "Upsample")  # Their other inputs are coordinates.
_KEEP_SCALE = MOVEMENT | {
    *("Abs", "Add", "AveragePool", "Clip", "GlobalAveragePool", "GlobalMaxPool", "LeakyRelu", "Max", "MaxPool"),
    *("Mean", "Min", "Neg", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Sub", "Sum"),
    *_RESIZES,
}
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Mul", "Div")
_LINEAR = {"Conv", "ConvTranspose", "Gemm", "MatMul", *_KEEP_SCALE}
# Before opset 11, Clip and Pad hold their numbers in attributes.
_ABSOLUTE_ATTRIBUTES = {"min", "max", "value"}
_NORMS = {name for name in NORMS if "Skip" not in name}
_UNBALANCED = "the factor would not cancel in a product of two tensors"


# Each tensor of a region, with 1 if it is divided by the factor and -1 if it is multiplied.
Region = dict[ir.Value, int]


def scales_for_samples(model: ir.Model, ranges: Ranges, constants: ConstantFit) -> dict[str, int]:
    return _choose(model, {name: each.peak for name, each in ranges.items()}, constants, _FOR_SAMPLES)


def scales_for_bounds(model: ir.Model, peaks: Mapping[str, float], constants: ConstantFit) -> dict[str, int]:
    return _choose(model, peaks, constants, _FOR_BOUNDS)


def _choose(model: ir.Model, peaks: Mapping[str, float], constants: ConstantFit, room: _Room) -> dict[str, int]:
    limit = float(constants.limits.max)
    if not any(each * room.trigger > limit for each in peaks.values()):
        return {}
    masks = find_masks(model, ir.DataType.from_numpy(constants.limits.dtype)).limits
    scales: dict[str, int] = {}
    tried, owners = set(masks), Owners(model)

    def peak(value: ir.Value) -> float:
        name = str(value.name)
        return peaks.get(name, 0) / 2 ** scales.get(name, 0)

    def scale(region: Region, exponent: int) -> bool:
        """Scale the region, if its constants and the tensors that grow still fit."""
        trial = ChainMap(
            {str(v.name): scales.get(str(v.name), 0) + sign * exponent for v, sign in region.items()}, scales
        )
        edits = ((node, *edit) for node in _border(region) for edit in _constant_edits(node, trial) if edit[1])
        tensors = ((weight(node.inputs[index]), node, 2.0**-by) for node, index, by in edits)
        if any(sign < 0 and peak(value) * 2**exponent * room.headroom > limit for value, sign in region.items()):
            return False
        tried = ((tensor, node, factor / room.footroom if factor < 1 else factor) for tensor, node, factor in tensors)
        if any(tensor is not None and constants.misfit(tensor, node, factor) for tensor, node, factor in tried):
            return False
        scales.update(trial.maps[0])
        return True

    for seed in (value for node in walk(model.graph) for value in node.outputs):
        if seed in tried or peak(seed) * room.trigger <= limit:
            continue
        region, obstacle = region_of(seed, 1, owners)
        tried.update(region)
        if obstacle or not masks.keys().isdisjoint(region):
            continue
        # Other branches that read the same weights are scaled alike, so that those are stored once.
        for source, sign in list(_sharers_in_other_graphs(region)):
            if source not in tried and source.name not in scales:
                twin, obstacle = region_of(source, sign, owners)
                if not obstacle and tried.isdisjoint(twin):
                    region |= twin
                    tried.update(twin)
        need = max(peak(value) for value, sign in region.items() if sign > 0) / limit
        # Less headroom is better than weights that no longer fit.
        most = math.ceil(math.log2(need * room.headroom))
        least = max(1, min(most, math.ceil(math.log2(need)) + 1))
        exponents = range(min(most, room.most), least - 1, -1)
        if exponent := next((each for each in exponents if scale(region, each)), 0):
            for source, sign in _sharers_of_tables(region, model):
                tied, obstacle = region_of(source, sign, owners)
                if not obstacle and not any(value.name in scales for value in tied):
                    scale(tied, exponent)
    return dict(sorted(scales.items()))


def _variables(node: ir.Node, count: int | None = None) -> list[ir.Value]:
    count = 1 if op(node) in _RESIZES else count
    return [value for value in operands(node)[:count] if is_tensor(value, FLOAT) and weight(value) is None]


def _has_absolute_numbers(node: ir.Node, is_scaled: Callable[[ir.Value], object]) -> bool:
    """Whether it holds numbers that no edit of a constant would scale, or takes a scaled tensor for coordinates."""
    if op(node) in _RESIZES:
        data, *others = operands(node)
        return bool(attribute(node, "extrapolation_value") or weight(data)) or any(map(is_scaled, others))
    return not _ABSOLUTE_ATTRIBUTES.isdisjoint(node.attributes)


def _is_transposed_weight(value: ir.Value) -> bool:
    return (node := value.producer()) is not None and op(node) == "Transpose" and weight(node.inputs[0]) is not None


def _border(region: Region) -> dict[ir.Node, None]:
    """Every node that makes or reads a tensor of the region."""
    return dict.fromkeys(node for value in region for node in (value.producer(), *readers(value)) if node is not None)


def _sharers_of_tables(region: Region, model: ir.Model) -> Iterator[tuple[ir.Value, int]]:
    """What to scale so that the other readers of a scaled embedding table need no copy of it.

    Another lookup shrinks with the table. A tied output layer's input grows to match. Some exporters store that
    layer as a transposed copy, which a fusion ties again.
    """
    lookups = (node for node in _border(region) if op(node) == "Gather" and weight(node.inputs[0]))
    for table in dict.fromkeys(operands(node)[0] for node in lookups):
        turned = tuple(table.shape or ())[::-1]
        matrices = (operands(node)[1] for node in walk(model.graph) if op(node) == "MatMul")
        copies = [each for each in matrices if weight(each) and each.shape == turned and turned != turned[::-1]]
        for form in (table, *copies, *(node.outputs[0] for node in readers(table) if op(node) == "Transpose")):
            for node in readers(form):
                if op(node) == "Gather":
                    yield node.outputs[0], 1
                elif op(node) in ("Gemm", "MatMul") and weight(source := operands(node)[0]) is None:
                    yield source, -1


def _sharers_in_other_graphs(region: Region) -> Iterator[tuple[ir.Value, int]]:
    for node in _border(region):
        for index, matrix in enumerate(node.inputs):
            others = matrix.uses() if matrix is not None and weight(matrix) and (size(matrix) or 0) > 1 else ()
            for other in (
                each
                for each, place in others
                if (op(each), place) == (op(node), index) and each.graph is not node.graph
            ):
                pairs = zip((*node.inputs, *node.outputs), (*other.inputs, *other.outputs), strict=False)
                yield from ((theirs, region[ours]) for ours, theirs in pairs if ours in region and theirs is not None)


def region_of(seed: ir.Value, seed_sign: int, owners: Owners) -> tuple[Region, str]:
    """The tensors that scale with `seed`, and the first thing that keeps them from it, in words."""
    region, pending, is_closed, obstacle = {seed: seed_sign}, [seed], True, ""
    moves, products = set(), set()
    while pending:
        value = pending.pop()
        producer, sign = value.producer(), region[value]
        joined = dict.fromkeys(returned := owners.returned_as(value), sign)
        is_closed &= producer is not None and (bool(returned) or not value.is_graph_output())
        if not (is_closed or obstacle):
            obstacle = f"the factor would reach {value.name}, which is an {'input' if producer is None else 'output'}"
        for node in (each for each in (producer, *readers(value)) if each is not None and each not in moves):
            factors = _variables(node, 2)
            if EXCLUDED.of(node) or _has_absolute_numbers(node, region.__contains__):
                is_closed = False
            elif op(node) == "If":
                joined |= {body.outputs[value.index() or 0]: sign for body in bodies(node)}
            elif op(node) in _KEEP_SCALE:
                moves.add(node)
                joined |= {each: sign for each in (*_variables(node), *node.outputs) if is_tensor(each, FLOAT)}
            elif op(node) in _NORMS:
                parameters = operands(node)[1:]
                is_closed &= all(map(weight, parameters)) if node is producer else value not in parameters
                is_closed &= not any(each.uses() or each.is_graph_output() for each in node.outputs[1:])
            elif (
                op(node) not in _PRODUCTS
                or len(_variables(node)) > len(factors)
                or (op(node) == "Div" and weight(node.inputs[1]) is None)
            ):
                is_closed = False
            elif len(factors) == 2 and node not in products:
                # With no constant to absorb it, the factor passes on to another operand or to the result.
                products.add(node)
                best = max(factors, key=lambda each: (_is_transposed_weight(each), op(each.producer()) in _LINEAR))
                if node is producer:
                    joined[best] = sign
                else:
                    joined |= (
                        {best: -sign} if best is not value and _is_transposed_weight(best) else {node.outputs[0]: sign}
                    )
            if not (is_closed or obstacle):
                obstacle = f"{label(node)} {'is excluded and ' if EXCLUDED.of(node) else ''}cannot carry a factor"
        is_closed &= all(region.get(each, wanted) == wanted for each, wanted in joined.items())
        if not (is_closed or obstacle):
            obstacle = _UNBALANCED
        pending += [each for each in joined if each not in region]
        region |= {each: wanted for each, wanted in joined.items() if each not in region}
    return region, obstacle or ("" if all(_is_balanced(node, region) for node in products) else _UNBALANCED)


def _is_balanced(product: ir.Node, region: Region) -> bool:
    return sum(region.get(each, 0) for each in _variables(product, 2)) == region.get(product.outputs[0], 0)


def _constant_edits(node: ir.Node, scales: Mapping[str, int]) -> Iterator[tuple[int, int]]:
    """For each constant input: its index, and the power of two to divide it by."""
    result = scales.get(str(node.outputs[0].name), 0)
    given = sum(scales.get(str(value.name), 0) for value in _variables(node, 2))
    constants = [index for index, value in enumerate(node.inputs) if is_tensor(value, FLOAT) and weight(value)]
    for index in () if op(node) in _RESIZES else constants:
        if op(node) not in _PRODUCTS or index == 2:
            yield index, result
        elif op(node) == "Div" and index == 1:
            yield index, given - result
        elif index == max(each for each in constants if each < 2):
            yield index, result - given


def inexact_at(model: ir.Model, scales: Mapping[str, int]) -> str | None:
    """For scales that were not chosen on this graph: a tensor at which they would change its meaning."""

    def scale(value: ir.Value) -> int:
        return scales.get(str(value.name), 0)

    def is_exact(node: ir.Node) -> bool:
        variables, factors = _variables(node), _variables(node, 2)
        if op(node) in SHAPE_READERS:
            return True
        if op(node) == "If":
            return all([*map(scale, body.outputs)] == [*map(scale, node.outputs)] for body in bodies(node))
        if _has_absolute_numbers(node, scale):
            return False
        if op(node) in _KEEP_SCALE:
            return len({scale(value) for value in (*variables, *node.outputs) if is_tensor(value, FLOAT)}) == 1
        if op(node) in _NORMS:
            parameters = [value for value in variables if value is not node.inputs[0]]
            return not (parameters and any(map(scale, (*parameters, *node.outputs))))
        if op(node) not in _PRODUCTS or variables != factors or (op(node) == "Div" and not weight(node.inputs[1])):
            return False
        return len(factors) < 2 or sum(map(scale, factors)) == scale(node.outputs[0])

    for value in (*(value for graph in graphs_in(model.graph) for value in graph.inputs), *model.graph.outputs):
        if scale(value):
            return value.name
    for node in walk(model.graph) if scales else ():
        if (scaled := next(filter(scale, (*sources(node), *node.outputs)), None)) and not is_exact(node):
            return scaled.name
    return None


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
    return {name: each.times(2.0 ** -scales.get(name, 0)) for name, each in ranges.items()}
