"""LayerNorm and RMSNorm, however they are written.

The match starts at the node that divides by the root. The root may be taken with Sqrt, Pow, Reciprocal or 1 / x; the
mean with ReduceMean, or ReduceSum and a factor; the variance as the mean of squared deviations, or as the mean square
less the squared mean. The scale may come before or after the division.
"""

import math
from dataclasses import dataclass
from functools import partial
from itertools import permutations

import numpy as np
import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.edit import Editor
from ...graph.nodes import (
    COMPOSITE_DOMAIN,
    FLOAT,
    is_tensor,
    op,
    operand_orders,
    operands,
    producer,
    rank,
    size,
    sole_reader,
    weight,
)
from ...graph.notes import NEAR_ONE, PINNED
from ..driver import Context, Rewrite
from .base import Canonicalization, made_from, require_private
from .statistics import Axes, Mean, Reader, is_trailing, static_dims


@dataclass(frozen=True)
class _Found:
    nodes: list[ir.Node]
    last: ir.Node
    mean: Mean
    is_centred: bool
    dims: tuple[int, ...] | None
    """The sizes that it runs over, if they are fixed."""
    epsilon: float
    scale: ir.Value | None
    bias: ir.Value | None
    factor: ir.Value | None = None
    """What came before the division and cannot be the norm's scale, such as one for each channel of each image."""
    count: ir.Value | None = None
    """How many entries it runs over, if that is open and the variance is unbiased."""


class Norm(Canonicalization):
    """Over the last axes, of fixed sizes."""

    kind, roots = "norm", ("Div", "Mul")

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        norm = _find(node, None)
        if norm is None or not is_trailing(norm.mean.axes) or (norm.dims is None and not _groups(norm)):
            return None
        mean, builder = norm.mean, self.builder.at(norm.last)
        if norm.dims is not None:
            return self._with_factor(norm, _composite(norm, mean.of, norm.dims, builder))
        ones = np.ones(_groups(norm), np.float32)
        parameters = (self.editor.constant(ones * each, "norm_parameter") for each in (mean.factor**-0.5, 0))
        result = builder.add("InstanceNormalization", mean.of, *parameters, epsilon=norm.epsilon / mean.factor)
        return self._with_factor(norm, result)

    def _with_factor(self, norm: _Found, result: ir.Value) -> Rewrite:
        if norm.factor is not None:
            result.shape = norm.mean.of.shape
            result = self.builder.at(norm.last).add("Mul", made_from(norm.nodes, result), norm.factor)
        return self.folded(norm.nodes, norm.last, result)


class AnyNorm(Norm):
    """Over any axes, of any size. Transposes bring them last, and `NormRows` gives the kernel its form."""

    kind, roots, is_optional = "norm over any axes", ("Div", "Mul"), True

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        norm = _find(node, self.context)
        if norm is None or weight(norm.mean.of) is not None or self.editor.opset < 8:  # Its scale may take an Expand.
            return None
        x, builder = norm.mean.of, self.builder.at(norm.last)
        is_trivial = norm.dims is not None and math.prod(norm.dims) == 1
        if is_trivial or (norm.dims is None and not rank(x)):
            return None
        if norm.dims is None or not is_trailing(norm.mean.axes):
            require_private(norm.nodes, norm.last)
        if norm.count is None:
            return self._with_factor(norm, _over_any_axes(norm, x, builder))
        # The unbiased variance of x is the plain one of c * x, so the epsilon keeps its weight.
        correction = _bessel_root(norm.count, builder)
        normalised = _over_any_axes(norm, builder.add("Mul", x, correction, shape=x.shape), builder)
        normalised.shape = x.shape
        return self._with_factor(norm, builder.add("Div", normalised, correction))


def _over_any_axes(norm: _Found, x: ir.Value, builder: Builder) -> ir.Value:
    axes = norm.mean.axes
    # A scale for each pixel would be as large as the image.
    is_bare = norm.scale is None and norm.bias is None and len(axes) > 1
    dims = () if is_bare or norm.dims is None else norm.dims
    if is_trailing(axes):
        return _composite(norm, x, dims, builder)
    sizes = list(x.shape or ())
    order = sorted(range(len(sizes)), key=lambda axis: axis - len(sizes) in axes)
    moved = builder.add("Transpose", x, perm=order, shape=ir.Shape([sizes[axis] for axis in order]))
    normalised = _composite(norm, moved, dims, builder)
    normalised.shape = moved.shape
    return builder.add("Transpose", normalised, perm=np.argsort(order).tolist())


def _bessel_root(count: ir.Value, builder: Builder) -> ir.Value:
    """`sqrt(n / (n - 1))`. It is at most 1.42, and from 1,025 entries on fp16 rounds it to 1."""
    add = partial(builder.add, shape=())
    ends = (count, add("Sub", count, 1))
    root = add("Sqrt", add("Div", *(add("Cast", each, to=FLOAT) for each in ends)))
    NEAR_ONE.set(producer(root), True)
    return root


def _composite(norm: _Found, x: ir.Value, dims: tuple[int, ...], builder: Builder) -> ir.Value:
    """The norm over the last axes of x, with parameters of the shape `dims`."""
    mean, editor = norm.mean, builder.editor
    inputs = [x, _parameter(norm.scale, dims, mean.factor**-0.5, editor)]
    inputs += [_parameter(norm.bias, dims, 1, editor)] if norm.bias is not None else []
    name = f"{COMPOSITE_DOMAIN}.{'LayerNormalization' if norm.is_centred else 'RMSNormalization'}"
    return made_from(norm.nodes, builder.add(name, *inputs, axis=-len(mean.axes), epsilon=norm.epsilon / mean.factor))


