"""Matrix products and convolutions with something fused in."""

from typing import Any

import onnx_ir as ir

from ...graph.nodes import attributes
from ..driver import NearMiss
from .writer import Spelling, Writer

# With the attributes that their parameters stand for.
_ACTIVATIONS = {"HardSigmoid": ("alpha", "beta"), "LeakyRelu": ("alpha",), "Relu": (), "Sigmoid": (), "Tanh": ()}


def _own_attributes(add: Writer) -> dict[str, Any]:
    return {name: each for name, each in attributes(add.node).items() if not name.startswith("activation")}


def _activate(add: Writer, value: ir.Value, parameters: list[float | None]) -> ir.Value:
    if not (name := add.setting("activation")):
        return value
    if name == "Clip" and len(bounds := [add.number(each) for each in parameters if each is not None]) == 2:
        return add("Clip", value, *bounds)
    given: dict[str, Any] = dict(zip(_ACTIVATIONS.get(name, ()), [*parameters, None, None], strict=False))
    if name not in _ACTIVATIONS or None in given.values():
        raise NearMiss(f"its activation is {name}")
    return add(name, value, **given)


def _conv(add: Writer) -> list[ir.Value]:
    x, weights, bias, skip = add.inputs(4)
    result = add("Conv", x, weights, bias, **_own_attributes(add))
    return [_activate(add, add.plus(result, skip), list(add.setting("activation_params", ())))]


def _gemm(add: Writer) -> list[ir.Value]:
    result = add("Gemm", *add.inputs(3), **_own_attributes(add))
    return [_activate(add, result, [add.setting("activation_alpha"), add.setting("activation_beta")])]


def _matmul(add: Writer) -> list[ir.Value]:
    def side(value: ir.Value, letter: str) -> ir.Value:
        moves_batch, swaps = add.setting(f"transBatch{letter}"), add.setting(f"trans{letter}")
        if not (moves_batch or swaps) or len(order := list(range(len(add.dims(value))))) < 2:
            return value
        if moves_batch:
            order = [*order[1:-1], 0, order[-1]]
        return add("Transpose", value, perm=[*order[:-2], order[-1], order[-2]] if swaps else order)

    if add.setting("transA") and len(add.dims(add.inputs(2)[1])) == 1:
        raise NearMiss("it is transposed for a vector")
    product, alpha = add("MatMul", *map(side, add.inputs(2), "AB")), add.setting("alpha")
    return [product if alpha == 1 else add("Mul", product, add.number(alpha))]


SPELLINGS: dict[str, Spelling] = {
    "com.microsoft.FusedConv": _conv,
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.FusedMatMul": _matmul,
}
