"""Composite ops: a norm, an activation or a guarded division that canonicalization has made one node.

Such a node has the domain `amp_convert` and, where there is one, the standard op's name, inputs and attributes,
whatever the model's opset. The last stage lowers each to the best form that the opset and the target have.
"""

import onnx_ir as ir

from ..graph.nodes import FLOAT, FLOAT16, attribute, operands
from .activations import FAST_GELU, GELU, plain_gelu
from .base import Decomposer

STANDARD_SINCE = {"LayerNormalization": 17, "Mish": 18, "Gelu": 20, "RMSNormalization": 23}
_LEAST_FP16 = 2.0**-24  # The least positive number.
_NEGLIGIBLE = 2.0**-33  # Added to that number, it changes it by 0.2%.
_LEAST_FP32 = 2.0**-149
_LEAST_GUARD = 2.0**-20  # fp16 holds it within 3%.
_LONGEST_VECTOR = 256  # Its length overflows only if its entries are over 4,000 on average.


def lower(g: Decomposer) -> ir.Value:
    name = g.node.op_type
    if name in STANDARD_SINCE and g.opset >= STANDARD_SINCE[name] and g.has(name):
        return g.copy(g.node, *g.node.inputs)
    return LOWERINGS[name](g)


def _gelu(g: Decomposer) -> ir.Value:
    approximate = attribute(g.node, "approximate")
    fused = FAST_GELU if approximate == "tanh" else GELU
    return g.add(fused, g.x) if g.has(fused) else plain_gelu(g, g.x, approximate)


def _mish(g: Decomposer) -> ir.Value:
    x = g.x if g.has("Softplus", "Tanh", "Mul") else g.cast(g.x, FLOAT)
    return g.cast(g.add("Mul", x, g.add("Tanh", g.add("Softplus", x))), g.dtype)


def _norm(g: Decomposer) -> ir.Value:
    """An fp32 core that casts back before the scale: the form that ONNX Runtime fuses when it loads."""
    x, axes = g.cast(g.x, FLOAT), list(range(attribute(g.node, "axis"), 0))
    if g.node.op_type == "LayerNormalization":
        x = g.add("Sub", x, g.add("ReduceMean", x, axes=axes))
    # The runtime drops an Add of zero, and then does not know the norm.
    epsilon = attribute(g.node, "epsilon") or _LEAST_FP32
    spread = g.add("Add", g.add("ReduceMean", g.add("Pow", x, 2), axes=axes), epsilon)
    result = g.cast(g.add("Div", x, g.add("Sqrt", spread)), g.dtype)
    for kind, parameter in zip(("Mul", "Add"), operands(g.node)[1:], strict=False):
        result = g.add(kind, result, parameter)
    return result


def _unit_length(g: Decomposer) -> ir.Value:
    """The kernel has no epsilon, and gives zeros for zeros. No other fp16 vector is short enough to meet one."""
    axis, p, floor, offset = (attribute(g.node, name) for name in ("axis", "p", "floor", "offset"))
    is_unguarded = floor <= _LEAST_FP16 and offset <= _NEGLIGIBLE if g.dtype == FLOAT16 else floor == offset == 0
    if is_unguarded and g.has("LpNormalization"):
        return g.add("LpNormalization", g.x, axis=axis, p=p)
    # ReduceL2 sums in fp32 too. A short vector's length fits fp16, and is rounded no more than its entries are.
    size = g.x.shape[axis] if g.x.shape else None
    fits = p == 2 and isinstance(size, int) and size <= _LONGEST_VECTOR and max(floor, offset) >= _LEAST_GUARD
    x = g.x if fits and g.has("ReduceL2", "Max", "Add", "Div") else g.cast(g.x, FLOAT)
    # Over a single entry, some kernels copy it with its sign.
    length = g.add(f"ReduceL{p}", x if isinstance(size, int) and size > 1 else g.add("Abs", x), axes=[axis])
    for kind, number in (("Max", floor), ("Add", offset)):
        if number:
            length = g.add(kind, length, number)
    return g.cast(g.add("Div", x, length), g.dtype)


def _guarded_division(g: Decomposer) -> ir.Value:
    """The divisor is not negative. An epsilon that fp16 lacks is below its rounding, and only keeps it from 0."""
    epsilon = attribute(g.node, "epsilon")
    is_lost = g.dtype == FLOAT16 and epsilon < _LEAST_FP16
    guard, number = ("Max", _LEAST_FP16) if is_lost else (attribute(g.node, "guard"), epsilon)
    dtype = g.dtype if g.has(guard, "Div") else FLOAT
    dividend, divisor = (g.cast(value, dtype) for value in operands(g.node))
    return g.cast(g.add("Div", dividend, g.add(guard, divisor, number)), g.dtype)


LOWERINGS = {
    "Div": _guarded_division,
    "Gelu": _gelu,
    "LayerNormalization": _norm,
    "LpNormalization": _unit_length,
    "Mish": _mish,
    "RMSNormalization": _norm,
}
