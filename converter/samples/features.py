"""Raw features, such as a year or an income: the constants that cancel them tell where they lie.

The start of the graph, up to its first activation, is an affine map. It is measured by running it, so that a scaler
may be spelled in any way, or be folded into a layer. The features are those that it maps to about a standard normal.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.roles import Role
from ..graph.edit import sweep
from ..graph.nodes import FLOAT, array, attribute, is_tensor, op, operands, readers, weight
from ..ops import MOVEMENT
from ..runtime.cpu import Feed, Runner

_SCALER = "ai.onnx.ml.Scaler"
_SUMS = {"Add", "Concat", "Sub", "Sum", "ai.onnx.ml.FeatureVectorizer"}
_LAYERS = {"Conv", "Einsum", "Gemm", "MatMul"}
_LINEAR = {
    *(MOVEMENT - {"Where"}),
    *("BatchNormalization", "Cast", "Div", "Mul", "Neg", _SCALER),
    *("ai.onnx.ml.ArrayFeatureExtractor", "ai.onnx.ml.Imputer"),
}
_STEP = 2**20  # So that a small weight shows beside a large bias.
_FAR = 4  # An offset of this many spreads is no chance.
_UNLIKE = 256  # Nor are scales that differ by this factor.
_MOST_CANCELLED = 1024  # Beyond this many spreads, fp32 itself has few digits left.
_MOST_FEATURES, _MOST_ELEMENTS, _MOST_EQUATIONS = 512, 1 << 22, 4093


class Spread(NamedTuple):
    """Of one input. Both broadcast to its shape."""

    mean: np.ndarray
    deviation: np.ndarray


def raw_features(model: ir.Model, roles: Mapping[ir.Value, Role], feed: Feed, runner: Runner) -> dict[str, Spread]:
    """Empty if the graph expects about a standard normal. `feed` gives the shapes, and the other inputs."""
    inputs = [
        value
        for value, role in roles.items()
        if role.kind in ("number", "other") and not role.is_gate and _is_wide(value)
        if feed[str(value.name)].ndim and feed[str(value.name)].size
    ]
    for ops in (_LINEAR, _LINEAR | _LAYERS):  # A scaler of its own is exact, and a layer's weights only suggest one.
        nodes = _affine_nodes(model, inputs, ops)
        if any(map(_may_scale, nodes)) and (found := _solve(model, inputs, nodes, feed, runner)):
            return found
    return {}


def _is_wide(value: ir.Value) -> bool:
    return is_tensor(value, FLOAT, ir.DataType.DOUBLE, ir.DataType.INT32, ir.DataType.INT64)


def _affine_nodes(model: ir.Model, inputs: list[ir.Value], linear: set[str]) -> list[ir.Node]:
    reached, nodes = set(inputs), []
    for node in model.graph:
        data = [value for value in operands(node) if weight(value) is None]
        known = [value for value in data if value in reached]
        is_linear = op(node) in linear and len(data) == 1 and bool(known)
        if op(node) in ("Div", "Gather"):
            is_linear = is_linear and data[0] is node.inputs[0]
        # The rest of a Concat may be anything, such as a category's embedding.
        is_sum = op(node) in _SUMS and known and (len(known) == len(data) or op(node) == "Concat")
        if (is_linear or is_sum) and all(map(_is_wide, node.outputs)):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _may_scale(node: ir.Node) -> bool:
    """Whether it has a constant, or a row or column of one, that is far from 1. Most models need no run."""
    constants = (array(each, 1 << 20) for each in operands(node) if each.dtype and each.dtype.is_floating_point())
    for each in (np.abs(np.atleast_2d(each)) for each in constants if each is not None and each.size):
        peaks = each.max(keepdims=True) if len(each) == 1 else np.append(each.max(0), each.max(1))
        if peaks.max() > _FAR or (peaks[peaks > 0] < 1 / _UNLIKE).any():
            return True
    return attribute(node, "offset") is not None or attribute(node, "scale") is not None


def _solve(
    model: ir.Model, inputs: list[ir.Value], nodes: list[ir.Node], feed: Feed, runner: Runner
) -> dict[str, Spread]:
    has_channels = any(op(node) in ("BatchNormalization", "Conv") for node in nodes)
    shapes = {}
    for name in (str(value.name) for value in inputs if not set(nodes).isdisjoint(readers(value))):
        shape = feed[name].shape
        axis = 1 if has_channels and len(shape) > 1 else len(shape) - 1
        is_fixed = isinstance(next(value.shape or shape for value in inputs if value.name == name)[axis], int)
        shapes[name] = [size if place == axis and is_fixed else 1 for place, size in enumerate(shape)]
    if (measured := _measure(model, nodes, feed, shapes, runner)) is None:
        return {}
    offset, slopes = measured
    # Each result has a variance of 1, to which all of its features add alike.
    is_alive, norms = np.abs(slopes).max(0) > 1e-9, np.linalg.norm(slopes, axis=0)
    if not is_alive.any():
        return {}
    shares = ((slopes != 0) / np.maximum((slopes != 0).sum(1, keepdims=True), 1)).sum(0)
    deviation = np.where(is_alive, np.sqrt(shares) / np.maximum(norms, 1e-30), 1)
    mean = np.linalg.lstsq(slopes * deviation * is_alive, -offset)[0] * deviation
    has_layer = any(op(node) in _LAYERS for node in nodes)
    # One number that is added to all of a layer's results comes from no scaler.
    is_far = np.abs(offset).max() > _FAR and (not has_layer or np.ptp(offset) > 0 or slopes.shape[1] == 1)
    # With no more results than features, any offset can be cancelled. It takes weights of unlike sizes to suggest it.
    is_determined = not has_layer or len(np.unique(offset)) > is_alive.sum()
    is_suggested = is_determined or np.abs(np.log(deviation[is_alive])).max() > np.log(_FAR)
    cancels = is_far and is_suggested and np.linalg.norm(slopes @ mean + offset) < np.linalg.norm(offset) / 2
    is_unlike = deviation[is_alive].max() > _UNLIKE * max(deviation[is_alive].min(), 1 / _FAR)
    if not (cancels or is_unlike or (not has_layer and np.abs(mean).max() > _UNLIKE)):
        return {}
    deviation = np.maximum(deviation, np.abs(mean) / _MOST_CANCELLED)
    ends = np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1]
    parts = zip(shapes.items(), np.split(mean, ends), np.split(deviation, ends), strict=True)
    return {name: Spread(means.reshape(shape), spreads.reshape(shape)) for (name, shape), means, spreads in parts}


def _measure(
    model: ir.Model, nodes: list[ir.Node], feed: Feed, shapes: Mapping[str, list[int]], runner: Runner
) -> tuple[np.ndarray, np.ndarray] | None:
    """What the nodes hand on to the rest of the graph when the features are 0, and a column of slopes for each."""
    inner, features = set(nodes), sum(int(np.prod(shape)) for shape in shapes.values())
    ends = {value.name for node in nodes for value in node.outputs if not inner.issuperset(readers(value))}
    if not ends or features > _MOST_FEATURES or features * sum(feed[name].size for name in shapes) > _MOST_ELEMENTS:
        return None
    start = model.clone()
    start.graph.outputs.clear()
    start.graph.outputs.extend(value for node in start.graph for value in node.outputs if value.name in ends)
    sweep(start)
    feeds = [zeros := feed | {name: np.zeros_like(feed[name]) for name in shapes}]
    for name, shape in shapes.items():
        steps = _STEP * np.eye(int(np.prod(shape)), dtype=feed[name].dtype)
        feeds += [zeros | {name: zeros[name] + step.reshape(shape)} for step in steps]
    columns = []
    for run in runner.attempt(start, feeds):
        if not isinstance(run, dict):
            return None
        results = np.concatenate([each.ravel() for each in run.values()])
        columns.append(results[:: results.size // _MOST_EQUATIONS | 1].astype(np.float64))
    table = np.stack(columns, axis=1)
    table = table[np.isfinite(table).all(1) & (table != table[:, :1]).any(1)]
    return (table[:, 0], (table[:, 1:] - table[:, :1]) / _STEP) if len(table) else None
