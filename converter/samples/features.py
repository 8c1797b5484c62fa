"""Raw features, such as a year or an income: the constants that cancel them tell where they lie.

The start of the graph, up to its first activation, is an affine map. It is measured by running it, so that a scaler
may be spelled in any way, or be folded into a layer. The features are those that it maps to about a standard normal.
A guard, which clips a feature or fills in a missing one, is taken to leave the usual values alone. Weights that add
up to about 0 cancel a level that the features share, as in a row of prices. So do ratios of its entries.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ..analysis.flow import Owners, downstream
from ..analysis.roles import Role
from ..graph.edit import sweep
from ..graph.nodes import COMPARISONS, FLOAT, array, attribute, is_tensor, op, operand, operands, readers, weight
from ..ops import MOVEMENT, NORMS
from ..runtime.cpu import Feed, Runner
from ..runtime.traits import made_from
from ..transforms.canonicalize.layer import pads_with_constant

_SCALER = "ai.onnx.ml.Scaler"
_SUMS = {"Add", "Concat", "Sub", "Sum", "ai.onnx.ml.FeatureVectorizer"}
_LAYERS = {"Conv", "Einsum", "Gemm", "MatMul"}
_MOVES = {*(MOVEMENT - {"Where"}), "Cast", "ai.onnx.ml.ArrayFeatureExtractor", "ai.onnx.ml.Imputer"}
_LINEAR = {*_MOVES, "BatchNormalization", "Div", "Mul", "Neg", _SCALER}
_GUARDS = {"Ceil", "Clip", "Floor", "Max", "Min", "Relu", "Round", "Where"}
_MOST_MIRRORINGS = 200
_STEP = 2**20  # So that a small weight shows beside a large bias.
_FAR = 4  # An offset of this many spreads is no chance.
_UNLIKE = 256  # Nor are scales that differ by this factor.
_TINY = 2.0**-12  # Features with a smaller spread, such as an EEG in volts, lose digits in fp16.
_BALANCED = 64  # Nor are weights whose sum is this many times less than that of random ones.
_MOST_CANCELLED = 1024  # Beyond this many spreads, fp32 itself has few digits left.
_LEAST_RUNS, _MOST_RUNS, _MOST_ELEMENTS, _MOST_EQUATIONS = 256, 1024, 1 << 22, 4093

_Measure = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray] | None]


class Spread(NamedTuple):
    """Of one input. Both broadcast to its shape."""

    mean: np.ndarray
    deviation: np.ndarray


_PRICES = Spread(np.array(100.0), np.array(1.0))


def raw_features(model: ir.Model, roles: Mapping[ir.Value, Role], feed: Feed, runner: Runner) -> dict[str, Spread]:
    """Empty if the graph expects about a standard normal. `feed` gives the shapes, and the other inputs."""
    inputs = [
        value
        for value, role in roles.items()
        if role.kind in ("audio", "number", "other") and not role.is_gate and _is_wide(value)
        if feed[str(value.name)].ndim and feed[str(value.name)].size
    ]
    for ops in (_LINEAR, _LINEAR | _LAYERS):  # A scaler of its own is exact, and a layer's weights only suggest one.
        nodes = _affine_nodes(model, inputs, ops)
        may_scale = any(_may_scale(node) for node in nodes if op(node) not in _GUARDS)
        if may_scale and (found := _solve(model, inputs, nodes, feed, runner)):
            return found
    # Keras puts a BatchNorm behind the activation. At a high level that all features share, a ReLU is linear or off.
    activations = [each for node in nodes for each in readers(node.outputs[0]) if op(each) in ("LeakyRelu", "Relu")]
    behind = _affine_nodes(model, [node.outputs[0] for node in activations], _LINEAR)
    nodes += [*activations, *behind]
    if any(map(_may_scale, behind)) and (found := _solve(model, inputs, nodes, feed, runner, is_shared=True)):
        return found
    owners = Owners(model)
    return {str(value.name): _PRICES for value in roles if _is_wide(value) and _takes_ratios(owners.copies(value))}


def narrowed(spreads: Mapping[str, Spread], model: ir.Model) -> dict[str, Spread]:
    """Those of padded signals, closer to their level. A BatchNorm's variance has counted the zeros around them too."""
    found, owners = {}, Owners(model)
    for value in (each for each in model.graph.inputs if each.name in spreads):
        mean, deviation = spreads[str(value.name)]
        nodes = (node for each in owners.copies(value) for node in readers(each))
        if any(map(pads_with_constant, nodes)) and (is_high := np.abs(mean) > _FAR * deviation).any():
            found[str(value.name)] = Spread(mean, np.where(is_high, np.abs(mean) / _MOST_CANCELLED, deviation))
    return found


