"""The sum behind each element of a product, a pool or a Softmax: along which axes it runs, and over how many terms."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from ..graph.nodes import attribute, op

Sizes = Iterable[Any] | None  # An operand's. One that is no int is not fixed.


def summed_axes(node: ir.Node) -> tuple[int, int] | None:
    """Of a product whose operands both have two axes or more: the axis of each along which its sum can be cut."""
    match op(node):
        case "MatMul":
            return -1, -2
        case "Gemm":
            return 0 if attribute(node, "transA") else 1, 1 if attribute(node, "transB") else 0
        case "Conv" if attribute(node, "group", 1) == 1:
            return 1, 1
    return None


def most_terms(node: ir.Node, sizes: Sequence[Sizes], opset: int) -> int | None:
    """The most that one element of the result sums. None if that is not fixed."""
    known = [list(each or ()) for each in sizes]
    first, second = (*known, [])[:2]
    choices: list[list[Any]]  # Each is the sizes of the summed axes, as one operand has them.
    match op(node), summed_axes(node):
        case "AveragePool", _:
            choices = [list(attribute(node, "kernel_shape"))]
        case "GlobalAveragePool", _:
            choices = [first[2:]]
        case "Conv", _:
            choices = [second[1:]]
        case "ConvTranspose", _:
            choices = [second[:1] + second[2:]]
        case "Einsum", _:
            choices = [[1, *_summed_by_einsum(node, known)]]
        case _, (left, right):
            choices = [first[left:][:1], second[right:][:1]]
        case _:
            flattens = opset < 13
            choices = [first[attribute(node, "axis", 1 if flattens else -1) :][: None if flattens else 1]]
    fixed = (each for each in choices if each and all(isinstance(size, int) for size in each))
    return next(map(math.prod, fixed), None)


def _summed_by_einsum(node: ir.Node, known: list[list[Any]]) -> list[int | None]:
    given, arrow, result = attribute(node, "equation").replace(" ", "").replace("...", ".").partition("->")
    is_summed = (lambda letter: letter not in result) if arrow else (lambda letter: given.count(letter) > 1)
    sizes: dict[str, int | None] = dict.fromkeys(each for each in given if each.isalpha() and is_summed(each))
    for term, dims in zip(given.split(","), known, strict=False):
        letters = term.replace(".", "." * (len(dims) - len(term) + 1))
        for letter, size in zip(letters, dims, strict=False):
            if letter in sizes and isinstance(size, int) and size != 1:
                sizes[letter] = size
    return list(sizes.values())
