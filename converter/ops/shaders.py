"""Models of kernels that compute in 16 bits throughout, as WebGPU's shaders do. A target's table names them.

Rounding each step of a long sum would take a hundred times as long as the sum. So `_running_sum` works out the size of
the error that those roundings reach, and adds an error of that size.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import onnx_ir as ir

from ..graph.builder import NearMiss
from ..graph.nodes import FLOAT, FLOAT16, attributes, op, operands, producer, rank
from .activations import FAST_GELU, coarse_sigmoid
from .base import Decomposer, Decomposition
from .norms import SKIP_LAYER_NORM
from .roundings import as_folded, einsum_in_pairs, is_swish, unrounded_maker
from .terms import most_terms, summed_axes

_ROUNDING = 4.3e-8  # The mean square of fp16's relative rounding error.
_SUBNORMAL_ROUNDING = 2.0**-48 / 12  # And that of its absolute one, among the subnormals.
_PARTS = 4  # A long sum is taken in this many parts, to see how large it gets on the way.
_LONG = 128
_ERF_SLOPE = 0.3275911  # Formula 7.1.26 of Abramowitz and Stegun.
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
_LINEAR = math.sqrt(2 / math.pi)  # Of the polynomial in the tanh form of GELU.
_CUBIC = 0.044715 * _LINEAR
_QUANTISED_TERMS = 8  # MatMulNBits adds up this many products before it adds them to a sum.
_THREADS = 64  # For each row of a Softmax or a mean, unless there is only one.
_FEW_STEPS = 32  # A thread's sum of so few terms is taken as exact.
_LOWEST = -65504

Count = float | ir.Value


def _running_sum(g: Decomposer, parts: Sequence[ir.Value], squares: ir.Value, terms: Count, group: int = 1) -> ir.Value:
    """A sum that is rounded after each `group` of terms, from the exact sums of its parts and of its terms' squares.

    1. Each step's error is in proportion to the partial sum. Between the parts' ends, that is taken to wander.
    2. Those errors add up as a random walk. If all terms are alike, so are their errors, and they add up in full.
    3. As the errors reach the size of the terms, terms are lost, and the sum falls short.
    """

    def times(value: ir.Value, factor: Count) -> ir.Value:
        return g.add("Mul", value, factor)

    def per_step(factor: float) -> Count:
        return g.times(terms, factor / group) if isinstance(terms, ir.Value) else terms * factor / group

    partial = [g.stored(parts[0])]
    for part in parts[1:]:
        partial.append(g.plus(partial[-1], part))
    total, exact = partial[-1], reduce(lambda a, b: g.add("Add", a, b), parts)
    exact_square = times(exact, exact)
    path = g.add("Add", times(exact_square, 1 / 3), times(squares, 1 / 6))
    for each in partial[:-1]:
        path = g.add("Add", path, times(each, each))
    of_steps = g.add("Add", times(path, per_step(_ROUNDING / len(parts))), per_step(_SUBNORMAL_ROUNDING))
    variance = g.add("Add", g.add("Add", of_steps, times(squares, 2 * _ROUNDING)), _SUBNORMAL_ROUNDING)
    lost = g.add("Div", variance, g.add("Add", squares, variance))

    count = g.add("Max", terms, 1) if isinstance(terms, ir.Value) else terms
    spread = g.add("Relu", g.add("Sub", squares, g.add("Div", exact_square, count)))
    alike = g.add("Exp", times(g.add("Div", spread, variance), -(math.pi**2) / 3))
    growth = g.add("Add", times(alike, per_step(1)), 1)
    # The root of the squares is stored, since terms that large overflow even if they cancel.
    size = times(g.stored(g.add("Sqrt", squares)), g.add("Sqrt", times(lost, growth)))
    sign = g.add("Tanh", times(g.add("Sin", times(g.add("Log", variance), 300)), 100))  # Arbitrary, but repeatable.
    return g.stored(g.add("Add", g.add("Sub", total, times(total, lost)), times(size, sign)))


def _sum_of_one(g: Decomposer) -> list[ir.Value]:
    """An Einsum of one operand, such as a trace."""
    if (terms := most_terms(g.node, [g.x.shape], g.opset)) == 1:
        return []
    total, squares = (g.add("Einsum", each, **attributes(g.node)) for each in (g.x, g.add("Mul", g.x, g.x)))
    count = terms or g.add("Einsum", g.add("Add", g.add("Mul", g.x, 0), 1), **attributes(g.node))
    return [_running_sum(g, [total], squares, count)]


def _product(g: Decomposer, group: int = 1) -> list[ir.Value]:
    name, settings = op(g.node), attributes(g.node)
    if name == "Einsum" and len(g.node.inputs) == 1 and g.stores == FLOAT16:
        return _sum_of_one(g)
    if name == "Einsum" and (len(g.node.inputs) != 2 or g.stores != FLOAT16):
        return [einsum_in_pairs(g)]
    if g.stores != FLOAT16:  # No hardware adds up in bf16.
        return []
    (a, b, bias), alpha, beta = g.inputs(3), settings.pop("alpha", 1), settings.pop("beta", 1)
    zero = [g.constant([0], FLOAT)] if name == "Gemm" and g.opset < 11 else []

    def product(*sides: ir.Value) -> ir.Value:
        return g.add(name, *sides, *zero, **settings)

    b = as_folded(g, b) if name == "Conv" else b
    axes = summed_axes(g.node) if (rank(b) or 0) > 1 else None
    # With strides, a transposed convolution has far fewer terms than it might.
    terms = None if name == "ConvTranspose" else most_terms(g.node, [a.shape, b.shape], g.opset)
    length = list(b.shape)[axes[1]] if axes and b.shape else None
    parts = [(a, b)]
    if axes and terms and terms > _LONG and isinstance(length, int) and length >= _PARTS:
        sizes = [(length + index) // _PARTS for index in range(_PARTS)]
        cuts = (
            g.add("Split", each, axis=axis % (rank(each) or 1) if rank(each) else axis, split=sizes, outputs=_PARTS)
            for each, axis in zip((a, b), axes, strict=True)
        )
        parts = list(zip(*(producer(each).outputs for each in cuts), strict=True))
    count = terms or product(*(g.add("Add", g.add("Mul", each, 0), 1) for each in (a, b)))
    squares = product(g.add("Mul", a, a), g.add("Mul", b, b))
    in_groups = group if terms and terms % group == 0 else 1
    total = g.times(_running_sum(g, [product(*each) for each in parts], squares, count, in_groups), g.rounded(alpha))
    if bias is None:
        return [total]
    if name != "Gemm":
        if (axes_count := rank(b) or rank(a)) is None:
            raise NearMiss("its rank is not known")
        bias = g.add("Reshape", bias, [-1, *[1] * (axes_count - 2)])
    return [g.add("Add", total, g.times(bias, g.rounded(beta)))]


def _product_in_fours(g: Decomposer) -> list[ir.Value]:
    """Where both operands hold the summed axis in their rows, the shader adds the dot product of four terms at once."""
    return _product(g, 4 if g.setting("transB") and not g.setting("transA") else 1)


def _quantised_product(g: Decomposer) -> list[ir.Value]:
    """Its weights are packed. So a part of the sum has zeros for the other terms, and the terms' size is estimated."""
    x, packed, scales, zeros, groups, bias = g.inputs(6)
    depth, width = g.setting("K"), g.setting("N")
    quarters = np.arange(depth) * _PARTS // depth
    masked = (g.add("Mul", x, g.constant((quarters == part).astype(np.float32), FLOAT)) for part in range(_PARTS))
    parts = [g.add(op(g.node), each, packed, scales, zeros, groups, **attributes(g.node)) for each in masked]
    steps = g.add("Reshape", g.add("Mul", scales, scales), [width, -1])
    # The levels have a spread of about a quarter of their number.
    weights = g.times(g.add("ReduceMean", steps, axes=[1], keepdims=0), 4.0 ** g.setting("bits", 4) / 16)
    squares = g.add("Mul", g.add("ReduceSum", g.add("Mul", x, x), axes=[-1]), weights)
    return [g.plus(_running_sum(g, parts, squares, depth, _QUANTISED_TERMS), bias)]


