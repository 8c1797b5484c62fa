"""LayerNorm and RMSNorm, however they are spelled.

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

from ...graph.edit import Editor
from ...graph.nodes import (
    COMPOSITE_DOMAIN,
    FLOAT,
    is_tensor,
    op,
    operands,
    producer,
    rank,
    size,
    sole_reader,
    stands_for,
    weight,
)
from ...graph.notes import NEAR_ONE, ORIGINS, PINNED
from ..driver import Rewrite
from .base import Fold, LazyShapes, Region
from .statistics import Axes, Mean, Reader, is_trailing, static_dims


@dataclass(frozen=True)
class _Found(Region):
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


class Norm(Fold[_Found]):
    """Over the last axes, of fixed sizes."""

    kind, roots = "norm", ("Div", "Mul")

    def match(self, node: ir.Node) -> _Found | None:
        found = _find(node, None)
        if found is None or not is_trailing(found.mean.axes):
            return None
        return found if found.dims is not None or _groups(found) else None

    def rewrite(self, match: _Found) -> Rewrite:
        mean, editor = match.mean, self.editor
        if match.dims is not None:
            return self.folded(match, _times_factor(match, _unit(match, mean.of, match.dims, editor), editor))
        ones = np.ones(_groups(match), np.float32)
        parameters = (editor.constant(ones * each, "norm_parameter") for each in (mean.factor**-0.5, 0))
        result = editor.add(
            match.last, "InstanceNormalization", mean.of, *parameters, epsilon=match.epsilon / mean.factor
        )
        return self.folded(match, _times_factor(match, result, editor))


class AnyNorm(Fold[_Found]):
    """Over any axes, of any size. Transposes bring them last, and `finish/norm_rows.py` gives the kernel its form."""

    kind, roots, is_optional = "norm over any axes", ("Div", "Mul"), True

    def match(self, node: ir.Node) -> _Found | None:
        found = _find(node, self.shapes)
        if found is None or weight(found.mean.of) is not None or self.editor.opset < 8:  # Its scale may take an Expand.
            return None
        if found.dims is None and not rank(found.mean.of):
            return None
        return None if found.dims is not None and math.prod(found.dims) == 1 else found

    def check(self, match: _Found) -> None:
        super().check(match)
        if match.dims is None or not is_trailing(match.mean.axes):
            self.require_private(match)

    def rewrite(self, match: _Found) -> Rewrite:
        editor, x = self.editor, match.mean.of
        if match.count is None:
            return self.folded(match, _times_factor(match, self._normalised(match, x), editor))
        # The unbiased variance of x is the plain one of c * x, so the epsilon keeps its weight.
        correction = _bessel_root(match.count, match.last, editor)
        normalised = self._normalised(match, editor.add(match.last, "Mul", x, correction, shape=x.shape))
        normalised.shape = x.shape
        result = editor.add(match.last, "Div", normalised, correction)
        return self.folded(match, _times_factor(match, result, editor))

    def _normalised(self, match: _Found, x: ir.Value) -> ir.Value:
        editor, axes = self.editor, match.mean.axes
        # A scale for each pixel would be as large as the image.
        is_bare = match.scale is None and match.bias is None and len(axes) > 1
        dims = () if is_bare or match.dims is None else match.dims
        if is_trailing(axes):
            result = unit = _unit(match, x, dims, editor)
        else:
            sizes = list(x.shape or ())
            order = sorted(range(len(sizes)), key=lambda axis: axis - len(sizes) in axes)
            moved = editor.add(match.last, "Transpose", x, perm=order, shape=ir.Shape([sizes[axis] for axis in order]))
            unit = _unit(match, moved, dims, editor)
            unit.shape = moved.shape
            result = editor.add(match.last, "Transpose", unit, perm=np.argsort(order).tolist())
        ORIGINS.set(producer(unit), stands_for(*match.nodes))
        return result


def _bessel_root(count: ir.Value, before: ir.Node, editor: Editor) -> ir.Value:
    """`sqrt(n / (n - 1))`. It is at most 1.42, and from 1,025 entries on fp16 rounds it to 1."""
    add = partial(editor.add, before, shape=())
    ends = (count, add("Sub", count, editor.integers(1)))
    root = add("Sqrt", add("Div", *(add("Cast", each, dtype=FLOAT, to=FLOAT) for each in ends)))
    NEAR_ONE.set(producer(root), True)
    return root


def _times_factor(match: _Found, normalised: ir.Value, editor: Editor) -> ir.Value:
    if match.factor is None:
        return normalised
    normalised.shape = match.mean.of.shape
    ORIGINS.set(producer(normalised), stands_for(*match.nodes))
    return editor.add(match.last, "Mul", normalised, match.factor)


def _unit(match: _Found, x: ir.Value, dims: tuple[int, ...], editor: Editor) -> ir.Value:
    """The norm over the last axes of x, with parameters of the shape `dims`."""
    mean = match.mean
    inputs = [x, _parameter(match.scale, dims, mean.factor**-0.5, editor)]
    inputs += [_parameter(match.bias, dims, 1, editor)] if match.bias is not None else []
    name = f"{COMPOSITE_DOMAIN}.{'LayerNormalization' if match.is_centred else 'RMSNormalization'}"
    return editor.add(match.last, name, *inputs, axis=-len(mean.axes), epsilon=match.epsilon / mean.factor)


def _groups(match: _Found) -> int:
    """Their number, if this is a GroupNorm that is spelled with means. Otherwise 0."""
    x = match.mean.of
    if not match.is_centred or x.shape is None or len(x.shape) != len(match.mean.axes) + 2:
        return 0
    return groups if isinstance(groups := x.shape[1], int) and op(x.producer()) == "Reshape" else 0


def _find(last: ir.Node, shapes: LazyShapes | None) -> _Found | None:
    if not is_tensor(last.outputs[0], FLOAT):
        return None
    for data, root in (operands(last), operands(last)[::-1])[: 2 if op(last) == "Mul" else 1]:
        if (found := _read(Reader(shapes, [last]), last, data, root, None)) is not None:
            return found
        for inner, factor in permutations(Reader().split(data, "Mul"), 2):
            if (found := _read(Reader(shapes, [last, producer(data)]), last, inner, root, factor)) is not None:
                return found
        for inner, factor in permutations(Reader().split(root, "Mul") if op(last) == "Mul" else (), 2):
            if (found := _read(Reader(shapes, [last, producer(root)]), last, data, inner, factor)) is not None:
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
