"""Valid inputs of any size, for a warm-up and for the proof that padding changes nothing."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..graph.roles import Role, roles_of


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
        for value in self.roles:
            shape = []
            for axis, (dim, name) in enumerate(zip(value.shape or (), axis_names(value), strict=True)):
                usual = other if axis else first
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