def _takes_ratios(copies: Collection[ir.Value]) -> bool:
    """Of its entries to each other, or to their mean."""
    means = (node.outputs[0] for node in downstream(copies, lambda node: op(node) in ("Abs", "ReduceMean")))
    terms, divisions = {*copies, *means}, (node for value in copies for node in readers(value) if op(node) == "Div")
    return any(terms.issuperset(node.inputs) for node in divisions)


def _is_wide(value: ir.Value) -> bool:
    return is_tensor(value, FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)


def _guards(model: ir.Model, inputs: list[ir.Value]) -> dict[ir.Node, int]:
    """Each with the place of the operand that it hands on. After a scaler or a layer, the same ops are activations."""
    raw, guards = set(inputs), {}
    for node in model.graph:
        places = [place for place, value in enumerate(node.inputs) if value in raw]
        if op(node) in _GUARDS and len(places) == 1 and (op(node) != "Clip" or places == [0]):
            guards[node] = places[0]
        if node in guards or (op(node) in _MOVES and places and (places[0] == 0 or op(node) == "Concat")):
            raw.update(filter(_is_wide, node.outputs))
    return guards


def _affine_nodes(model: ir.Model, inputs: list[ir.Value], linear: set[str]) -> list[ir.Node]:
    reached, nodes, guards = set(inputs), [], _guards(model, inputs)
    for node in model.graph:
        # A shape or a list of pads may be computed too.
        is_moving = op(node) in _MOVES and op(node) not in ("Concat", "Gather")
        data = [value for value in operands(node)[: 1 if is_moving else None] if weight(value) is None]
        known = [value for value in data if value in reached]
        is_linear = op(node) in linear and len(data) == 1 and bool(known)
        if op(node) in ("Div", "Gather"):
            is_linear = is_linear and data[0] is node.inputs[0]
        # The rest of a Concat may be anything, such as a category's embedding.
        is_sum = op(node) in _SUMS and known and (len(known) == len(data) or op(node) == "Concat")
        if (is_linear or is_sum or (node in guards and known)) and all(map(_is_wide, node.outputs)):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _may_scale(node: ir.Node) -> bool:
    """Whether it has a constant, or a row or column of one, that is far from 1 or balanced. Most models need no run."""
    constants = (array(each, 1 << 20) for each in operands(node) if each.dtype and each.dtype.is_floating_point())
    for each in (np.atleast_2d(each) for each in constants if each is not None and each.size):
        sizes, rows = np.abs(each), each.reshape(len(each), -1)
        peaks = sizes.max(keepdims=True) if len(each) == 1 else np.append(sizes.max(0), sizes.max(1))
        if peaks.max() > _FAR or (peaks[peaks > 0] < 1 / _UNLIKE).any():
            return True
        if op(node) in _LAYERS and (_shared_level(rows) or _shared_level(rows.T)):
            return True
    return attribute(node, "offset") is not None or attribute(node, "scale") is not None


def _shared_level(weights: np.ndarray) -> float:
    """How many spreads all features may rise together before the results move by one. 0 unless that is many.

    Each row holds the weights of one result.
    """
    size, left = np.linalg.norm(weights), np.linalg.norm(weights.sum(1))
    return float(size / max(left, size / _MOST_CANCELLED)) if size > _BALANCED * left else 0