def _groups(match: _Found) -> int:
    """Their number, if this is a GroupNorm that is written with means. Otherwise 0."""
    x = match.mean.of
    if not match.is_centred or x.shape is None or len(x.shape) != len(match.mean.axes) + 2:
        return 0
    return groups if isinstance(groups := x.shape[1], int) and op(x.producer()) == "Reshape" else 0


def _find(last: ir.Node, context: Context | None) -> _Found | None:
    if not is_tensor(last.outputs[0], FLOAT):
        return None
    for data, root in operand_orders(last):
        if (found := _read(Reader(context, [last]), last, data, root, None)) is not None:
            return found
        for inner, factor in permutations(Reader().split(data, "Mul"), 2):
            if (found := _read(Reader(context, [last, producer(data)]), last, inner, root, factor)) is not None:
                return found
        for inner, factor in permutations(Reader().split(root, "Mul") if op(last) == "Mul" else (), 2):
            if (found := _read(Reader(context, [last, producer(root)]), last, data, inner, factor)) is not None:
                return found
    return None


def _read(match: Reader, last: ir.Node, data: ir.Value, root: ir.Value, factor: ir.Value | None) -> _Found | None:
    """`factor` is what the data is multiplied by before the division."""
    scaled_root = root
    scale = bias = None
    if op(last) == "Mul" and op(root.producer()) == "Mul" and factor is None:
        root, scale = sorted(match.split(root, "Mul"), key=lambda value: value.producer() is None)
    base, exponent = match.power(match.unexpanded(root))
    if exponent != (0.5 if op(last) == "Div" else -0.5):
        return None
    base, epsilon = match.without_scalar(base, "Add") or (base, 0.0)
    variance = match.unexpanded(base)
    biased, count = match.unbiased(variance) or (variance, None)
    if (spread := match.spread(biased)) is None or epsilon < 0:
        return None
    mean, centred = spread
    is_shifted_late = centred and data is mean.of
    if count is not None and (is_shifted_late or scale is not None or not match.is_count(count, mean.of, mean.axes)):
        return None
    x: ir.Value | None = data
    if centred and not is_shifted_late:
        x = next(iter(Reader().split(data, "Sub")), None)
    if x is None or (axes := match.axes_in(x, mean)) is None:
        return None
    if variance is not base and not match.expands_nothing(base, root, last.outputs[0], [x, factor or x]):
        return None
    if not match.fits(root if variance is base else variance, x, axes):
        return None
    mean = Mean(x, axes, mean.factor)
    if is_shifted_late:
        if factor is not None or (shifted := _shift_by_mean(match, last, scaled_root, mean)) is None:
            return None
        last, bias = shifted
    elif centred and match.uncentred(data, axes) is None:
        return None

    def absorb(kind: str) -> ir.Value | None:
        nonlocal last
        reader = sole_reader(last.outputs[0])
        if reader is None or op(reader) != kind or reader.graph is not last.graph or PINNED.of(reader):
            return None
        others = [value for value in operands(reader) if value is not last.outputs[0]]
        if not others or not _suits(others[0], mean.of, mean.axes, mean.factor if kind == "Mul" else 1):
            return None
        match.nodes.append(last := reader)
        return others[0]

    if scale is not None and not _suits(scale, x, axes, mean.factor):
        return None
    if count is None and factor is not None and _suits(factor, x, axes, mean.factor):
        scale, factor = factor, None
    if bias is None and factor is None and count is None:
        scale = scale or absorb("Mul")
        bias = absorb("Add") if centred else None
    given = (value for value in (x, scale, bias) if value is x or size(value) != 1)
    dims = next(filter(None, (static_dims(value, axes) for value in given)), None)
    return _Found(match.nodes[::-1], last, mean, centred, dims, epsilon, scale, bias, factor, count)


def _shift_by_mean(match: Reader, node: ir.Node, root: ir.Value, mean: Mean) -> tuple[ir.Node, ir.Value] | None:
    """Keras's form, `x * r + (bias - mean(x) * r)`: its last node and its bias."""
    last = sole_reader(node.outputs[0])
    if last is None or op(last) != "Add" or op(node) != "Mul":
        return None
    shift = [part for value in operands(last) if value is not node.outputs[0] for part in match.split(value, "Sub")]
    factors = match.split(shift[1], "Mul") if shift else []
    if root not in factors or not match.is_mean_of(factors[factors[0] is root], mean.of, mean.axes):
        return None
    match.nodes.append(last)
    return (last, shift[0]) if _suits(shift[0], mean.of, mean.axes, 1) else None


def _suits(value: ir.Value, x: ir.Value, axes: Axes, factor: float) -> bool:
    """Whether a value can be the norm's scale or bias: it varies along the normalised axes only."""
    count, dims, wanted = size(value), static_dims(value, axes), static_dims(x, axes)
    if count is None or (rank(value) or 0) > (rank(x) or len(axes)):
        return False
    is_constant = weight(value) is not None
    if is_constant and count == 1:
        return wanted is not None
    if dims is None or math.prod(dims) != count or wanted not in (None, dims):
        return False
    if wanted is None and 1 in dims:  # It is broadcast along an open axis.
        return False
    # A tensor that is computed or fed cannot be reshaped or scaled here.
    return is_constant or (rank(value) == len(axes) and factor == 1 and count > 1)


def _parameter(value: ir.Value | None, dims: tuple[int, ...], factor: float, editor: Editor) -> ir.Value:
    if value is None:
        return editor.constant(np.full(dims, factor, np.float32), "norm_scale")
    if factor == 1 and value.shape == dims:
        return value
    return editor.derive(lambda given: np.resize(given * factor, dims), [value], f"{value.name}_folded", shape=dims)
