"""What a real kernel keeps in 16 bits inside an op. The emulation rounds that too."""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.edit import Editor
from ..graph.nodes import FLOAT, attribute, attributes, op, operand, operands, rank
from ..graph.notes import Note
from ..ops import BIAS_INPUT

INT64 = ir.DataType.INT64
# These round their running sum at each step, which the emulation does not.
UNEMULATED = ("CumSum",)
STORED_AS: Note[ir.DataType | None] = Note("stored_as", None)


def round_inside(node: ir.Node, dtype: ir.DataType, editor: Editor) -> None:
    """For a node of an emulation whose result is stored in `dtype`."""
    if op(node) in _KERNELS and editor.opset >= 10:
        _KERNELS[op(node)](_Kernel(node, dtype, editor))


class _Kernel:
    def __init__(self, node: ir.Node, dtype: ir.DataType, editor: Editor) -> None:
        self.node, self.dtype, self.editor, self.add = node, dtype, editor, partial(editor.add, node)

    def number(self, number: float) -> ir.Value:
        return self.editor.constant(np.array(number, np.float32), "inside")

    def stored(self, value: ir.Value, what: str) -> ir.Value:
        """The rounded value. If it overflows, the op's first input turns to NaN."""
        add, node = self.add, self.node
        low = add("Cast", value, dtype=self.dtype, to=self.dtype)
        rounded = add("Cast", low, name=f"{node.outputs[0].name} ({what} inside)", dtype=FLOAT, to=FLOAT)
        STORED_AS.set(rounded, self.dtype)
        zero_or_nan = add("ReduceSum", add("Sub", rounded, rounded), keepdims=0)
        node.replace_input_with(0, add("Add", node.inputs[0], zero_or_nan, dtype=FLOAT))
        return rounded

    def integers(self, *numbers: int) -> ir.Value:
        return self.editor.integers(numbers)

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self.add("Gather", self.add("Shape", value, dtype=INT64), self.integers(axis))

    def reshape(self, value: ir.Value, *sizes: ir.Value) -> ir.Value:
        literal: dict[str, Any] = {"allowzero": 1} if self.editor.opset >= 14 else {}
        return self.add("Reshape", value, self.add("Concat", *sizes, axis=0), **literal)

    def columns(self, value: ir.Value, start: ir.Value, count: ir.Value) -> ir.Value:
        return self.add("Slice", value, start, self.add("Add", start, count), self.integers(-1))

    def by_head(self, value: ir.Value) -> ir.Value:
        """As [batch, heads, tokens, depth], from that or from [batch, tokens, heads * depth].

        The rank may not be known, so both are read as [batch, heads or 1, tokens, 1 or heads, depth].
        """
        add, heads = self.add, attribute(self.node, "num_heads")
        count = add("Shape", add("Shape", value, dtype=INT64))
        outer, inner = (add("Gather", self.integers(0, 0, 0, *each), count) for each in ((1, heads), (heads, 1)))
        batch, tokens, depth = self.size(value, 0), self.size(value, -2), add("Div", self.size(value, -1), inner)
        moved = add("Transpose", self.reshape(value, batch, outer, tokens, inner, depth), perm=[0, 1, 3, 2, 4])
        return self.reshape(moved, batch, self.integers(heads), tokens, depth)

    def scores(self, q: ir.Value, k: ir.Value, mask: ir.Value | None, *, is_whole: bool) -> None:
        """The unfused kernel stores the scores: scaled, or unscaled if it has a mask of more than lengths.

        With no bias, the TensorRT kernels sum the unscaled ones in 16 bits. If `is_whole`, these are the op's very
        scores, and what rounding does to them is added to its bias. Otherwise they can only show an overflow.
        """
        add, node, place = self.add, self.node, BIAS_INPUT[op(self.node)]
        raw = add("MatMul", q := self.by_head(q), add("Transpose", self.by_head(k), perm=[0, 1, 3, 2]))
        bias = operand(node, place)
        if (mask is not None and rank(mask) != 1) or (bias is None and not attribute(node, "unidirectional", 0)):
            self.stored(raw, "unscaled scores")
        if scale := attribute(node, "scale", 0):
            scores = add("Mul", raw, self.number(scale))
        else:
            scores = add("Div", raw, add("Sqrt", add("Cast", self.size(q, 3), dtype=FLOAT, to=FLOAT)))
        change = add("Sub", self.stored(scores, "scores"), scores)
        if is_whole:
            node.resize_inputs(max(len(node.inputs), place + 1))
            node.replace_input_with(place, change if bias is None else add("Add", change, bias))


def _packed_attention(kernel: _Kernel) -> None:
    node, add = kernel.node, kernel.add
    packed = add("MatMul", *node.inputs[:2], dtype=FLOAT)
    if (bias := operand(node, 2)) is not None:
        packed = add("Add", packed, bias)
    kernel.stored(packed, "Q, K and V")
    widths = attribute(node, "qkv_hidden_sizes")
    width = kernel.integers(widths[0]) if widths else add("Div", kernel.size(packed, 2), kernel.integers(3))
    q, k = (kernel.columns(packed, start, width) for start in (kernel.integers(0), width))
    kernel.scores(q, k, operand(node, 3), is_whole=operand(node, 4) is None and not attribute(node, "do_rotary"))


def _separate_attention(kernel: _Kernel) -> None:
    node, add = kernel.node, kernel.add
    if operand(node, 2) is None:  # Packed, for which the CPU has no kernel.
        return
    q, k = operands(node)[:2]
    if (bias := operand(node, 3)) is not None:
        width = kernel.size(q, 2)
        q = add("Add", q, kernel.columns(bias, kernel.integers(0), width))
        # Keys that have their heads first have had their bias.
        late = add("Sub", kernel.integers(4), add("Shape", add("Shape", k, dtype=INT64)))
        own = kernel.columns(bias, width, kernel.size(k, -1))
        k = add("Add", k, add("Mul", own, add("Cast", late, dtype=FLOAT, to=FLOAT)))
    kernel.scores(q, k, operand(node, 4), is_whole=operand(node, 6) is None)


def _sum_first(kernel: _Kernel) -> None:
    """The sum is stored before it is divided or its log is taken, and a mean's divisor has 16 bits too."""
    node, add, data = kernel.node, kernel.add, operands(kernel.node)[0]
    given, inputs = attributes(node), list(node.inputs[1:])
    if "axes" in given:
        listed, stated = kernel.editor.axes("ReduceSum", given.pop("axes"))
        inputs, given = [*listed], given | stated
    total = kernel.stored(add("ReduceSum", data, *inputs, **given), "sum")
    if op(node) == "ReduceMean":
        whole, results = (add("Cast", add("Size", each, dtype=INT64), dtype=FLOAT, to=FLOAT) for each in (data, total))
        kernel.stored(add("Div", whole, add("Max", results, kernel.number(1))), "count")


_KERNELS = {
    "ReduceLogSum": _sum_first,
    "ReduceMean": _sum_first,
    "com.microsoft.Attention": _packed_attention,
    "com.microsoft.MultiHeadAttention": _separate_attention,
}
