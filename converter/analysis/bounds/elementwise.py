"""Rules for arithmetic and activations."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce

import numpy as np

from ...graph.nodes import is_integer, op, operands, scalar, weight
from .bound import ANY, ZERO, Bound, add, around, between, endwise, multiply, scaled, union, with_head_lengths
from .norms import spelled_out_norm
from .site import NotKnownError, Rule, Site, register, rule

# How far each dips below zero. A coarse kernel may round the factor of x up to twice its size.
_GELU_DIP, _SWISH_DIP, _MISH_DIP, _HARD_SWISH_DIP = (2 * each for each in (0.171, 0.279, 0.309, 0.375))
_FLOAT64_ROUNDING = 2.0**-50
_SELU = {"alpha": 1.6732633, "gamma": 1.050701}


def total(at: Site, *terms: Bound) -> Bound:
    """A kernel may add them in any order, and store each step."""
    result = reduce(add, terms)
    if len(terms) > 2:
        at.stores("partial sums", reduce(add, (union(each, ZERO) for each in terms)))
        result = add(result, around(sum(each.trailing(1).magnitude for each in terms) * at.rounding * len(terms) / 4))
    return result


def with_bias(at: Site) -> Bound:
    """The first input, plus the second if there is one."""
    x = add(at[0], at[1]).widened(at.rounding) if at.has(1) else at[0]
    at.stores("biased input", x)
    return x


def _operands(at: Site) -> list[Bound]:
    return list(map(at.broadcast, operands(at.node)))


@rule("Add Sum ms.BiasAdd", takes_minus_inf=True)
def _add(at: Site) -> Bound:
    result = total(at, *(terms := _operands(at)))
    if (size := at.head_size) and all(each.image for each in terms):  # As in a rotary embedding.
        return with_head_lengths(result, np.array([sum(each.lengths(size).max() for each in terms)]), size)
    return result


@rule("Sub", takes_minus_inf=True)
def _sub(at: Site) -> Bound:
    a, b = _operands(at)
    return ANY if b.has_minus_inf else add(a, scaled(b, -1))


@rule("Mean")
def _mean(at: Site) -> Bound:
    at.stores("sum", whole := total(at, *_operands(at)))
    return scaled(whole, 1 / len(at.node.inputs))


@rule("Mul")
def _mul(at: Site) -> Bound:
    if (normed := spelled_out_norm(at)) is not None:
        return normed
    a, b = _operands(at)
    if at.node.inputs[0] is at.node.inputs[1]:
        return _rising(_abs(a), np.square)
    if not any(map(weight, at.node.inputs)) and math.isfinite(a.peak + b.peak):  # A gate.
        a, b = a.as_ball, b if a.image else b.as_ball
    masses = [each.mass * other.peak for each, other in ((a, b), (b, a)) if each.mass < math.inf]
    return replace(multiply(a, b), mass=min(masses, default=math.inf))


@rule("Div")
def _div(at: Site) -> Bound:
    if (normed := spelled_out_norm(at)) is not None:
        return normed
    a, b = _operands(at)
    if "epsilon" in at.node.attributes:  # A composite op.
        b = add(b, between(0, at.setting("epsilon")))
    quotient = multiply(a, _reciprocal(b))
    return _rising(quotient.widened(_FLOAT64_ROUNDING), np.trunc) if is_integer(at.node.outputs[0]) else quotient


def _reciprocal(x: Bound) -> Bound:
    has_zero = (x.low <= 0) & (x.high >= 0)
    return between(np.where(has_zero, -np.inf, 1 / x.high), np.where(has_zero, np.inf, 1 / x.low))


def _abs(x: Bound) -> Bound:
    return between(np.maximum(np.maximum(x.low, -x.high), 0), x.magnitude)


def _rising(x: Bound, function: Callable[[np.ndarray], np.ndarray]) -> Bound:
    return between(function(x.low), function(x.high))


@rule("Pow")
def _pow(at: Site) -> Bound:
    if (power := scalar(at.node.inputs[1])) is None or is_integer(at.node.outputs[0]):
        raise NotKnownError
    base = at[0] if power % 2 == 1 else _abs(at[0])
    result = _rising(base, lambda each: each ** abs(power))
    return (result if power >= 0 else _reciprocal(result)).widened(at.rounding * abs(power))


@rule("Clip", is_exact=True)
def _clip(at: Site) -> Bound:
    result = at[0]
    for index, name, function in ((1, "min", np.maximum), (2, "max", np.minimum)):
        if at.has(index):
            result = endwise(function, function, result, at[index].trailing(0))
        elif (end := at.setting(name)) is not None:
            result = endwise(function, function, result, between(end, end).widened(at.rounding))
    return result


@rule("Max", is_exact=True)
def _max(at: Site) -> Bound:
    return reduce(lambda a, b: endwise(np.maximum, np.maximum, a, b), _operands(at))


@rule("Min", is_exact=True, takes_minus_inf=True)
def _min(at: Site) -> Bound:
    return reduce(lambda a, b: endwise(np.minimum, np.minimum, a, b), _operands(at))


@rule("Cast", takes_minus_inf=True)
def _cast(at: Site) -> Bound:
    if is_integer(at.node.outputs[0]):
        return ANY if at[0].has_minus_inf else between(np.floor(at[0].low), np.ceil(at[0].high))
    return at[0]


def _relu(x: Bound) -> Bound:
    return _rising(x, lambda each: np.maximum(each, 0))


def _leaky(x: Bound, slope: Bound) -> Bound:
    return add(_relu(x), multiply(_rising(x, lambda each: np.minimum(each, 0)), slope))


def gated(x: Bound, dip: float) -> Bound:
    """Of x times a factor from 0 to 1, which falls fast enough below zero."""
    return between(np.clip(x.low, -dip, 0), np.maximum(x.high, 0))


def _swish(x: Bound, alpha: float) -> Bound:
    return gated(x, _SWISH_DIP / alpha if alpha > 0 else math.inf)


def _curve(function: Callable[[np.ndarray], np.ndarray]) -> Rule:
    """A rising function, whose kernel may round a number near 1 on its way."""
    return lambda at: _rising(at[0], function).widened(0, at.rounding)


@rule("Celu Elu Selu")
def _elu(at: Site) -> Bound:
    usual = _SELU if op(at.node) == "Selu" else {"alpha": 1.0, "gamma": 1.0}
    alpha, gamma = (at.setting(name, default) for name, default in usual.items())
    if alpha < 0:
        raise NotKnownError
    at.stores("unscaled result", result := between(np.where(at[0].low < 0, -alpha, 0), np.maximum(at[0].high, 0)))
    return scaled(result, gamma)


@rule("ms.BiasSplitGelu")
def _split_gelu(at: Site) -> Bound:
    data, gate = _halves(with_bias(at))
    return multiply(data.as_ball, gated(gate, _GELU_DIP))


@rule("ms.SwiGLU")
def _swiglu(at: Site) -> Bound:
    if at.setting("limit", 0) > 0 or at.setting("activation_beta", 0):
        raise NotKnownError
    gate, up = (at[0].plain, at[1]) if at.has(1) else _halves(at[0])
    return multiply(_swish(gate, at.setting("activation_alpha", 1)), up.as_ball)


def _halves(x: Bound) -> tuple[Bound, Bound]:
    if x.low.shape[-1:] in ((), (1,)):
        return x.plain, x.plain
    half = x.low.shape[-1] // 2
    return x.across_rows.moved(lambda each: each[..., :half]), x.across_rows.moved(lambda each: each[..., half:])


register(
    {
        "Abs": lambda at: _abs(at[0]),
        "Ceil Floor Round": lambda at: between(np.floor(at[0].low), np.ceil(at[0].high)),
        "Neg": lambda at: scaled(at[0], -1),
        "Relu": lambda at: _relu(at[0]),
        "Sign": lambda at: _rising(at[0], np.sign),
        "ThresholdedRelu": lambda at: union(_relu(at[0]) if at.setting("alpha", 1) >= 0 else at[0], ZERO),
    },
    is_exact=True,
)
register({
    "Atan": _curve(np.arctan),
    "Cos Erf Sin Softsign": lambda at: around(1),
    "Exp": lambda at: _rising(at[0], np.exp).widened(at.rounding),
    "Gelu ms.BiasGelu ms.FastGelu ms.Gelu": lambda at: gated(with_bias(at), _GELU_DIP),
    "HardSigmoid": lambda at: between(0, 1),
    "HardSwish": lambda at: gated(at[0], _HARD_SWISH_DIP),
    "LeakyRelu": lambda at: _leaky(at[0], between(at.setting("alpha", 0.01), at.setting("alpha", 0.01))),
    "Log": _curve(np.log),
    "Mish": lambda at: gated(at[0], _MISH_DIP),
    "Mod": lambda at: around(at[1].magnitude),
    "PRelu": lambda at: _leaky(at[0], at[1].plain),
    "Reciprocal": lambda at: _reciprocal(at[0]),
    "Sigmoid": _curve(lambda x: 1 / (1 + np.exp(-x))),
    "Softplus": _curve(lambda x: np.logaddexp(x, 0)),
    "Sqrt": lambda at: _rising(_relu(at[0]), np.sqrt),
    "Swish": lambda at: _swish(at[0], at.setting("alpha", 1)),
    "Tanh": _curve(np.tanh),
    "ms.QuickGelu": lambda at: _swish(at[0], at.setting("alpha", 1.702)),
})  # fmt: skip