def _solve(
    model: ir.Model,
    inputs: list[ir.Value],
    nodes: list[ir.Node],
    feed: Feed,
    runner: Runner,
    *,
    is_shared: bool = False,
) -> dict[str, Spread]:
    """With `is_shared`, all the features of an input have one spread."""
    shapes = {}
    for value in (each for each in inputs if not set(nodes).isdisjoint(readers(each))):
        shape = feed[str(value.name)].shape
        axis = _feature_axis(value, len(shape), nodes)
        is_apart = isinstance((value.shape or shape)[axis], int) and not is_shared
        shapes[str(value.name)] = [size if place == axis and is_apart else 1 for place, size in enumerate(shape)]
    features, has_layer = sum(map(math.prod, shapes.values())), any(op(node) in _LAYERS for node in nodes)
    most_runs = min(_MOST_RUNS, _MOST_ELEMENTS // sum(feed[name].size for name in shapes))
    measure = partial(_measure, model, inputs, nodes, feed, shapes, runner)
    if not has_layer and features > most_runs > features.bit_length():
        found = _one_by_one(measure, features)
    elif most_runs >= min(features, _LEAST_RUNS):
        found = _all_together(measure, _limits(model, inputs, shapes), min(features, most_runs), has_layer)
    else:
        return {}
    if found is None:
        return {}
    deviation = np.maximum(found.deviation, np.abs(found.mean) / _MOST_CANCELLED)
    parts = zip(shapes, _by_input(found.mean, shapes), _by_input(deviation, shapes), strict=True)
    return {name: Spread(means, spreads) for name, means, spreads in parts}


def _feature_axis(value: ir.Value, count: int, nodes: list[ir.Node]) -> int:
    """Of an input's `count` axes, the one whose entries its first layer weighs each in its own way."""
    axes, own = list(range(count)), downstream([value], set(nodes).__contains__)
    for node in (each for each in nodes if each in own):
        if op(node) == "Transpose" and len(order := attribute(node, "perm", range(count)[::-1])) == count:
            axes = [axes[each] for each in order]
        if op(node) in (*_LAYERS, "BatchNormalization"):
            return axes[1 if op(node) in ("BatchNormalization", "Conv") and count > 1 else -1]
    return count - 1


def _by_input(features: np.ndarray, shapes: Mapping[str, list[int]]) -> list[np.ndarray]:
    parts = np.split(features, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes.values(), strict=True)]


def _limits(model: ir.Model, inputs: list[ir.Value], shapes: Mapping[str, list[int]]) -> np.ndarray:
    """The least and the most that the guards let each feature be, as two rows."""
    guards, parts = _guards(model, inputs), []
    for value in (value for value in inputs if value.name in shapes):
        width = math.prod(shapes[str(value.name)])
        limits = np.full((2, width), [[-np.inf], [np.inf]])
        for node in guards.keys() & downstream([value], lambda each: each in guards or op(each) in _MOVES).keys():
            for side, (bound, tighter) in enumerate(
                zip(_ends(node, guards[node]), (np.maximum, np.minimum), strict=True)
            ):
                if bound is not None and np.size(bound) in (1, width):
                    limits[side] = tighter(limits[side], np.ravel(bound))
        parts.append(np.where(limits[0] <= limits[1], limits, [[-np.inf], [np.inf]]))
    return np.hstack(parts)