def _pool(g: Decomposer) -> list[ir.Value]:
    if g.stores != FLOAT16:
        return []
    mean, mean_square = (g.add(op(g.node), each, **attributes(g.node)) for each in (g.x, g.add("Mul", g.x, g.x)))
    terms: Count = math.prod(g.setting("kernel_shape", ()))
    if op(g.node) == "GlobalAveragePool":
        whole, results = (g.cast(g.add("Size", each), FLOAT) for each in (g.x, mean))
        terms = g.stored(g.add("Div", whole, g.add("Max", results, 1)))
    total = _running_sum(g, [g.add("Mul", mean, terms)], g.add("Mul", mean_square, terms), terms)
    return [g.add("Div", total, terms)]


def _mean(g: Decomposer) -> list[ir.Value]:
    """The threads share the terms, so each rounds a part of the sum. The count has 16 bits too."""
    x, *axes = g.node.inputs
    total, squares = (g.add("ReduceSum", each, *axes, **attributes(g.node)) for each in (x, g.add("Mul", x, x)))
    whole, results = (g.cast(g.add("Size", each), FLOAT) for each in (x, total))
    terms = g.stored(g.add("Div", whole, g.add("Max", results, 1)))
    return [g.add("Div", _running_sum(g, [total], squares, terms, _THREADS), terms)]


