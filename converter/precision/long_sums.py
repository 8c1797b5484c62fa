"""What the plan does about the kernels that add up in 16 bits. Their error, and their sum, grow with each term."""

import math
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from ..analysis.flow import upstream
from ..analysis.shapes import Shapes, shapes_of
from ..graph.nodes import attribute, key, op, operands, opset_of, walk
from ..ops import MOVEMENT
from ..targets import Target
from .plan import Ranges

LONG_SUMS = "long-sum"
_POOLS = ("AveragePool", "GlobalAveragePool")
# Over alike tokens, every step of a weighted mean rounds the same way. The error nears 1e-2 at this length.
_LONGEST_MEAN = 272


def long_sums(model: ir.Model, target: Target) -> Iterator[tuple[ir.Node, str]]:
    """The check sees a sum only at the samples' sizes, so one of open length, as over attention's keys, stays fp32."""
    nodes = [node for node in walk(model.graph) if op(node) in target.longest_sums]
    shapes = shapes_of(model) if nodes else None
    for node in nodes:
        assert shapes is not None
        if (count := _terms(node, shapes, opset_of(node, model))) is None:
            yield node, "its kernel adds up in 16 bits, and the number of terms is not fixed"
        elif count > min(target.longest_sums[op(node)], _LONGEST_MEAN if _is_weighted_mean(node) else math.inf):
            yield node, f"its kernel would add up {count} terms in 16 bits"


def _is_weighted_mean(node: ir.Node) -> bool:
    if op(node) not in ("Einsum", "MatMul"):
        return False
    weighing = upstream(node.inputs[:2], lambda each: op(each) in MOVEMENT | {"Cast", "Dropout", "Softmax"})
    return "Softmax" in map(op, weighing)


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
