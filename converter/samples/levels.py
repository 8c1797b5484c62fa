"""Inputs that lie far from 0, as a pressure or a point in a city does, for a model that takes no notice of that.

A high-pass filter, or a difference of neighbours behind the first layer, cancels the level but not its rounding. No
constant tells of it. So the original is run on a raised sample, and that counts if its results stay as they were.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from ..analysis.flow import downstream, is_plain
from ..analysis.roles import Role
from ..errors import CannotRunError
from ..graph.nodes import FLOAT, is_tensor, op, rank, readers, walk, weight
from ..ops import HEAVY, MOVEMENT
from ..runtime.cpu import Feed
from ..runtime.traits import weight_bytes
from ..transforms.canonicalize.centred_image import MOST_SENSORS
from ..transforms.canonicalize.layer import layer_at
from .corners import SMALL_MODEL

_LEVELS = (1024, 64)  # In spreads of the sample. A filter that leaks a little ignores only the second.
_MOST_INPUTS = 4
UNMOVED = 1 / 4  # Of the distance between the results for two draws of the input.


def raised_inputs(model: ir.Model, roles: Mapping[ir.Value, Role], feed: Feed) -> list[Feed]:
    """Changes to the feed: to each input that a narrow layer reads as it is, and then to all of those."""
    if weight_bytes(model) >= SMALL_MODEL or sum(op(node) in HEAVY for node in walk(model.graph)) < 2:
        return []
    raw = (str(value.name) for value, role in roles.items() if _may_be_raw(value, role))
    spreads = {name: feed[name].std() for name in raw if feed[name].size}
    groups = [[name] for name in spreads][:_MOST_INPUTS] + ([list(spreads)] if len(spreads) > 1 else [])
    return [{name: feed[name] + level * spreads[name] for name in each} for each in groups for level in _LEVELS]


def _may_be_raw(value: ir.Value, role: Role) -> bool:
    is_signal = role.kind in ("audio", "other") and rank(value) in (2, 3) and not role.is_gate
    if not is_tensor(value, FLOAT) or not (is_signal or role.kind == "image"):
        return False
    moved = [each for node in downstream([value], lambda node: op(node) in MOVEMENT) for each in node.outputs]
    layers = (layer_at(node) for each in (value, *moved) for node in readers(each))
    return any(layer and layer.widths[0] <= MOST_SENSORS and not _feeds_attention(layer.node) for layer in layers)


def _feeds_attention(layer: ir.Node) -> bool:
    """A Softmax ignores a level of its keys, which are hidden states all the same."""
    ends = (each for node in (layer, *downstream(layer.outputs, is_plain)) for each in readers(node.outputs[0]))
    return any(op(node) in HEAVY and not any(map(weight, node.inputs)) for node in ends)


def distance(first: Feed | CannotRunError, second: Feed | CannotRunError, outputs: Iterable[str]) -> float:
    """Between the float tensors of two runs. It is not finite if they cannot be compared."""
    if not isinstance(first, dict) or not isinstance(second, dict):
        return math.inf
    floats = [name for name in outputs if isinstance(first[name], np.ndarray) and first[name].dtype.kind == "f"]
    if any(first[name].shape != getattr(second[name], "shape", None) for name in floats):
        return math.inf
    with np.errstate(all="ignore"):
        return math.hypot(*(np.linalg.norm(first[name].astype(np.float64) - second[name]) for name in floats))