def _axes_from(axis: int, x: ir.Value) -> list[int]:
    if (end := 0 if axis < 0 else rank(x)) is None:
        raise NearMiss("its rank is not known")
    return list(range(axis, end))


def _online_sum(g: Decomposer, axis: int) -> ir.Value | None:
    """A long row's sum of exponentials, step by step. None for a row that is short or of open length.

    Each thread rescales its 16-bit sum whenever it meets a new maximum. Along a smooth row those errors are all alike.
    """
    sizes = list(g.x.shape or g.node.outputs[0].shape or ())
    if not sizes or not isinstance(length := sizes[axis], int) or g.opset < 11:
        return None
    lanes, axis, step = math.gcd(length, 4), axis % len(sizes), _stepwise(g)
    if (steps := math.ceil(length / lanes / _THREADS)) <= _FEW_STEPS:
        return None
    places = np.arange(steps * _THREADS * lanes).reshape(steps, _THREADS, lanes)
    padded = g.add(
        "Pad", g.x, [*[0] * len(sizes), *(np.eye(len(sizes), dtype=int)[axis] * (places.size - length))], -np.inf
    )

    def one_step(b: Decomposer, number: ir.Value, peak: ir.Value, total: ir.Value) -> list[ir.Value]:
        def rounded_exp(value: ir.Value, shift: ir.Value) -> ir.Value:
            return b.stored(b.add("Exp", b.stored(b.add("Sub", value, shift))))

        values = b.add("Gather", padded, b.add("Gather", b.constant(places), number), axis=axis)
        new = b.add("Max", peak, b.add("ReduceMax", values, axes=[axis + 1]))
        added = b.stored(b.add("ReduceSum", rounded_exp(values, new), axes=[axis + 1]))
        return [new, b.plus(b.stored(b.add("Mul", total, rounded_exp(peak, new))), added)]

    peaks, totals = g.loop(g.constant(steps), [g.constant(_LOWEST, FLOAT), g.constant(0, FLOAT)], one_step)
    shares = step("Exp", g.add("Sub", peaks, g.add("ReduceMax", peaks, axes=[axis])))
    return g.add("ReduceSum", g.add("Mul", totals, shares), axes=[axis], keepdims=0)


def _softmax(g: Decomposer) -> list[ir.Value]:
    if g.stores != FLOAT16:
        return []
    axes = _axes_from(g.setting("axis"), g.x) if g.opset < 13 else [g.setting("axis")]
    shifted = g.stored(g.add("Sub", g.x, g.add("ReduceMax", g.x, axes=axes)))
    powers = g.stored(g.add("Exp", shifted))
    total = _online_sum(g, axes[0]) if op(g.node) == "Softmax" and len(axes) == 1 else None
    total = g.stored(total or g.add("ReduceSum", powers, axes=axes))
    return [g.add("Div", powers, total) if op(g.node) == "Softmax" else g.add("Sub", shifted, g.add("Log", total))]


def _stepwise(g: Decomposer) -> Callable[..., ir.Value]:
    """Like `g.add`, for an op whose result is stored."""
    return lambda *arguments, **settings: g.stored(g.add(*arguments, **settings))


def _sigmoid(g: Decomposer) -> list[ir.Value]:
    if g.stores != FLOAT16 or is_swish(g.node):
        return [coarse_sigmoid(g, g.x)]
    step = _stepwise(g)
    return [g.add("Reciprocal", step("Add", step("Exp", g.add("Neg", g.x)), 1))]


def _tanh(g: Decomposer, x: ir.Value) -> ir.Value:
    step = _stepwise(g)
    power = step("Exp", g.times(g.add("Abs", x), -2))
    return g.add("Mul", g.add("Sign", x), step("Div", step("Sub", 1, power), step("Add", power, 1)))


def _erf(g: Decomposer, x: ir.Value) -> ir.Value:
    step, size = _stepwise(g), g.add("Abs", x)
    t = step("Reciprocal", step("Add", step("Mul", size, g.rounded(_ERF_SLOPE)), 1))
    series = step("Mul", t, g.rounded(_ERF_TERMS[0]))
    for term in _ERF_TERMS[1:]:
        series = step("Mul", step("Add", series, g.rounded(term)), t)
    tail = step("Mul", series, step("Exp", g.add("Neg", step("Mul", size, size))))
    return g.add("Mul", g.add("Sign", x), step("Sub", 1, tail))


