"""Write each unit, such as a folded norm or GELU, in the best form that the opset and the target have."""

import math
from functools import partial

import numpy as np
import onnx_ir as ir

from amp_lists.targets import KernelTable

from ...graph.edit import Editor
from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, TYPE_NAMES, attribute, operands
from ..driver import Pattern, Rewrite

STANDARD_SINCE = {"LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23}
FLOAT16 = ir.DataType.FLOAT16
LEAST_FP16 = 2.0**-24  # The least positive number.
_NEGLIGIBLE = 2.0**-33  # Added to that number, it changes it by 0.2%.
_LEAST_FP32 = 2.0**-149
_LEAST_GUARD = 2.0**-20  # fp16 holds it within 3%.
_LONGEST_VECTOR = 256  # Its length overflows only if its entries are over 4,000 on average.


class Units(Pattern[ir.Node]):
    kind, roots = "unit", (*STANDARD_SINCE, "Div", "LpNormalization")

    def __init__(self, editor: Editor, target: KernelTable) -> None:
        self.editor, self.target = editor, target

    def match(self, node: ir.Node) -> ir.Node | None:
        return node if node.domain == COMPOSITE_DOMAIN else None

    def rewrite(self, match: ir.Node) -> Rewrite:
        unit = _Unit(match, self.editor, self.target)
        if match.op_type not in STANDARD_SINCE:
            return Rewrite({match.outputs[0]: unit.division() if match.op_type == "Div" else unit.unit_length()})
        if self.editor.opset >= STANDARD_SINCE[match.op_type] and unit.has(match.op_type):
            return Rewrite({match.outputs[0]: self.editor.copy(match, *match.inputs)})
        return Rewrite({match.outputs[0]: unit.gelu() if match.op_type == "Gelu" else unit.norm()})


class _Unit:
    def __init__(self, node: ir.Node, editor: Editor, target: KernelTable) -> None:
        self.node, self.editor, self.target = node, editor, target
        self.x, *self.parameters = operands(node)
        self.dtype = self.x.dtype or FLOAT
        self.add = partial(editor.add, node)

    def has(self, *ops: str) -> bool:
        dtype = TYPE_NAMES[self.dtype]
        return all(self.target.supports(name, 1 if "." in name else self.editor.opset, dtype) for name in ops)

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.add("Cast", value, dtype=dtype, to=dtype)

    def number(self, number: float, like: ir.Value) -> ir.Value:
        return self.editor.constant(
            np.array(number, (like.dtype or FLOAT).numpy()), f"{self.node.outputs[0].name}_term"
        )

    def gelu(self) -> ir.Value:
        add, number = self.add, self.number
        by_tanh = attribute(self.node, "approximate") == "tanh"
        if self.has(contrib := "com.microsoft.FastGelu" if by_tanh else "com.microsoft.Gelu"):
            return add(contrib, self.x)
        x = self.x if self.has("Tanh" if by_tanh else "Erf", "Add", "Mul", "Div") else self.cast(self.x, FLOAT)
        if by_tanh:
            # If x * x overflows, Tanh still gives the right sign.
            slope = add("Add", add("Mul", add("Mul", x, x), number(0.044715, x)), number(1, x))
            squashed = add("Tanh", add("Mul", add("Mul", x, number(math.sqrt(2 / math.pi), x)), slope))
        else:
            squashed = add("Erf", add("Div", x, number(math.sqrt(2), x)))
        return self.cast(add("Mul", add("Mul", x, number(0.5, x)), add("Add", squashed, number(1, x))), self.dtype)

    def norm(self) -> ir.Value:
        """An fp32 core that casts back before the scale: the form that ONNX Runtime fuses when it loads."""
        add, x = self.add, self.cast(self.x, FLOAT)
        if self.node.op_type == "LayerNormalization":
            x = add("Sub", x, self.mean(x))
        # The runtime drops an Add of zero, and then does not know the norm.
        epsilon = attribute(self.node, "epsilon") or _LEAST_FP32
        spread = add("Add", self.mean(add("Pow", x, self.number(2, x))), self.number(epsilon, x))
        result = self.cast(add("Div", x, add("Sqrt", spread)), self.dtype)
        for kind, parameter in zip(("Mul", "Add"), self.parameters, strict=False):
            result = add(kind, result, parameter)
        return result

    def unit_length(self) -> ir.Value:
        """The kernel has no epsilon, and gives zeros for zeros. No other fp16 vector is short enough to meet one."""
        add, axis = self.add, attribute(self.node, "axis")
        floor, offset = attribute(self.node, "floor"), attribute(self.node, "offset")
        is_unguarded = floor <= LEAST_FP16 and offset <= _NEGLIGIBLE if self.dtype == FLOAT16 else floor == offset == 0
        if is_unguarded and self.has("LpNormalization"):
            return add("LpNormalization", self.x, axis=axis, p=2)
        # ReduceL2 sums in fp32 too. A short vector's length fits fp16, and is rounded no more than its entries are.
        size = self.x.shape[axis] if self.x.shape else None
        fits = isinstance(size, int) and size <= _LONGEST_VECTOR and max(floor, offset) >= _LEAST_GUARD
        x = self.x if fits and self.has("ReduceL2", "Max", "Add", "Div") else self.cast(self.x, FLOAT)
        length = self.editor.reduce(self.node, "ReduceL2", x, [axis])
        for kind, number in (("Max", floor), ("Add", offset)):
            if number:
                length = add(kind, length, self.number(number, x))
        return self.cast(add("Div", x, length), self.dtype)

    def division(self) -> ir.Value:
        """The divisor is not negative. An epsilon that fp16 lacks is below its rounding, and only keeps it from 0."""
        epsilon = attribute(self.node, "epsilon")
        is_lost = self.dtype == FLOAT16 and epsilon < LEAST_FP16
        guard, number = ("Max", LEAST_FP16) if is_lost else ("Add", epsilon)
        dtype = self.dtype if self.has(guard, "Div") else FLOAT
        dividend, divisor = (self.cast(value, dtype) for value in (self.x, *self.parameters))
        return self.cast(self.add("Div", dividend, self.add(guard, divisor, self.number(number, divisor))), self.dtype)

    def mean(self, value: ir.Value) -> ir.Value:
        return self.editor.reduce(self.node, "ReduceMean", value, range(attribute(self.node, "axis"), 0))
