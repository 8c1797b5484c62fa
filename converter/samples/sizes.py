"""The shapes of generated samples."""

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.flow import downstream
from ..analysis.roles import Role
from ..analysis.shapes import Shapes, product
from ..errors import InputError
from ..runtime.memory import available_memory

SampleShapes = Mapping[str, int | Sequence[int]]

_ALWAYS_FITS = 1 << 24
_MOST_ELEMENTS = 1 << 24


class Sizes(NamedTuple):
    """Sizes for dynamic axes."""

    batch: int
    tokens: int
    signal: int
    pixels: int
    audio: int
    steps: int
    past: int | None = None
    """The length of a cache, if it is not that of the tokens."""
    latent: int | None = None
    """The side of a latent image, if it is not to follow from `pixels`."""
    named: Mapping[str, int] | None = None
    """By the name of an axis. They win over the others."""


# Tried in turn until the model accepts one, and gives values that say something. Each is a pair: the second is for one
# more sample, so that nothing is right at one size only.
SIZES = (
    (Sizes(2, 32, 64, 64, 16000, 1000), Sizes(1, 21, 37, 160, 24037, 7)),
    (Sizes(1, 32, 16000, 224, 48000, 20), Sizes(2, 8, 128, 256, 512, 3)),
    (Sizes(1, 8, 3000, 256, 576, 5), Sizes(1, 16, 256, 512, 288, 2)),
)
_ONES = (Sizes(1, 1, 1, 1, 1, 1), Sizes(1, 2, 2, 2, 2, 1))
# The first axis may be the items that a TopK picks from.
_MANY_ROWS = (Sizes(128, 8, 16, 32, 512, 5), Sizes(1031, 4, 8, 16, 256, 2))


def unknown_name(flag: str, name: str, what: str, known: Sequence[str]) -> InputError:
    choices = difflib.get_close_matches(name, known, n=1) or sorted(known)
    return InputError(f"{flag}: no {what} is called {name!r}; try {', '.join(choices)}")


def check_shapes(model: ir.Model, shapes: SampleShapes) -> None:
    inputs = {str(value.name): value for value in model.graph.inputs}
    axes = {name for value in inputs.values() for name in axis_names(value) if name}
    for name, given in shapes.items():
        if name not in inputs and name not in axes:
            raise unknown_name("--shape", name, "input or dynamic axis", [*{*inputs, *axes}])
        wanted = [int(each) for each in np.ravel(given)]
        declared = list(inputs[name].shape or wanted) if name in inputs else [None]
        if len(wanted) != len(declared) or any(
            isinstance(a, int) and 0 <= a != b for a, b in zip(declared, wanted, strict=True)
        ):
            form = "x".join(str(dim) for dim in declared) if name in inputs else "one number"
            raise InputError(f"--shape: {name!r} cannot be {'x'.join(map(str, wanted))}; give {form}")


def symbol(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) or dim.value in (None, "", "?") else str(dim.value)


def axis_names(value: ir.Value) -> list[str | None]:
    return [symbol(dim) for dim in value.shape or ()]


