"""Valid inputs of any size, for a warm-up and for the proof that padding changes nothing."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ..analysis.flow import downstream, is_plain
from ..analysis.roles import Role, roles_of
from ..errors import InputError
from ..graph.nodes import array, op

LEAST_SIZES = {"audio": 16000, "image": 64}  # A shorter one has no whole frame, or does not outlast the strides.
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MOST_LANDMARKS = 16


def axis_names(value: ir.Value) -> list[str | None]:
    return [None if isinstance(dim, int) or dim.value in ("", "?") else dim.value for dim in value.shape or ()]


class StandIns:
    def __init__(self, model: ir.Model) -> None:
        """The model is a normalised one."""
        self.roles = roles_of(model)
        for value in self.roles:
            if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING or value.shape is None:
                raise InputError(
                    f"input {value.name!r} is no tensor of numbers with a declared shape, so none can be made up: "
                    "leave out buckets, and give warm_up a request"
                )

    def feed(self, sizes: Mapping[str, int], first: int = 1, other: int = 1, seed: int = 0) -> dict[str, np.ndarray]:
        """A dynamic axis that `sizes` does not name gets `first` if it is an input's first, and else `other`."""
        known, shapes = dict(sizes), {}
        for value, role in self.roles.items():
            shape = []
            for axis, (dim, name) in enumerate(zip(value.shape or (), axis_names(value), strict=True)):
                usual = other if axis else first
                if _is_extent(value, role, axis):
                    usual = max(other, LEAST_SIZES[role.kind])
                shape.append(dim if isinstance(dim, int) else known.setdefault(name, usual) if name else usual)
            shapes[value] = shape
        length, rng = next((each[1] for each in shapes.values() if len(each) > 1), 1), np.random.default_rng(seed)
        return {
            str(value.name): np.array(
                _contents(value, role, shapes[value], length, rng), value.dtype.numpy(), order="C"
            )
            for value, role in self.roles.items()
            if value.dtype is not None
        }


def landmarks(value: ir.Value, role: Role) -> list[float]:
    """Values that the graph looks out for in an input, and that chance would miss: an end token, or a threshold."""
    assert value.dtype is not None
    found: list[float] = []
    for node in (each for each in downstream([value], is_plain) if op(each) in _COMPARISONS):
        constants = (each for each in (array(v, _MOST_LANDMARKS) for v in node.inputs) if each is not None)
        for number in (float(each) for constant in constants if constant.dtype.kind != "O" for each in constant.flat):
            step = 1 + abs(number) * value.dtype.is_floating_point()
            found += [number] if op(node) == "Equal" else [number + step, number - step, number]
    if value.dtype == ir.DataType.BOOL:
        return []
    low, high = (0, role.rows - 1) if role.rows else (value.dtype.min, value.dtype.max)
    return [each for each in dict.fromkeys(found) if low <= each <= min(high, 2**62)][:_MOST_LANDMARKS]


def _is_extent(value: ir.Value, role: Role, axis: int) -> bool:
    """Whether a sound or an image grows along this axis."""
    rank = len(value.shape or ())
    if role.kind == "image":
        return axis >= rank - 3 and axis != role.channel_axis
    return role.kind == "audio" and axis == max(each for each in range(rank) if (value.shape or ())[each] != 1)


def _contents(value: ir.Value, role: Role, shape: list[int], length: int, rng: np.random.Generator) -> np.ndarray:
    assert value.dtype is not None
    if role.values:
        return rng.choice(role.values, shape)
    match role.kind:
        case "ids":
            return rng.integers(0, role.rows, shape)
        case "positions" if shape:
            return np.broadcast_to(np.arange(shape[-1]) % (role.rows or shape[-1]), shape)
        case "mask":
            return np.full(shape, 1 - role.padding)
        case "lengths":
            return np.full(shape, length)
    if value.dtype.is_floating_point():
        return rng.standard_normal(shape) if len(shape) > 1 else rng.uniform(0.5, 1, shape)
    if value.dtype == ir.DataType.BOOL:
        return rng.random(shape) < 0.5
    return rng.integers(1, 100, shape) if value.dtype.bitwidth == 8 or role.kind == "number" else np.ones(shape)
