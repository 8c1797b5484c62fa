"""Rules for norms, Softmax, reductions and pools. A norm's result is bounded whatever its input."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ...graph.nodes import (
    FLOAT,
    FLOAT16,
    attribute,
    is_low,
    op,
    operand_orders,
    operands,
    producer,
    reduced_axes,
    scalar,
    squared,
)
from .bound import FLAG, ZERO, Bound, add, around, between, multiply, on_ball, scaled, times, union
from .site import LONGEST_SUM, NotKnownError, Site, known, rule

_VARIANCE_ERROR = 2.0**-6  # What a kernel's variance may be short by, since some take it as a difference.
_LEAST_16_BIT_EPSILON = 2.0**-17  # A smaller one does not make up for the squares that underflow.
_UNDERFLOW = 2.0**-25  # What rounding may add to a tiny probability.


def normalised(at: Site, count: float) -> Bound:
    """Of rows that are parts of groups of so many entries, whose mean square is at most 1."""
    return on_ball(math.sqrt(count) * (1 + _VARIANCE_ERROR + at.sum_error(count) * at.sums_in_16_bits))


def affine(at: Site, x: Bound, scale: Bound | None, bias: Bound | None) -> Bound:
    for operation, parameter in ((multiply, scale), (add, bias)):
        at.stores("normalised rows", x)
        x = x if parameter is None else operation(x.widened(at.rounding), parameter.plain)
    return x


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(at: Site) -> Bound:
    if at.setting("stash_type", FLOAT) != FLOAT:
        raise NotKnownError
    x = normalised(at, at.count(range(at.axis(at.setting("axis", -1)), 0)))
    return affine(at, x, *(at[index] if at.has(index) else None for index in (1, 2)))


def _by_channel(at: Site, index: int) -> Bound:
    """A parameter for each channel of the first input."""
    return at[index].plain.moved(lambda each: each.reshape(-1, *[1] * (len(at.dims()) - 2)))


@rule("InstanceNormalization GroupNormalization")
def _instance_norm(at: Site) -> Bound:
    count, parameters = at.count(range(2, len(at.dims()))), [_by_channel(at, index) for index in (1, 2)]
    if op(at.node) == "GroupNormalization":
        if at.shapes.model.opset_imports[""] < 21 or at.setting("stash_type", FLOAT) != FLOAT:
            _in_own_type(at)
        count *= at.count([1]) / at.setting("num_groups")
        if at.dims(1) != at.dims()[1:2]:  # Before opset 21, the parameters are for each group.
            parameters = [each.trailing(0) for each in parameters]
    elif at.dims()[0] != 1:
        _in_own_type(at)
        at.stores("scaled input", 2 * at[0].peak * parameters[0].peak)
    return affine(at, normalised(at, count).plain, *parameters)


def _in_own_type(at: Site) -> None:
    """For a norm that keeps its variance, which may be the unbiased one, in the type of its tensors."""
    if at.node.outputs[0].dtype == FLOAT16 and at.setting("epsilon", 1e-5) <= _LEAST_16_BIT_EPSILON:
        raise NotKnownError
    at.stores("variance", 2 * at[0].peak ** 2)


@rule("BatchNormalization")
def _batch_norm(at: Site) -> Bound:
    if at.setting("training_mode", 0) or len(at.node.outputs) > 1 or not at.setting("spatial", 1):
        raise NotKnownError
    scale, bias, mean, variance = (_by_channel(at, index) for index in range(1, 5))
    epsilon = at.setting("epsilon", 1e-5)
    factor = multiply(scale, between((variance.high + epsilon) ** -0.5, (variance.low + epsilon) ** -0.5))
    # A kernel may scale x and the mean apart.
    terms = multiply(at[0].plain, factor), scaled(multiply(mean, factor), -1)
    return add(add(*(each.widened(at.rounding) for each in terms)), bias)


@rule("LpNormalization")
def _unit_length(at: Site) -> Bound:
    at.stores("sum of squares", at[0].peak ** 2 * at.count([at.setting("axis", -1)]) if at.sums_in_16_bits else 0)
    unit = normalised(at, 1)
    return unit if at.axis(at.setting("axis", -1)) == -1 else unit.plain


def spelled_out_norm(at: Site) -> Bound | None:
    """For `x / sqrt(mean(x * x) + epsilon)`, also as a product with the inverse."""
    for x, other in operand_orders(at.node):
        mean = _mean_square_under(other if op(at.node) == "Div" else _inverted(other), x)
        if mean is None or (axes := reduced_axes(mean)) is None or not len(axes) or not attribute(mean, "keepdims", 1):
            continue
        summing = replace(at, node=mean)
        found = normalised(summing, summing.count(axes)).widened(4 * summing.rounding)
        return found if -1 in map(summing.axis, axes) else found.plain
    return None


def _mean_square_under(root: ir.Value | None, x: ir.Value) -> ir.Node | None:
    """The ReduceMean, if the root is that of x's mean square and an epsilon."""
    if root is None or op(root.producer()) != "Sqrt":
        return None
    total = operands(producer(root))[0]
    for mean, epsilon in operand_orders(producer(total)) if op(total.producer()) == "Add" else ():
        least = _LEAST_16_BIT_EPSILON if mean.dtype == FLOAT16 else 0
        if op(mean.producer()) == "ReduceMean" and (scalar(epsilon) or 0) > least:
            source = squared(operands(producer(mean))[0].producer())
            if source is not None and _unwidened(source) is _unwidened(x):
                return producer(mean)
    return None


