"""Give each norm the form in which ONNX Runtime runs it as one launch of its LayerNorm kernel.

1. That kernel takes a scale and a bias as long as a row, so a single number is expanded.
2. Below the standard op's opset the runtime must fuse the composite's lowering. It does so only over one axis, for a
   LayerNorm only with a bias, and not once it has pushed a Transpose through it, which a new axis prevents.
3. A 16-bit InstanceNormalization takes three launches for one image, and for more it rounds the variance to 16 bits.
   So it becomes a LayerNorm. Where its channels differ in scale or bias, the kernel takes those as large as one image,
   if that is small and of a fixed size. Otherwise a Mul and an Add follow, unless it takes both for a single image.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial, reduce

import onnx_ir as ir

from ...graph.nodes import COMPOSITE_DOMAIN, FLOAT, attribute, is_low, op, operands, rank, scalar, weight
from ...ops.composites import STANDARD_SINCE
from ..driver import Pattern
from ..fuse.adaptive_norm import uniform
from ..fuse.base import uncast

_EXPAND_SINCE = 8
_LARGEST_IMAGE = 1 << 18  # The runtime then keeps 1 MiB for a norm's scale and bias.


class NormRows(Pattern):
    kind, roots = "norm rows", ("InstanceNormalization", "LayerNormalization", "RMSNormalization")

    def prepare(self) -> None:
        self._filled: dict[Hashable, ir.Value] = {}

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        x, *given = operands(node)
        if op(node) == "InstanceNormalization":
            return self._instance_norm(x, given) if is_low(x) else None
        if node.domain != COMPOSITE_DOMAIN or attribute(node, "axis", -1) >= 0:
            return None
        return self._in_rows(op(node), -attribute(node, "axis", -1), list(map(_number_or_value, given)))

    def _instance_norm(self, x: ir.Value, given: list[ir.Value]) -> ir.Value | None:
        # A kernel that has a model of its own is no better for one image.
        is_cudnn = not self.target.arithmetic["InstanceNormalization"].model
        builder, is_one_image = self.builder, is_cudnn and list(x.shape or ())[:1] == [1]
        if x.shape is None or all(size == 1 for size in list(x.shape)[2:]) or builder.opset < _EXPAND_SINCE:
            return None if is_one_image else builder.widened(builder.node)
        if self.target.spares_cpu and _fixed_sizes(builder.node, len(x.shape) - 2) is None:
            return builder.widened(builder.node)
        axes, (scale, bias) = len(x.shape) - 2, map(uniform, given)
        if scale is not None and bias is not None:
            return self._in_rows("LayerNormalization", axes, [scale, bias] if bias else [scale])
        if is_cudnn and (image := _small_image(builder.node)) and builder.opset >= STANDARD_SINCE["LayerNormalization"]:
            # The runtime expands them when it loads the model.
            expanded = (builder.add("Expand", builder.add("Reshape", each, [-1, *[1] * axes]), image) for each in given)
            epsilon = attribute(builder.node, "epsilon", 1e-5)
            return builder.add(f"{COMPOSITE_DOMAIN}.LayerNormalization", x, *expanded, axis=2, epsilon=epsilon)
        if is_one_image and scale is None:
            return None
        result = self._in_rows("LayerNormalization", axes, [1.0 if scale is None else scale])
        steps = {"Mul": given[0], "Add": given[1]} if scale is None else {"Add": given[1]}
        for kind, vector in steps.items():
            result = builder.add(kind, result, builder.add("Reshape", vector, [-1, *[1] * axes]))
        return result

    def _in_rows(self, name: str, axes: int, parameters: Sequence[ir.Value | float]) -> ir.Value | None:
        """The root as this norm over its last axes, with a scale and maybe a bias. None if it has that form already."""
        builder, node = self.builder, self.builder.node
        x, is_decomposed = operands(node)[0], builder.opset < STANDARD_SINCE[name]
        if is_decomposed and name == "LayerNormalization" and len(parameters) == 1:
            parameters = [*parameters, 0.0]
        is_reshaped = is_decomposed and bool(rank(x)) and (axes > 1 or _is_transposed(x))
        if not is_reshaped and not any(isinstance(each, float) for each in parameters):
            return None
        if is_reshaped and any(isinstance(each, ir.Value) and (rank(each) or 0) > axes for each in parameters):
            return None
        first, fixed = (rank(x) or 0) - axes, _fixed_sizes(node, axes)
        sizes = row = builder.size(x, range(first, first + axes)) if fixed is None else builder.constant(fixed)
        rows, kept = x, [0] * first
        if is_reshaped:
            factors = (builder.add("Gather", sizes, [axis]) for axis in range(axes))
            row = (
                reduce(partial(builder.add, "Mul"), factors) if fixed is None else builder.constant([math.prod(fixed)])
            )
            rows = builder.add("Reshape", x, self._joined([*kept, 1], row))

        def as_row(given: ir.Value | float) -> ir.Value:
            if isinstance(given, ir.Value):
                if not is_reshaped or axes == 1:
                    return given
                is_whole = fixed is not None and given.shape == fixed
                return builder.add("Reshape", given if is_whole else builder.add("Expand", given, sizes), [-1])
            # Norms of one size share it. If that size is fixed, the runtime expands it when it loads the model.
            key = node.graph, x.dtype, given, tuple(fixed or (self.shapes[x] or ())[-axes:]) or x, is_reshaped
            if key not in self._filled:
                self._filled[key] = builder.add("Expand", builder.constant(given, x.dtype or FLOAT), row)
            return self._filled[key]

        axis, epsilon = -1 if is_reshaped else -axes, attribute(node, "epsilon", 1e-5)
        result = builder.add(f"{COMPOSITE_DOMAIN}.{name}", rows, *map(as_row, parameters), axis=axis, epsilon=epsilon)
        return builder.add("Reshape", result, self._joined(kept, sizes)) if is_reshaped else result

    def _joined(self, first: list[int], rest: ir.Value) -> ir.Value:
        if (fixed := weight(rest)) is not None:
            return self.builder.constant([*first, *fixed.numpy()])
        # Without the Abs, the runtime makes -1 of a computed size, which says nothing beside an empty batch.
        return self.builder.add("Abs", self.builder.add("Concat", first, rest, axis=0))


def _fixed_sizes(norm: ir.Node, axes: int) -> list[int] | None:
    """Of the axes that it runs over, as its input or its scale has them."""
    for value in operands(norm)[: 1 if op(norm) == "InstanceNormalization" else 2]:
        sizes = [size for size in list(value.shape or ())[-axes:] if isinstance(size, int)]
        if len(sizes) == axes:
            return sizes
    return None


def _small_image(norm: ir.Node) -> list[int] | None:
    """The shape of a batch of one, if it is fixed and small, and the norm's parameters are constants."""
    x, *parameters = operands(norm)
    sizes = _fixed_sizes(norm, (rank(x) or 0) - 1)
    if sizes is None or math.prod(sizes) > _LARGEST_IMAGE or not all(weight(uncast(each)) for each in parameters):
        return None
    return [1, *sizes]


def _number_or_value(value: ir.Value) -> ir.Value | float:
    number = scalar(uncast(value)) if rank(value) == 0 else None
    return value if number is None else number


def _is_transposed(x: ir.Value) -> bool:
    node = x.producer()
    if node is not None and op(node) == "Cast":
        node = operands(node)[0].producer()
    return op(node) == "Transpose"
