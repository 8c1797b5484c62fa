"""What the plan does about the kernels that add up in 16 bits. Their error, and their sum, grow with each term."""

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ..analysis.shapes import Shapes, shapes_of
from ..graph.nodes import attribute, key, op, operands, opset_of, walk
from ..graph.notes import WIDENED
from ..targets import Target
from .cost import CASTS_COST_MORE
from .plan import REPAIRED, Plan, Ranges

LONG_SUMS = "long-sum"
_POOLS = ("AveragePool", "GlobalAveragePool")


def long_sums(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """The check sees a sum only at the samples' sizes, so one of open length, as over attention's keys, stays fp32."""
    nodes = [node for node in walk(model.graph) if op(node) in target.longest_sums]
    shapes = shapes_of(model) if nodes else None
    for node in nodes:
        assert shapes is not None
        if (count := _terms(node, shapes, opset_of(node, model))) is None:
            yield node, "its kernel adds up in 16 bits, and the number of terms is not fixed"
        elif count > target.longest_sums[op(node)]:
            yield node, f"its kernel would add up {count} terms in 16 bits"


def _terms(node: ir.Node, shapes: Shapes, opset: int) -> int | None:
    """The most that one element of the result sums. None if that is not fixed."""
    known = [shapes[value] for value in operands(node)]
    first, second = (list(each or ()) for each in (*known, None)[:2])
    choices: list[list[Any]]  # Each is the sizes of the summed axes, as one operand has them.
    match op(node):
        case "AveragePool":
            choices = [list(attribute(node, "kernel_shape"))]
        case "GlobalAveragePool":
            choices = [first[2:]]
        case "Conv":
            choices = [second[1:]]
        case "ConvTranspose":
            choices = [second[:1] + second[2:]]
        case "Gemm":
            choices = [first[:1] if attribute(node, "transA") else first[1:]]
            choices.append(second[1:] if attribute(node, "transB") else second[:1])
        case "MatMul":
            choices = [first[-1:], second[-2:][:1]]
        case "Einsum":
            choices = [[1, *_summed_by_einsum(node, known)]]
        case _:
            flattens = opset < 13
            choices = [first[attribute(node, "axis", 1 if flattens else -1) :][: None if flattens else 1]]
    fixed = (sizes for sizes in choices if sizes and all(isinstance(size, int) for size in sizes))
    return next(map(math.prod, fixed), None)


def _summed_by_einsum(node: ir.Node, known: list[Any]) -> list[int | None]:
    given, arrow, result = attribute(node, "equation").replace(" ", "").replace("...", ".").partition("->")
    is_summed = (lambda letter: letter not in result) if arrow else (lambda letter: given.count(letter) > 1)
    sizes: dict[str, int | None] = dict.fromkeys(each for each in given if each.isalpha() and is_summed(each))
    for term, dims in zip(given.split(","), known, strict=False):
        letters = term.replace(".", "." * (len(dims or ()) - len(term) + 1))
        for letter, size in zip(letters, dims or (), strict=False):
            if letter in sizes and isinstance(size, int) and size != 1:
                sizes[letter] = size
    return list(sizes.values())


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


def mark_widened(model: ir.Model, plan: Plan) -> None:
    """Note the nodes that were planned in 16 bits and then taken back. Their weights are known to fit."""
    if plan.options.keep_fp32_weights:
        return
    for node in walk(model.graph):
        if plan.decisions[key(node)].rule in (REPAIRED.rule, CASTS_COST_MORE.rule):
            WIDENED.set(node, True)
