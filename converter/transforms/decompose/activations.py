"""GELU and its kin, with the bias that comes before."""

import onnx_ir as ir

from .writer import END, Spelling, Writer


def _gelu(approximate: str) -> Spelling:
    return lambda add: [add.unit("Gelu", add.plus(*add.inputs(2)), approximate=approximate)]


def _quick_gelu(add: Writer) -> list[ir.Value]:
    alpha = add.setting("alpha")
    return [add("Mul", add.x, add("Sigmoid", add.x if alpha == 1 else add("Mul", add.x, add.number(alpha))))]


def _split_gelu(add: Writer) -> list[ir.Value]:
    half, both = add.width(add.x) // 2, add.plus(*add.inputs(2))
    return [add("Mul", add.part(both, 0, half), add.unit("Gelu", add.part(both, half, END), approximate="none"))]


def _swiglu(add: Writer) -> list[ir.Value]:
    gate, up = add.x, add.inputs(2)[1]
    if up is None:
        half = add.width(add.x) // 2
        gate, up = add.part(add.x, 0, half), add.part(add.x, half, END)
    if (limit := add.setting("limit")) > 0:
        gate = add("Min", gate, add.number(limit))
        up = add("Max", add("Min", up, add.number(limit)), add.number(-limit))
    alpha, beta = add.setting("activation_alpha"), add.setting("activation_beta")
    activated = add("Mul", gate, add("Sigmoid", gate if alpha == 1 else add("Mul", gate, add.number(alpha))))
    return [add("Mul", activated, add("Add", up, add.number(beta)) if beta else up)]


SPELLINGS: dict[str, Spelling] = {
    "com.microsoft.BiasAdd": lambda add: [add.plus(*add.inputs(3))],
    "com.microsoft.BiasGelu": _gelu("none"),
    "com.microsoft.BiasSplitGelu": _split_gelu,
    "com.microsoft.FastGelu": _gelu("tanh"),
    "com.microsoft.Gelu": _gelu("none"),
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SwiGLU": _swiglu,
}
