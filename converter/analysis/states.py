"""The state of a streaming model: an input that comes out again, updated, for the caller to feed back."""

import heapq
from collections.abc import Iterator, Mapping
from itertools import count
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.nodes import FLOAT, SHAPE_READERS, array, is_tensor, op, operands, size
from ..ops import HEAVY, MOVEMENT, NORMS, RECURRENT
from .flow import Owners, downstream, is_scanned, sources, upstream
from .roles import Role

_RESULT_OF_STATE = {5: 1, 6: 2}  # By the input of a recurrent op.
_MEDIA = ("audio", "image")
_MOST_LAYERS = 3  # An update is shallow. A deep path belongs to a model whose output merely has its input's shape.


class _Path(NamedTuple):
    layers: int = 0
    nodes: int = 0
    is_gated: bool = False


def states_of(
    model: ir.Model, roles: Mapping[ir.Value, Role], shapes: Mapping[str, tuple[int, ...]]
) -> dict[ir.Value, ir.Value]:
    """Each state's input and its output. `shapes` has those of the inputs and outputs in one run.

    1. The output has the input's shape, and is made from it and from the step's own data. The shortest paths win.
    2. A gate, a recurrent op, a transition matrix or the sum inside a Gemm carries it over. Or else the model has
       another result, and no Softmax is on the way: a block of a transformer has one.
    3. What looks like a picture or a sound is more likely a frame. If layers work on it on the way, it takes both
       a gate and another result.
    """
    data = [value for value, role in roles.items() if is_step_data(value, role)]
    if len(data) < 2:
        return {}
    owners, outputs = Owners(model), list(model.graph.outputs)
    found = [
        (path, -place, outputs.index(result), value)
        for place, value in enumerate(data)
        if roles[value].kind in ("other", *_MEDIA) and is_tensor(value, FLOAT)
        for result, path in _paths(value, owners)
        if result in outputs and shapes.get(str(result.name), ()) == shapes.get(str(value.name))
    ]
    pairs: dict[ir.Value, ir.Value] = {}
    gated, media = set(), [value for value in data if roles[value].kind in _MEDIA]
    for path, _, index, value in sorted(found, key=lambda each: each[:3]):
        is_free = value not in pairs and outputs[index] not in pairs.values()
        is_frame = value in media and _is_worked_on(value, outputs[index]) and not (path.is_gated and len(outputs) > 1)
        if is_free and not is_frame and (path.is_gated or not _attends(value, outputs[index])):
            pairs[value] = outputs[index]
            gated |= {value} if path.is_gated else set()
    # A frame may come out in its own shape, as from a denoiser.
    if all(value in pairs for value in media):
        for frame in [value for value in media if _is_worked_on(value, pairs[value])][:1]:
            del pairs[frame]
    if len(pairs) == len(data):
        del pairs[(media or data)[0]]
    fresh = {node for value in data if value not in pairs for node in downstream([value])}
    has_other_result = len(pairs) < len(outputs)
    return {
        value: result
        for value, result in pairs.items()
        if (value in gated or has_other_result) and not fresh.isdisjoint(upstream([result], lambda _: True, sources))
    }


def is_step_data(value: ir.Value, role: Role) -> bool:
    """Whether it is new in each step, unlike a setting or a mask."""
    is_data = role.kind in ("audio", "ids", "image", "number", "other") and not role.values and not role.is_gate
    return is_data and value.dtype != ir.DataType.BOOL and (size(value) != 1 or len(value.shape or ()) > 1)


def _paths(start: ir.Value, owners: Owners) -> Iterator[tuple[ir.Value, _Path]]:
    """Each value that is a few layers away, with the shortest path to it."""
    order, seen = count(1), set()
    queue = [(_Path(), 0, start)]
    while queue:
        path, _, value = heapq.heappop(queue)
        if value in seen or path.layers > _MOST_LAYERS:
            continue
        seen.add(value)
        yield value, path
        steps = [(result, path) for result in owners.returned_as(value)]
        for node, index in (use for use in value.uses() if op(use.node) not in SHAPE_READERS and not is_scanned(*use)):
            for place, result in enumerate(node.outputs):
                is_carried = op(node) in RECURRENT and _RESULT_OF_STATE.get(index) == place
                is_carried |= op(node) == "Scan" and index == place
                is_carried |= not path.layers and (_is_transition(node) or (op(node) == "Gemm" and index == 2))
                layers = path.layers + (op(node) in HEAVY | NORMS and not is_carried)
                is_gated = not layers and (path.is_gated or is_carried or _is_gate(node, value))
                steps.append((result, _Path(layers, path.nodes + 1, is_gated)))
        for result, longer in steps:
            heapq.heappush(queue, (longer, next(order), result))


def _is_gate(node: ir.Node, state: ir.Value) -> bool:
    """Whether it multiplies the state by a factor between 0 and 1."""
    factors = [each for each in operands(node) if each is not state] if op(node) == "Mul" else []
    if factors and (decay := array(factors[0])) is not None:
        return bool(((decay > 0.5) & (decay < 1)).any())
    makers = upstream(factors, lambda each: op(each) in MOVEMENT | {"Exp", "HardSigmoid", "Sigmoid", "Sub"})
    return not {"Exp", "HardSigmoid", "Sigmoid"}.isdisjoint(map(op, makers))


def _is_transition(node: ir.Node) -> bool:
    """Whether it multiplies by a matrix that can be applied over and over: little fades, and nothing grows."""
    for matrix in map(array, node.inputs[:2]) if op(node) in ("Gemm", "MatMul") else ():
        if matrix is not None and matrix.ndim == 2 and 0 < len(matrix) == len(matrix.T) and np.isfinite(matrix).all():
            exact = matrix.astype(np.float64)
            # A random layer has eigenvalues of up to about 1 as well, but it stretches some vectors twofold.
            return bool(np.linalg.norm(exact, 2) < 1.25 and 0.98 < np.abs(np.linalg.eigvals(exact)).max() < 1.00001)
    return False


def _between(value: ir.Value, result: ir.Value) -> set[str]:
    """The ops on the way."""
    return set(map(op, downstream([value]).keys() & upstream([result], lambda _: True, sources).keys()))


def _attends(value: ir.Value, result: ir.Value) -> bool:
    return any(name == "Softmax" or "Attention" in name for name in _between(value, result))


def _is_worked_on(value: ir.Value, result: ir.Value) -> bool:
    return not _between(value, result).isdisjoint(HEAVY)
