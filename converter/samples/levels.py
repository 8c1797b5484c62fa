"""Inputs that lie far from 0, as a pressure does, or are faint, for a model that takes no notice of that.

A high-pass filter, or a difference of neighbours behind the first layer, cancels a level but not its rounding. A norm
with a tiny epsilon cancels a factor, as for an EEG in volts. No constant tells of either. So the original is run on a
changed sample, and that counts if its results stay as they were.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.flow import Test, downstream, is_plain
from ..analysis.roles import Role
from ..errors import CannotRunError
from ..graph.nodes import FLOAT, is_tensor, op, rank, readers, walk, weight
from ..ops import HEAVY, MOVEMENT
from ..runtime.cpu import Feed
from ..runtime.traits import weight_bytes
from ..transforms.canonicalize.centred_image import MOST_SENSORS
from ..transforms.canonicalize.layer import layer_at
from .corners import SMALL_MODEL

_MOST_INPUTS = 4
# Each with its leeway. A harsh change is kept only where fp32 loses nothing by it.
_LEVELS = ((1024, 1e-3), (64, 1 / 4))  # In spreads of the sample. A filter that leaks ignores only the second.
_FAINT = (2.0**-21, 4e-3)


class _Change(NamedTuple):
    inputs: Feed
    leeway: float
    """How far it may move the results, as a share of how far another draw of the same inputs does."""


def ignored_changes(
    model: ir.Model,
    roles: Mapping[ir.Value, Role],
    feed: Feed,
    draw: Callable[[], Feed],
    run: Callable[[list[Feed]], list[Feed | CannotRunError]],
) -> list[Feed]:
    """Raised or faint inputs for the feed. `draw` gives another sample of its sizes, and `run` runs the model."""
    if not (changes := _changes(model, roles, feed)):
        return []
    other, groups = draw(), list(dict.fromkeys(tuple(each.inputs) for each in changes))
    redrawn = [{name: other[name] for name in group} for group in groups]
    first, *results = run([feed | each for each in ({}, *redrawn, *(each.inputs for each in changes))])
    distances = [_distance(first, each, model) for each in results]
    apart = dict(zip(groups, distances, strict=False))
    moves = zip(changes, distances[len(groups) :], strict=True)
    return [each.inputs for each, moved in moves if moved < each.leeway * apart[tuple(each.inputs)] < math.inf]


def _changes(model: ir.Model, roles: Mapping[ir.Value, Role], feed: Feed) -> list[_Change]:
    """To each input that a narrow layer reads as it is, and then to all of those."""
    if weight_bytes(model) >= SMALL_MODEL or sum(op(node) in HEAVY for node in walk(model.graph)) < 2:
        return []
    layers = {str(value.name): _narrow_layers(value, role) for value, role in roles.items()}
    names = [name for name, each in layers.items() if each and feed[name].size]
    changes, (factor, faint_leeway) = [], _FAINT
    for group in [[name] for name in names[:_MOST_INPUTS]] + ([names] if len(names) > 1 else []):
        for level, leeway in _LEVELS:
            changes.append(_Change({name: feed[name] + level * feed[name].std() for name in group}, leeway))
        if all(_is_normalised(layer) for name in group for layer in layers[name]):
            changes.append(_Change({name: feed[name] * factor for name in group}, faint_leeway))
    return changes


def _narrow_layers(value: ir.Value, role: Role) -> list[ir.Node]:
    """Those that read the input as it is, if it may be raw."""
    is_signal = role.kind in ("audio", "other") and rank(value) in (2, 3) and not role.is_gate
    if not is_tensor(value, FLOAT) or not (is_signal or role.kind == "image"):
        return []
    moved = [each for node in downstream([value], lambda node: op(node) in MOVEMENT) for each in node.outputs]
    layers = filter(None, (layer_at(node) for each in (value, *moved) for node in readers(each)))
    return [each.node for each in layers if each.widths[0] <= MOST_SENSORS and not _feeds_attention(each.node)]


def _is_normalised(layer: ir.Node) -> bool:
    """Before any other layer. A net with no biases and a last norm ignores a factor too, but is not made for one."""
    return not _next_heavy_ops(layer, lambda node: is_plain(node) and op(node) not in ("Div", "Reciprocal"))


def _feeds_attention(layer: ir.Node) -> bool:
    """A Softmax ignores a level of its keys, which are hidden states all the same."""
    return any(not any(map(weight, node.inputs)) for node in _next_heavy_ops(layer, is_plain))


def _next_heavy_ops(layer: ir.Node, through: Test) -> list[ir.Node]:
    nodes = (layer, *downstream(layer.outputs, through))
    return [each for node in nodes for each in readers(node.outputs[0]) if op(each) in HEAVY]


def _distance(first: Feed | CannotRunError, second: Feed | CannotRunError, model: ir.Model) -> float:
    """Between the float tensors of two runs. It is not finite if they cannot be compared."""
    if not isinstance(first, dict) or not isinstance(second, dict):
        return math.inf
    outputs = (str(value.name) for value in model.graph.outputs)
    floats = [name for name in outputs if isinstance(first[name], np.ndarray) and first[name].dtype.kind == "f"]
    if any(first[name].shape != getattr(second[name], "shape", None) for name in floats):
        return math.inf
    with np.errstate(all="ignore"):
        return math.hypot(*(np.linalg.norm(first[name].astype(np.float64) - second[name]) for name in floats))