def fixed_size(value: ir.Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape else None
    return size if isinstance(size, int) and size > 0 else None


def open_axes(value: ir.Value, role: Role) -> list[int]:
    """The dynamic axes along which an input gets longer: not its batch, nor its colours."""
    return [
        axis
        for axis, dim in enumerate(value.shape or ())
        if not (isinstance(dim, int) and dim >= 0)
        and not is_batch(value, role, axis)
        and not (role.kind == "image" and axis == role.channel_axis)
    ]


def is_batch(value: ir.Value, role: Role, axis: int) -> bool:
    declared = list(value.shape or ())
    name = (symbol(declared[axis]) or "").lower()
    has_none = (role.kind, len(declared)) in (("audio", 1), ("image", 3))
    # In a recurrent state, the layers come first.
    is_state = (axis, len(declared), name) == (1, 3, "") and declared[0] != 1 and isinstance(declared[0], int)
    is_first = axis == 0 and role.has_batch and "seq" not in name
    return "batch" in name or (not has_none and (is_state or is_first))


def choose_dims(
    roles: Mapping[ir.Value, Role], shapes: SampleShapes, sizes: Sizes
) -> tuple[dict[ir.Value, list[int]], int]:
    """Each input's shape, and the length of the cache. Axes with one name get one size."""
    names = {value.name for value in roles}
    known = {name: int(np.ravel(size)[0]) for name, size in shapes.items() if name not in names}
    known |= sizes.named or {}
    given = {value: list(map(int, np.ravel(shapes[str(value.name)]))) for value in roles if value.name in shapes}
    for value, shape in given.items():
        known |= {name: size for name, size in zip(axis_names(value), shape, strict=False) if name}
    dims: dict[ir.Value, list[int]] = {}
    past = new = 0
    # Masks come last: with a cache, they cover both the past and the new tokens.
    for value, role in sorted(roles.items(), key=lambda item: item[1].kind == "mask"):
        declared, shape = list(value.shape or ()), []
        for axis, dim in enumerate(declared):
            name, size = symbol(dim) or "", _usual_size(value, role, axis, sizes)
            if role.kind == "mask" and past and axis == len(declared) - 1:
                size = past + new
            if isinstance(dim, int) and dim >= 0:
                size = dim
            shape.append(known.setdefault(name, size) if name else size)
        dims[value] = given.get(value, shape)
        if role.kind == "cache" and not past and len(shape) > 2:
            past = dims[value][-2]
        if role.kind in ("ids", "other") and not new and len(shape) > 1:
            new = dims[value][1]
    return {value: dims[value] for value in roles}, past


def affordable(model: ir.Model, roles: Mapping[ir.Value, Role], shapes: SampleShapes, sizes: Sizes) -> Sizes:
    """Smaller ones, while a tensor would be large. That takes two open axes, as for attention among pixels."""
    if not any(len(open_axes(value, role)) > 1 for value, role in roles.items() if role.kind not in ("cache", "mask")):
        return sizes
    while largest_tensor(model, dims := choose_dims(roles, shapes, sizes)[0]) > _MOST_ELEMENTS:
        pixels = max(sizes.pixels * 3 // 4 // 32 * 32, min(sizes.pixels, 32))
        smaller = sizes._replace(pixels=pixels, tokens=max(sizes.tokens // 2, 1), signal=max(sizes.signal // 2, 1))
        if choose_dims(roles, shapes, smaller)[0] == dims:
            break
        sizes = smaller
    return sizes


def last_resorts(
    model: ir.Model, roles: Mapping[ir.Value, Role], shapes: SampleShapes
) -> Iterator[tuple[Sizes, Sizes]]:
    """For a model that takes none of the usual sizes."""
    yield _ONES
    if all(largest_tensor(model, choose_dims(roles, shapes, each)[0]) <= _MOST_ELEMENTS for each in _MANY_ROWS):
        yield _MANY_ROWS


def largest_tensor(model: ir.Model, dims: Mapping[ir.Value, Sequence[int]]) -> int:
    """Of the inputs, and what is made from them at a size that follows from theirs."""
    model, by_name = model.clone(), {value.name: shape for value, shape in dims.items()}
    for value in (each for each in model.graph.inputs if each.name in by_name):
        value.shape = ir.Shape(by_name[value.name])
    shapes = Shapes(model)
    made = (value for node in downstream(model.graph.inputs, lambda _: True) for value in node.outputs)
    found = [*dims.values(), *(shapes[value] or () for value in made)]
    return max((size for each in found if isinstance(size := product(each), int)), default=0)


def require_room(value: ir.Value, dims: Sequence[int]) -> None:
    count = math.prod(max(size, 1) for size in dims)
    if count > _ALWAYS_FITS and count * (value.dtype or ir.DataType.FLOAT).numpy().itemsize > available_memory():
        raise InputError(
            f"a sample of {'x'.join(map(str, dims)):.100} for input {value.name!r} does not fit in memory; "
            "give smaller sizes with --shape, or convert with --no-check"
        )


def _usual_size(value: ir.Value, role: Role, axis: int, sizes: Sizes) -> int:
    declared = list(value.shape or ())
    is_signal = role.kind == "other" and value.dtype is not None and value.dtype.is_floating_point()
    if is_batch(value, role, axis):
        return sizes.batch
    if role.kind == "image":
        return 3 if axis == role.channel_axis else sizes.pixels
    if role.kind == "audio":
        return sizes.audio
    if role.kind == "cache" and sizes.past is not None:
        return sizes.past
    if is_signal and len(declared) > 3:
        if isinstance(declared[1], int) and declared[1] > 3:
            # A latent. Attention over it grows with the square of its pixels.
            return sizes.latent or max(sizes.pixels // 32 * 8, 1)
        return 3 if axis == 1 and "chan" in (symbol(declared[axis]) or "").lower() else sizes.pixels
    return sizes.signal if is_signal else sizes.tokens