def _inverted(value: ir.Value) -> ir.Value | None:
    node = value.producer()
    if node is not None and (op(node) == "Reciprocal" or (op(node) == "Div" and scalar(node.inputs[0]) == 1)):
        return node.inputs[-1]
    return None


def _unwidened(value: ir.Value) -> ir.Value:
    source = operands(producer(value))[0] if op(value.producer()) == "Cast" else value
    return source if is_low(source) and value.dtype == FLOAT else value


def softmax_mass(at: Site, count: float) -> float:
    """What so many probabilities add up to, once they are rounded."""
    if at.sums_in_16_bits:  # Such a sum stops growing, but not before it holds the largest term.
        at.stores("sum", count)
        return min(count, math.exp(min(count * at.rounding / 4, 50))) * (1 + at.rounding)
    return 1 + at.sum_error(count) + _UNDERFLOW * min(count, LONGEST_SUM)


@rule("Softmax ms.BiasSoftmax", takes_minus_inf=True)
def _softmax(at: Site) -> Bound:
    is_flattened = op(at.node) != "Softmax" or at.shapes.model.opset_imports[""] < 13
    axis = at.axis(at.setting("axis", 1 if is_flattened else -1))
    if at.has(1):
        at.stores("biased scores", at[0].peak + at[1].peak)
    mass = softmax_mass(at, at.count(range(axis, 0) if is_flattened else [axis]))
    return replace(FLAG, mass=mass) if is_flattened or axis == -1 else FLAG


@rule("LogSoftmax")
def _log_softmax(at: Site) -> Bound:
    x = at[0].trailing(0)
    return between(x.low - x.high - math.log(2.0**63), at.rounding)


@rule("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare")
def _reduce(at: Site) -> Bound:
    listed, name, rank = reduced_axes(at.node), op(at.node), len(at.dims())
    if listed is None and at.has(1):
        raise NotKnownError
    if listed is None or not len(listed):
        listed = () if at.setting("noop_with_empty_axes", 0) else range(rank)
    axes = tuple({at.axis(int(axis)) for axis in listed})
    x, count = at[0].plain.with_rank(rank).merged(axes), at.count(axes)
    if not at.setting("keepdims", 1):
        x = x.moved(lambda each: each.squeeze(axes))
    if name in ("ReduceMax", "ReduceMin"):
        return x
    if name == "ReduceMean":
        at.stores("sum", max(count, float(times(count, x.peak)) * (1 + at.sum_error(count))))
        return add(x, around(x.magnitude * at.sum_error(count)))
    if name != "ReduceSum":
        x = between(0, x.magnitude ** (1 if name == "ReduceL1" else 2))
    whole = _sum(at, x, count)
    if name != "ReduceL2" or at.sums_in_16_bits:
        at.stores("partial sums", whole)
    return between(0, np.sqrt(whole.high)) if name == "ReduceL2" else whole


def _sum(at: Site, term: Bound, count: float) -> Bound:
    """Of up to so many terms."""
    return multiply(union(term, ZERO), between(0, count * (1 + at.sum_error(count))))


@rule("CumSum")
def _running_sum(at: Site) -> Bound:
    axis = at.axis(int(known(scalar(at.node.inputs[1]))))
    return _sum(at, at[0].plain.merged([axis]), at.count([axis]))


@rule("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
def _pool(at: Site) -> Bound:
    space = range(2 - len(at.dims()), 0)
    x = at[0].plain.merged(space)
    is_padded = any(at.setting("pads", ())) or at.setting("auto_pad", "NOTSET") != "NOTSET" or at.setting("ceil_mode")
    if is_padded and max(at.setting("dilations", [1])) > 1:  # Then a window may hold nothing but padding.
        raise NotKnownError
    if "Max" in op(at.node):
        return x
    count = math.prod(at.setting("kernel_shape")) if op(at.node) == "AveragePool" else at.count(space)
    if at.sums_in_16_bits:
        at.stores("sum", _sum(at, x, count))
    return union(x, ZERO).widened(at.sum_error(count))
