"""Give each norm the form in which ONNX Runtime runs it as one launch of its LayerNorm kernel.

1. That kernel takes a scale and a bias as long as a row, so a single number is expanded.
2. Below the standard op's opset the runtime must fuse the unit's spelling. It does so only over one axis, for a
   LayerNorm only with a bias, and not once it has pushed a Transpose through it, which a new axis prevents.
3. A 16-bit InstanceNormalization takes three launches for one image, and for more it rounds the variance to 16 bits.
   So it becomes a LayerNorm. Where its channels differ in scale or bias, those follow as a Mul and an Add, unless
   there is always one image.
"""

from collections.abc import Hashable
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.shapes import Shapes
from ...graph.edit import Editor
from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, attribute, is_tensor, op, operands, rank, scalar, weight
from ...options import LOW_TYPES
from ..driver import Pattern, Rewrite
from ..fuse.adaptive_norm import uniform
from ..fuse.base import uncast
from .composites import STANDARD_SINCE

INT64 = ir.DataType.INT64
_EXPAND_SINCE = 8


class _Norm(NamedTuple):
    node: ir.Node
    name: str
    axes: int
    parameters: list[ir.Value | float]
    """The scale, and the bias if there is one."""
    is_reshaped: bool
    by_channel: list[ir.Value]
    """The scale and the bias that follow it."""


class NormRows(Pattern[_Norm | ir.Node]):
    kind, roots = "norm rows", ("InstanceNormalization", "LayerNormalization", "RMSNormalization")

    def __init__(self, editor: Editor) -> None:
        self.editor = editor
        self._filled: dict[Hashable, ir.Value] = {}

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self.editor.model)

    def match(self, node: ir.Node) -> _Norm | ir.Node | None:
        """The node itself, if it can only be made safe by running it in fp32."""
        x, *given = operands(node)
        parameters: list[ir.Value | float]
        by_channel = []
        if op(node) == "InstanceNormalization":
            if not is_tensor(x, *LOW_TYPES.values()):
                return None
            is_one_image = list(x.shape or ())[:1] == [1]
            if x.shape is None or all(size == 1 for size in list(x.shape)[2:]) or self.editor.opset < _EXPAND_SINCE:
                return None if is_one_image else node
            numbers = [number for value in given if (number := uniform(value)) is not None]
            if len(numbers) < 2 and is_one_image:
                return None
            if len(numbers) < 2:
                numbers, by_channel = [1.0, 0.0], given
            name, axes, parameters = "LayerNormalization", len(x.shape) - 2, [*numbers[: 2 if numbers[1] else 1]]
        elif node.domain == COMPOSITE_DOMAIN and attribute(node, "axis", -1) < 0:
            name, axes = op(node), -attribute(node, "axis", -1)
            parameters = [_number_or_value(value) for value in given]
        else:
            return None
        is_spelled = self.editor.opset < STANDARD_SINCE[name]
        if is_spelled and name == "LayerNormalization" and len(parameters) == 1:
            parameters.append(0.0)
        is_reshaped = is_spelled and bool(rank(x)) and (axes > 1 or _is_transposed(x))
        is_changed = is_reshaped or any(isinstance(each, float) for each in parameters)
        return _Norm(node, name, axes, parameters, is_reshaped, by_channel) if is_changed else None

    def rewrite(self, match: _Norm | ir.Node) -> Rewrite:
        if isinstance(match, ir.Node):
            return Rewrite({match.outputs[0]: self.editor.widened(match)})
        editor, node, x = self.editor, match.node, operands(match.node)[0]
        add, rows = partial(editor.add, node), x
        sizes = row = self._sizes(match)
        if match.is_reshaped:
            kept, row = [0] * ((rank(x) or 0) - match.axes), self._length(match, sizes)
            rows = add("Reshape", x, self._joined(node, [*kept, 1], row))
        parameters = [self._parameter(match, each, row) for each in match.parameters]
        axis, epsilon = -1 if match.is_reshaped else -match.axes, attribute(node, "epsilon", 1e-5)
        result = add(f"{COMPOSITE_DOMAIN}.{match.name}", rows, *parameters, axis=axis, epsilon=epsilon)
        if match.is_reshaped:
            result = add("Reshape", result, self._joined(node, kept, sizes))
        for kind, vector in zip(("Mul", "Add"), match.by_channel, strict=False):
            result = add(kind, result, add("Reshape", vector, editor.integers([-1, *[1] * match.axes])))
        return Rewrite({node.outputs[0]: result})

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        if "shapes" in vars(self):
            self.shapes[new] = self.shapes[old]

    def _fixed_sizes(self, match: _Norm) -> list[int] | None:
        for value in operands(match.node)[: 1 if op(match.node) == "InstanceNormalization" else 2]:
            sizes = [size for size in list(value.shape or ())[-match.axes :] if isinstance(size, int)]
            if len(sizes) == match.axes:
                return sizes
        return None

    def _sizes(self, match: _Norm) -> ir.Value:
        """Those of the axes that the norm runs over."""
        if (fixed := self._fixed_sizes(match)) is not None:
            return self.editor.integers(fixed)
        add, x = partial(self.editor.add, match.node, dtype=INT64), operands(match.node)[0]
        count = rank(x) or 0
        return add("Gather", add("Shape", x), self.editor.integers(range(count - match.axes, count)))

    def _length(self, match: _Norm, sizes: ir.Value) -> ir.Value:
        """Their product, as a vector of one."""
        if (fixed := self._fixed_sizes(match)) is not None:
            return self.editor.integers([int(np.prod(fixed))])
        add = partial(self.editor.add, match.node)
        factors = (add("Gather", sizes, self.editor.integers([axis])) for axis in range(match.axes))
        return reduce(partial(add, "Mul"), factors)

    def _joined(self, before: ir.Node, first: list[int], rest: ir.Value) -> ir.Value:
        if (fixed := weight(rest)) is not None:
            return self.editor.integers([*first, *fixed.numpy()])
        return self.editor.add(before, "Concat", self.editor.integers(first), rest, axis=0)

    def _parameter(self, match: _Norm, given: ir.Value | float, row: ir.Value) -> ir.Value:
        editor, node, x = self.editor, match.node, operands(match.node)[0]
        if isinstance(given, ir.Value):
            is_flattened = match.is_reshaped and match.axes > 1
            return editor.add(node, "Reshape", given, editor.integers([-1])) if is_flattened else given
        # Norms of one size share it. If that size is fixed, the runtime expands it when it loads the model.
        sizes: Hashable = tuple(self._fixed_sizes(match) or ())
        if not sizes:
            self.shapes.unknowns.enter(node.graph)
            sizes = (self.shapes[x] or ())[-match.axes :] or x
        key = (node.graph, x.dtype, given, sizes, match.is_reshaped)
        if key not in self._filled:
            number = editor.constant(np.array(given, (x.dtype or FLOAT).numpy()), "norm_parameter")
            self._filled[key] = editor.add(node, "Expand", number, row)
        return self._filled[key]


def _number_or_value(value: ir.Value) -> ir.Value | float:
    number = scalar(uncast(value)) if rank(value) == 0 else None
    return value if number is None else number


def _is_transposed(x: ir.Value) -> bool:
    node = x.producer()
    if node is not None and op(node) == "Cast":
        node = operands(node)[0].producer()
    return op(node) == "Transpose"