def _gelu(g: Decomposer) -> list[ir.Value]:
    """With or without a bias. For a negative input it adds 1 to a number near -1, so small results have few digits."""
    x, step = g.plus(*operands(g.node)), _stepwise(g)
    if op(g.node) == FAST_GELU or g.setting("approximate") == "tanh":
        slope = step("Add", step("Mul", step("Mul", x, g.rounded(_CUBIC)), x), g.rounded(_LINEAR))
        squashed = _tanh(g, step("Mul", x, slope))
    else:
        squashed = _erf(g, step("Mul", x, g.rounded(math.sqrt(0.5))))
    return [g.add("Mul", g.times(x, 0.5), step("Add", squashed, 1))]


def _statistics(
    g: Decomposer, x: ir.Value, axes: Sequence[int] = (-1,), *, is_centred: bool = True
) -> tuple[ir.Value | None, ir.Value]:
    """The mean, and one over the spread. They are fp32, but of one pass, so a very large mean cancels the variance."""
    mean = g.add("ReduceMean", x, axes=list(axes)) if is_centred else None
    squares = g.add("ReduceMean", g.add("Mul", x, x), axes=list(axes))
    variance = squares if mean is None else g.add("Sub", squares, g.add("Mul", mean, mean))
    return mean, g.add("Reciprocal", g.add("Sqrt", g.add("Add", variance, g.setting("epsilon", 1e-5))))


def _layer_norm(g: Decomposer) -> list[ir.Value]:
    """After an Add, the runtime makes it a Skip norm, whose 16-bit inverse may overflow on a flat row."""
    if g.stores != FLOAT16:
        return []
    (x, scale, bias), axes = g.inputs(3), _axes_from(g.setting("axis"), g.x)
    mean, inverse = _statistics(g, x, axes)
    if len(axes) == 1 and op(unrounded_maker(x)) == "Add":
        inverse = g.stored(inverse)
    scaled = g.add("Mul", g.add("Mul", g.add("Sub", x, mean), inverse), scale)
    return [scaled if bias is None else g.add("Add", scaled, bias)]


def _rms_norm(g: Decomposer) -> list[ir.Value]:
    """Unlike a LayerNorm, it stores the inverse before it applies it."""
    if g.stores != FLOAT16:
        return []
    x, scale = g.inputs(2)
    _, inverse = _statistics(g, x, _axes_from(g.setting("axis", -1), x), is_centred=False)
    return [g.add("Mul", g.stored(g.add("Mul", x, g.stored(inverse))), scale)]


def _skip_norm(g: Decomposer) -> list[ir.Value | None]:
    """The statistics are fp32, but are stored before they are applied."""
    is_centred, step = op(g.node) == SKIP_LAYER_NORM, _stepwise(g)
    x, skip, scale, *shift, bias = g.inputs(4 + is_centred)
    total = g.plus(x, skip, bias)
    mean, inverse = _statistics(g, total, is_centred=is_centred)
    centred = total if mean is None else step("Sub", total, g.stored(mean))
    return [g.plus(step("Mul", step("Mul", centred, g.stored(inverse)), scale), *shift), None, None, total]


def _instance_norm(g: Decomposer) -> list[ir.Value]:
    """Each channel gets a 16-bit factor and shift, which cancel where its mean is large beside its spread."""
    x, step = g.add("Reshape", g.x, [0, 0, -1]), _stepwise(g)
    scale, bias = (g.add("Reshape", each, [-1, 1]) for each in operands(g.node)[1:])
    mean, inverse = _statistics(g, x)
    factor = g.add("Mul", inverse, scale)
    shift = step("Sub", bias, g.add("Mul", mean, factor))
    return [g.add("Reshape", g.add("Add", step("Mul", x, g.stored(factor)), shift), g.add("Shape", g.x))]


MODELS: dict[str, Decomposition] = {
    "erf": lambda g: [_erf(g, g.x)] if g.stores == FLOAT16 else [],
    "GELU": _gelu,
    "instance norm": _instance_norm,
    "layer norm": _layer_norm,
    "mean": _mean,
    "pool": _pool,
    "product": _product,
    "product in fours": _product_in_fours,
    "quantised product": _quantised_product,
    "RMS norm": _rms_norm,
    "sigmoid": _sigmoid,
    "skip norm": _skip_norm,
    "softmax": _softmax,
    "tanh": lambda g: [_tanh(g, g.x)] if g.stores == FLOAT16 else [],
}
