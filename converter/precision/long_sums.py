"""What the plan does about the kernels that add up in 16 bits. Their error, and their sum, grow with each term."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from ..analysis.flow import upstream
from ..analysis.shapes import shapes_of
from ..graph.nodes import attribute, key, op, operands, opset_of, producer, readers, walk
from ..ops import MOVEMENT, NORMS
from ..ops.terms import most_terms
from ..targets import Target
from .cost import arithmetic
from .plan import Ranges

LONG_SUMS = "long-sum"
_POOLS = ("AveragePool", "GlobalAveragePool")
# Over alike tokens, every step of a weighted mean rounds the same way. The error nears 1e-2 at this length.
_LONGEST_MEAN = 272
_OUTLIER = 100  # Times the peak with which a residual stream starts.


def long_sums(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """The check sees a sum only at the samples' sizes, so one of open length, as over attention's keys, stays fp32."""
    nodes = [node for node in walk(model.graph) if op(node) in target.longest_sums]
    shapes = shapes_of(model) if nodes else None
    for node in nodes:
        assert shapes is not None
        if (count := most_terms(node, [shapes[each] for each in operands(node)], opset_of(node, model))) is None:
            yield node, "its kernel adds up in 16 bits, and the number of terms is not fixed"
        elif count > min(target.longest_sums[op(node)], _LONGEST_MEAN if _is_weighted_mean(node) else math.inf):
            yield node, f"its kernel would add up {count} terms in 16 bits"


def _is_weighted_mean(node: ir.Node) -> bool:
    if op(node) not in ("Einsum", "MatMul"):
        return False
    weighing = upstream(node.inputs[:2], lambda each: op(each) in MOVEMENT | {"Cast", "Dropout", "Softmax"})
    return "Softmax" in map(op, weighing)


def before_outliers(model: ir.Model, target: Target, ranges: Ranges) -> Iterator[tuple[ir.Node, str]]:
    """The sums of the early layers in which some tokens of a residual stream get values that dwarf all others.

    A token on the verge of that magnifies its error up to a hundredfold, and few inputs have one, so the check misses
    it. Where those layers are half of the arithmetic or more, they are left to the check.
    """
    if not target.longest_sums:
        return
    jumps, work = _jumps(model, ranges), arithmetic(model, ranges)
    for graph in dict.fromkeys(jump.graph for jump in jumps):
        whole = sum(work.get(key(node), 0) for node in graph or ())
        for jump in reversed([each for each in jumps if each.graph is graph]):
            early = [node for node in upstream(jump.outputs, lambda _: True) if node.graph is graph]
            if 2 * sum(work.get(key(node), 0) for node in early) < whole:
                reason = f"its kernel adds up in 16 bits, and the outliers that arise up to {key(jump)!r} magnify that"
                yield from ((node, reason) for node in early if key(node) in work and op(node) in target.longest_sums)
                break


def _jumps(model: ir.Model, ranges: Ranges) -> list[ir.Node]:
    """The residual Adds that at least double their stream's peak, to many times what it started with."""
    starts: dict[ir.Value, float] = {}
    places, found = {node: place for place, node in enumerate(walk(model.graph))}, []
    for node in (node for node in places if op(node) == "Add" and key(node) in ranges):
        if any(each.name not in ranges or each.producer() is None for each in operands(node)):
            continue
        stream, update = sorted(operands(node), key=lambda each: places[producer(each)])
        before, after = ranges[str(stream.name)], ranges[key(node)]
        if before.shape == ranges[str(update.name)].shape and any(
            op(each) in NORMS for each in readers(node.outputs[0])
        ):
            start = starts[node.outputs[0]] = starts.get(stream, before.peak)
            if after.peak > max(2 * before.peak, _OUTLIER * start) and start:
                found.append(node)
    return found


def with_pooled_sums(model: ir.Model, target: Target, ranges: Ranges) -> Ranges:
    """The ranges, with that of its sum for a pool that holds one in 16 bits. Rescaling then makes room for the sum."""
    sums = {}
    for node in walk(model.graph):
        if op(node) in _POOLS and target.sums_in_16_bits(op(node)) and key(node) in ranges:
            seen = ranges.get(str(operands(node)[0].name))
            count = math.prod(attribute(node, "kernel_shape", seen.shape[2:] if seen else ()))
            if count <= target.longest_sums.get(op(node), math.inf):
                sums[key(node)] = ranges[key(node)].times(count)
    return {**ranges, **sums}