def _ends(guard: ir.Node, place: int) -> tuple[ArrayLike | None, ArrayLike | None]:
    if op(guard) == "Where":
        test = operands(guard)[0].producer()
        if test is None or op(test) == "Equal" or op(test) not in COMPARISONS:
            return None, None
        left, right = map(array, test.inputs)
        is_true_above = op(test).startswith("Greater") == (left is None)
        limit = right if left is None else left
        return (limit, None) if is_true_above == (place == 1) else (None, limit)
    if op(guard) == "Clip":
        return attribute(guard, "min", array(operand(guard, 1))), attribute(guard, "max", array(operand(guard, 2)))
    bound = next((each for each in map(array, guard.inputs) if each is not None), None)
    return {"Max": (bound, None), "Min": (None, bound), "Relu": (0, None)}.get(op(guard), (None, None))


def _solution(slopes: np.ndarray, target: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """By least squares. Where there are many, one within the limits: it is mirrored into them and solved again."""
    inverse = np.linalg.pinv(slopes)
    found = inverse @ target
    for _ in range(_MOST_MIRRORINGS):
        if np.allclose(inside := found.clip(low, high), found, 0, 0.1):
            break
        mirrored = (2 * inside - found).clip(low, high)
        found = mirrored + inverse @ (target - slopes @ mirrored)
    return found


def _all_together(measure: _Measure, limits: np.ndarray, runs: int, has_layer: bool) -> Spread | None:
    """By least squares. Where there are more features than runs, several move as one."""
    groups, origin = np.arange(limits.shape[1]) % runs, np.clip(0, *limits)
    if (measured := measure(np.vstack([groups == np.arange(runs)[:, None], origin / _STEP]), _MOST_EQUATIONS)) is None:
        return None
    offset, slopes, at_origin = measured[0], measured[1][:, :-1], measured[0] + measured[1][:, -1] * _STEP
    # Each result has a variance of 1, to which all of its features add alike.
    is_alive, norms = np.abs(slopes).max(0) > 1e-9, np.linalg.norm(slopes, axis=0)
    if not is_alive.any():
        return None
    shares = ((slopes != 0) / np.maximum((slopes != 0).sum(1, keepdims=True), 1)).sum(0)
    deviation = np.where(is_alive, np.sqrt(shares) / np.maximum(norms, 1e-30), 1)
    # One number that is added to all of a layer's results comes from no scaler.
    is_far = np.abs(offset).max() > _FAR and (not has_layer or np.ptp(offset) > 0 or slopes.shape[1] == 1)
    # Small weights suggest large features only beside biases of the usual size.
    is_large = deviation[is_alive].max() > _UNLIKE and (not has_layer or np.abs(offset).max() > 1 / _FAR)
    is_unlike = is_large or deviation[is_alive].min() < _TINY or _are_unlike(deviation[is_alive])
    if has_layer and not is_far and not is_unlike:
        mean = np.clip(_shared_level(slopes) * np.median(deviation[is_alive]), *limits)
        return Spread(mean, deviation[groups]) if _shared_level(slopes) else None
    low, high = np.full((2, runs), [[-np.inf], [np.inf]])
    np.maximum.at(low, groups, limits[0] - origin)
    np.minimum.at(high, groups, limits[1] - origin)
    shift = _solution(slopes * deviation * is_alive, -at_origin, low / deviation, high / deviation) * deviation
    mean = origin + shift[groups]
    # With no more results than features, any offset can be cancelled. It takes weights of unlike sizes to suggest it,
    # or biases that no training gives.
    is_determined = not has_layer or len(np.unique(offset)) > is_alive.sum()
    is_suggested = np.abs(np.log(deviation[is_alive])).max() > np.log(_FAR) or offset.std() > _FAR**2
    is_near = np.linalg.norm(slopes @ shift + at_origin) < np.linalg.norm(offset) / 2
    cancels = is_far and (is_determined or is_suggested) and is_near
    is_raw = cancels or is_unlike or (not has_layer and np.abs(mean).max() > _UNLIKE)
    return Spread(mean, deviation[groups]) if is_raw else None


def _one_by_one(measure: _Measure, features: int) -> Spread | None:
    """For a wide scaler, where each result has one feature. A run for each bit of that one's number tells which."""
    bits = 1 << np.arange(features.bit_length())
    steps = np.vstack([np.ones(features, bool), np.arange(features) & bits[:, None] > 0])
    if (measured := measure(steps, _MOST_ELEMENTS)) is None:
        return None
    offset, slope, source = measured[0], measured[1][:, 0], (measured[1][:, 1:] != 0) @ bits
    is_clear = (source < features) & (np.abs(slope) > 1e-9)
    offset, slope, source = offset[is_clear], slope[is_clear], source[is_clear]
    mean, deviation = np.zeros(features), np.ones(features)
    mean[source], deviation[source] = -offset / slope, 1 / np.abs(slope)
    is_raw = np.abs(offset).max(initial=0) > _FAR or _are_unlike(deviation) or np.abs([mean, deviation]).max() > _UNLIKE
    return Spread(mean, deviation) if is_raw else None


def _are_unlike(deviations: np.ndarray) -> bool:
    return bool(deviations.max() > _UNLIKE * max(deviations.min(), 1 / _FAR))


def _measure(
    model: ir.Model,
    inputs: list[ir.Value],
    nodes: list[ir.Node],
    feed: Feed,
    shapes: Mapping[str, list[int]],
    runner: Runner,
    steps: np.ndarray,
    most_results: int,
) -> tuple[np.ndarray, np.ndarray] | None:
    """What the nodes hand on to the rest of the graph when the features are 0, and a column of slopes for each step.

    A row of `steps` says how far each feature moves in one run.
    """
    if (start := _start(model, inputs, nodes)) is None:
        return None
    feeds = [zeros := feed | {name: np.zeros_like(feed[name]) for name in shapes}]
    for step in steps:
        parts = zip(shapes, _by_input(step * _STEP, shapes), strict=True)
        feeds.append(zeros | {name: zeros[name] + part.astype(zeros[name].dtype) for name, part in parts})
    columns = []
    for run in runner.attempt(start, feeds):
        if not isinstance(run, dict):
            return None
        results = np.concatenate([each.ravel() for each in run.values()])
        columns.append(results[:: results.size // most_results | 1].astype(np.float64))
    table = np.stack(columns, axis=1)
    table = table[np.isfinite(table).all(1) & (table != table[:, :1]).any(1)]
    return (table[:, 0], (table[:, 1:] - table[:, :1]) / _STEP) if len(table) else None


def _start(model: ir.Model, inputs: list[ir.Value], nodes: list[ir.Node]) -> ir.Model | None:
    """A model of just these nodes, without the guards."""
    guarded = {str(node.outputs[0].name): place for node, place in _guards(model, inputs).items()}
    # A test, as for a missing value, says nothing of a feature's scale.
    inner = {*nodes, *(node for node in model.graph if op(node) in ("Equal", "IsInf", "IsNaN"))}
    inner |= {node for node in model.graph if op(node) in COMPARISONS and _only_guards(node, guarded)}
    handed_on = [value for node in nodes for value in node.outputs if not inner.issuperset(readers(value))]
    # What only a norm reads may be of any size, so another branch of the same inputs tells more.
    sized = [value for value in handed_on if any(op(node) not in NORMS for node in readers(value))]
    unsized = set(inputs) - made_from([*sized])
    if not (ends := {each.name for each in handed_on if each in sized or unsized & made_from([each])}):
        return None
    start = model.clone()
    start.graph.outputs.clear()
    for node in [node for node in start.graph if node.outputs[0].name in guarded]:
        bypass = ir.node("Identity", [node.inputs[guarded[str(node.outputs[0].name)]]])
        ir.convenience.replace_nodes_and_values(start.graph, node, [node], [bypass], node.outputs, bypass.outputs)
    start.graph.outputs.extend(value for node in start.graph for value in node.outputs if value.name in ends)
    sweep(start)
    return start


def _only_guards(comparison: ir.Node, guarded: Mapping[str, int]) -> bool:
    return all(node.outputs[0].name in guarded for node in readers(comparison.outputs[0]))
