"""The fused ops that the CPU provider lacks, in plain fp32 ops that compute as their GPU kernels do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from ..graph.edit import Editor, sweep
from ..graph.nodes import FLOAT, attribute, attributes, op, operand, operands, producer, rank
from ..ops import without_cpu_kernel
from ..transforms.normalise import normalise

INT64 = ir.DataType.INT64
_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_SUMS_ERROR = 2**-20  # Of GroupNorm's fp32 sums, whose order differs from run to run. The unlucky sign is taken.
_ACTIVATIONS = {"com.microsoft.SwiGLU"}


def lacks_only_activations(model: ir.Model) -> bool:
    """Whether all that keeps the CPU provider from the model is cheap to spell out, with no need to emulate it."""
    lacking = {op(node) for node in without_cpu_kernel(model)}
    return bool(lacking) and lacking <= _ACTIVATIONS


def with_plain_activations(model: ir.Model) -> ir.Model:
    """A copy that has them in fp32 between Casts, as the CPU provider runs any op that has no 16-bit kernel."""
    model.graph.sort()
    model = model.clone()
    normalise(model)
    editor = Editor(model)
    for node in without_cpu_kernel(model):
        result = editor.widened(node)
        spell_plainly(producer(operands(producer(result))[0]), None, editor)
        editor.replace(node.outputs[0], result)
    sweep(model)
    return model


def spell_plainly(node: ir.Node, dtype: ir.DataType | None, editor: Editor) -> None:
    """For a node of an emulation, whose kernel has tensors of `dtype`. It is left with no reader."""
    for old, new in zip(node.outputs, _SPELLINGS[op(node)](_Writer(node, dtype, editor)), strict=False):
        if old.name:
            new.meta.update(old.meta)
            editor.replace(old, new)


class _Writer:
    def __init__(self, node: ir.Node, dtype: ir.DataType | None, editor: Editor) -> None:
        self.node, self.dtype, self.editor = node, dtype, editor
        self.add: Callable[..., ir.Value] = partial(editor.add, node, dtype=FLOAT)

    def number(self, number: float) -> ir.Value:
        return self.editor.constant(np.array(number, np.float32), "plain")

    def plus(self, first: ir.Value, second: ir.Value | None) -> ir.Value:
        """A sum that the kernel takes in the type of its tensors."""
        return first if second is None else self.rounded(self.add("Add", first, second))

    def rounded(self, value: ir.Value) -> ir.Value:
        if self.dtype is None:
            return value
        return self.add("Cast", self.add("Cast", value, dtype=self.dtype, to=self.dtype), to=FLOAT)

    def shape(self, value: ir.Value) -> ir.Value:
        return self.add("Shape", value, dtype=INT64)

    def reshape(self, value: ir.Value, *sizes: int) -> ir.Value:
        return self.add("Reshape", value, self.editor.integers(sizes))


def _conv(write: _Writer) -> list[ir.Value]:
    add, (x, kernel, *bias) = write.add, operands(write.node)
    count = rank(kernel) or rank(x) or len(attribute(write.node, "kernel_shape", (0, 0))) + 2
    first, last = [0, count - 1, *range(1, count - 1)], [0, *range(2, count), 1]
    settings: dict[str, Any] = attributes(write.node)
    result = add("Conv", add("Transpose", x, perm=first), add("Transpose", kernel, perm=first), *bias, **settings)
    return [add("Transpose", result, perm=last)]


def _group_norm(write: _Writer) -> list[ir.Value]:
    """The kernel takes the variance as the mean square less the squared mean, which may be negative."""
    node, add = write.node, write.add
    x, gamma, beta = operands(node)[:3]
    if not (is_last := attribute(node, "channels_last", 1)):
        x = add("Transpose", x, perm=_TO_LAST)
    if (skip := operand(node, 3)) is not None:
        # Whether it has two axes or four, it is one row of channels for each pixel or for all.
        width = add("Gather", write.shape(x), write.editor.integers([3]), dtype=INT64)
        rows = add("Concat", write.editor.integers([0, -1]), width, dtype=INT64, axis=0)
        total = write.plus(write.plus(add("Reshape", x, rows), operand(node, 4)), add("Reshape", skip, rows))
        x = add("Reshape", total, write.shape(x))
    grouped = write.reshape(x, 0, 0, 0, attribute(node, "groups"), -1)

    def mean(value: ir.Value) -> ir.Value:
        for axis in (1, 2, 4):  # In steps, as a GPU does: one long sum would lose more digits.
            value = write.editor.reduce(node, "ReduceMean", value, [axis])
        return value

    centre = mean(grouped)
    square = add("Mul", mean(add("Mul", grouped, grouped)), write.number(1 - _SUMS_ERROR * (write.dtype is not None)))
    variance = add("Sub", square, add("Mul", centre, centre))
    root = add("Sqrt", add("Add", variance, write.number(attribute(node, "epsilon", 1e-5))))
    normed = add("Reshape", add("Div", add("Sub", grouped, centre), root), write.shape(x))
    result = add("Add", add("Mul", normed, gamma), beta)
    if attribute(node, "activation"):
        result = add("Mul", result, add("Sigmoid", result))
    return [each if is_last else add("Transpose", each, perm=_TO_FIRST) for each in (result, x)]


def _bias_add(write: _Writer) -> list[ir.Value]:
    x, bias, skip = operands(write.node)
    return [write.add("Add", write.plus(x, bias), skip)]


def _bias_split_gelu(write: _Writer) -> list[ir.Value]:
    add, number = write.add, write.number
    both = write.reshape(write.plus(*operands(write.node)), 0, 0, 2, -1)
    data, gate = (add("Gather", both, write.editor.integers(half), axis=2) for half in (0, 1))
    share = add("Mul", add("Add", add("Erf", add("Div", gate, number(math.sqrt(2)))), number(1)), number(0.5))
    return [add("Mul", data, add("Mul", gate, share))]


def _swiglu(write: _Writer) -> list[ir.Value]:
    node, add, number = write.node, write.add, write.number
    gate, up = operands(node)[0], operand(node, 1)
    if up is None:
        # From opset 18, Split must be told the number of its results.
        count: dict[str, Any] = {"num_outputs": 2} if write.editor.opset >= 18 else {}
        gate, up = producer(add("Split", gate, outputs=2, axis=-1, **count)).outputs
        up.type = gate.type
    if (limit := attribute(node, "limit", 0)) > 0:
        gate, up = add("Min", gate, number(limit)), add("Max", add("Min", up, number(limit)), number(-limit))
    activated = add("Mul", gate, add("Sigmoid", add("Mul", gate, number(attribute(node, "activation_alpha", 1)))))
    if attribute(node, "round_activation"):
        activated = write.rounded(activated)
    return [add("Mul", activated, add("Add", up, number(attribute(node, "activation_beta", 0))))]


_SPELLINGS: dict[str, Callable[[_Writer], list[ir.Value]]] = {
    "com.microsoft.BiasAdd": _bias_add,
    "com.microsoft.BiasSplitGelu": _bias_split_gelu,
    "com.microsoft.GroupNorm": _group_norm,
    "com.microsoft.NhwcConv": _conv,
    "com.microsoft.SkipGroupNorm": _group_norm,
    "com.microsoft.SwiGLU": _swiglu,
}
