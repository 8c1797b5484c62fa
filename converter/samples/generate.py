"""Seeded inputs that make sense: for the check, `run` and `bench` with no data, a warm-up and the padding proof."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..analysis.decoder import decoder_of
from ..analysis.flow import downstream, is_plain
from ..analysis.indices import Bound
from ..analysis.roles import Role, roles_of
from ..analysis.tables import Keys
from ..errors import CannotRunError, InputError
from ..graph.nodes import array, op
from ..runtime.cpu import Feed
from ..runtime.traits import weight_bytes
from . import signals
from .features import Spread
from .sizes import SIZES, SampleShapes, Sizes, check_shapes, choose_dims, open_axes, require_room, unknown_name

InputRanges = Mapping[str, tuple[float, float]]

_MOST = 16
_STEP_BYTES = 4 << 30
_SMALL = 1 << 18
_LEAST_AUDIO, _LEAST_PIXELS = 16000, 64  # A shorter one has no whole frame, or does not outlast the strides.


def check_ranges(model: ir.Model, ranges: InputRanges) -> None:
    inputs = {str(value.name): value for value in model.graph.inputs if not value.is_initializer()}
    for name, ends in ranges.items():
        if name not in inputs:
            raise unknown_name("--range", name, "input", list(inputs))
        if np.shape(ends) != (2,) or not -math.inf < ends[0] <= ends[1] < math.inf:
            raise InputError(f"--range: {name!r} cannot be {ends}; give two finite numbers, the lower first")
        dtype = inputs[name].dtype
        is_number = dtype is not None and (dtype.is_integer() or dtype.is_floating_point())
        if dtype is None or not is_number or not float(dtype.min) <= ends[0] <= ends[1] <= float(dtype.max):
            raise InputError(f"--range: {name!r} is {dtype}, which cannot hold {ends[0]:g}:{ends[1]:g}; give another")


def most_steps(model: ir.Model) -> int:
    """How many steps of a loop the check can afford: each may read all the weights."""
    return max(16, _STEP_BYTES // max(weight_bytes(model), 1))


def generate_samples(
    model: ir.Model, shapes: SampleShapes, sizes: Sizes = SIZES[0][0], ranges: InputRanges | None = None
) -> list[Feed]:
    check_shapes(model, shapes)
    return Generator(roles_of(model), shapes, ranges or {}).samples(sizes)


@dataclass(frozen=True)
class Generator:
    roles: Mapping[ir.Value, Role]
    shapes: SampleShapes
    ranges: InputRanges
    most_steps: int = 1000
    is_bland: bool = False
    """With no padding and no special token, and with noise for a picture or a sound, which has no blank stretch."""
    spreads: Mapping[str, Spread] = field(default_factory=dict)
    """Of the inputs that hold raw features."""

    def samples(self, sizes: Sizes, first: int = 0, count: int | None = None) -> list[Feed]:
        """Samples differ by their number. By default there are enough to give each input each of its values."""
        for value, role in self.roles.items():
            if not isinstance(value.type, ir.TensorType):
                raise CannotRunError(f"no sample can be made up for input {value.name!r}, which is no tensor")
            if value.dtype == ir.DataType.STRING and not role.keys and _is_interpreted(value):
                raise CannotRunError(f"no sample can be made up for input {value.name!r}: no table lists its strings")
            if value.shape is None and value.name not in self.shapes:
                raise CannotRunError(f"input {value.name!r} has no declared shape; give one with --shape")
        dims, past = choose_dims(self.roles, self.shapes, sizes)
        for value, shape in dims.items():
            require_room(value, shape)
        lengths = (
            shape[next(iter(open_axes(value, self.roles[value])), 1)]
            for value, shape in dims.items()
            if len(shape) > 1 and self.roles[value].kind != "cache"
        )
        steps, by_name = min(sizes.steps, self.most_steps), {str(value.name): shape for value, shape in dims.items()}
        maker = _Maker(np.random.default_rng(first), past, next(lengths, 1), steps, self.is_bland, by_name)
        flags = [value for value in self.roles if value.dtype == ir.DataType.BOOL and math.prod(dims[value]) == 1]
        # A small model gets one more, so that an output of one number is judged fairly.
        is_small = sum(map(math.prod, dims.values())) < _SMALL and all(
            each.kind != "mask" for each in self.roles.values()
        )
        needed = max([2 + is_small, 2 ** len(flags), *(len(each.values) for each in self.roles.values())])
        samples = []
        for number in range(first, first + (count or min(needed, _MOST))):
            sample = {}
            for value in self.roles:
                if value in flags:
                    bit = flags.index(value) % 3  # Each flag follows one bit of the sample's number.
                    contents = np.full(dims[value], (number >> bit) & 1 == 0)
                else:
                    contents = self._contents(maker, value, dims[value], number)
                assert value.dtype is not None
                sample[str(value.name)] = np.array(contents, value.dtype.numpy(), order="C")
            samples.append(sample)
        return samples

    def _contents(self, maker: "_Maker", value: ir.Value, shape: list[int], number: int) -> np.ndarray:
        role, ends = self.roles[value], self.ranges.get(str(value.name))
        if value.dtype == ir.DataType.STRING:
            contents = np.full(shape, "", object)
        elif ends is None and (spread := self.spreads.get(str(value.name))):
            contents = spread.mean + spread.deviation * maker.rng.standard_normal(shape)
        else:
            contents = maker.fill(value, role, shape, number, ends)
        # A float that is looked up may be used as a number too, so every other sample leaves it one.
        if ends is not None or not role.keys or (number % 2 and value.dtype == ir.DataType.FLOAT):
            return contents
        # Later samples go on down each list of keys. Columns whose lists are alike start at different keys.
        rows = math.prod(shape) // len(role.keys)
        return with_keys(contents, role.keys, (number * rows + np.arange(rows))[:, None] + np.arange(len(role.keys)))


def with_keys(contents: np.ndarray, keys: Keys, places: np.ndarray | int) -> np.ndarray:
    """A copy in which each column that has keys holds those at these places of its list, in a cycle."""
    table = np.array(contents, object).reshape(-1, len(keys))
    for column, listed in enumerate(keys):
        if listed:
            chosen = np.broadcast_to(places, table.shape)[:, column] % len(listed)
            table[:, column] = np.array(listed, object)[chosen]
    return table.reshape(np.shape(contents))


def _is_interpreted(text: ir.Value) -> bool:
    """If not, the strings are only handed on, as a record's name is."""
    return any(each.dtype != ir.DataType.STRING for node in downstream([text]) for each in node.outputs)


@dataclass(frozen=True)
class _Maker:
    rng: np.random.Generator
    past: int
    length: int
    steps: int
    is_bland: bool
    shapes: Mapping[str, list[int]]

    def fill(
        self, value: ir.Value, role: Role, shape: list[int], number: int, ends: tuple[float, float] | None
    ) -> np.ndarray:
        assert value.dtype is not None
        rng, is_float, count = self.rng, value.dtype.is_floating_point(), math.prod(shape)
        if role.kind == "image" and not self.is_bland:
            low, high = ends or _pixel_range(value, number)
            return low + (high - low) * self._pictures(shape, role.channel_axis, number)
        if role.kind == "audio" and not self.is_bland:
            low, high = ends or ((-1, 1) if is_float else (-32767, 32767))
            return (high + low) / 2 + (high - low) / 2 * (0.9, 0.3, 0.02)[number % 3] * self._sounds(shape, number)
        if ends is not None:
            contents = rng.uniform(*ends, shape).reshape(-1)
            # Both ends are tried: in one sample if there is room, else in turn.
            contents[:2] = [ends[1], ends[0]] if count > 1 else ends[1 - number % 2]
            return contents.reshape(shape) if is_float else contents.reshape(shape).round()
        if role.values:
            return np.resize(np.roll(role.values, -number), shape)
        if role.bounds:
            return self._indices(role.bounds, shape)
        match role.kind:
            case "ids":
                return rng.integers(0, role.rows, shape) if self.is_bland else _ids(role.rows, shape, rng)
            case "positions" if shape:
                positions = np.arange(shape[-1]) + self.past
                return np.broadcast_to(positions % role.rows if role.rows else positions, shape)
            case "mask":  # Padded on the right and on the left in turn.
                mask = np.full(shape, 1 - role.padding)
                if not self.is_bland and (padded := shape[-1] // 4):
                    mask[-1:, ..., slice(padded) if number % 2 else slice(-padded, None)] = role.padding
                return mask
            case "lengths":
                lengths = np.full(shape, self.length)
                if not self.is_bland and number % 2:
                    lengths[1:] -= self.length // 4
                return lengths
            case "steps":
                return np.full(shape, max(self.steps // (1, 10, 50)[number % 3] if self.steps > 20 else self.steps, 1))
            case "time":
                return rng.uniform(0, 999 if number % 2 == 0 or not is_float else 1, shape)
            case "number" if value.dtype.bitwidth > 8:
                return rng.integers(1, 100, shape)
        if value.dtype.bitwidth == 8 and value.dtype.is_integer():
            return rng.integers(int(value.dtype.min), int(value.dtype.max) + 1, shape)
        if value.dtype == ir.DataType.BOOL:
            return rng.random(shape) < (0.75, 0.25, 1)[number % 3]
        if not is_float:
            return np.ones(shape)
        # A handful of numbers is more likely a temperature or a rate than data.
        return rng.uniform(0.5, 1, shape) if len(shape) < 2 and count <= 3 else rng.standard_normal(shape)

    def _indices(self, bounds: tuple[Bound, ...], shape: list[int]) -> np.ndarray:
        """An axis of unknown length is taken to have two entries."""
        lengths = []
        for bound in bounds:
            if isinstance(bound, tuple):
                name, axis = bound
                lengths.append(self.shapes[name][axis] if name in self.shapes else 2)
            else:
                lengths.append(2 if bound is None else bound)
        return self.rng.integers(0, max(min(lengths), 1), shape)

    def _pictures(self, shape: list[int], channel_axis: int, number: int) -> np.ndarray:
        *batch, height, width = (size for axis, size in enumerate(shape) if axis != channel_axis)
        pictures = [
            signals.picture(height, width, shape[channel_axis], self.rng, is_page=(number + row) % 2 == 1)
            for row in range(math.prod(batch))
        ]
        return np.moveaxis(np.reshape(pictures, (*batch, shape[channel_axis], height, width)), -3, channel_axis)

    def _sounds(self, shape: list[int], number: int) -> np.ndarray:
        length = next((size for size in reversed(shape) if size != 1), 1)
        rows = range(math.prod(shape) // max(length, 1))
        return np.reshape([signals.sound(length, self.rng, is_music=(number + row) % 2 == 1) for row in rows], shape)


def _pixel_range(value: ir.Value, number: int) -> tuple[float, float]:
    """Bytes, if the graph brings them down itself. Otherwise each usual way to scale pixels in turn."""
    for node in downstream([value], is_plain):
        constants = [array(each, limit=4) for each in node.inputs[1:]] if op(node) in ("Div", "Mul", "Sub") else []
        sizes = [float(np.abs(each).max()) for each in constants if each is not None and each.size]
        if op(node) == "Mul" and any(50 <= size <= 256 for size in sizes):  # It brings them up to bytes.
            break
        if any(50 <= (1 / size if op(node) == "Mul" else size) <= 256 for size in sizes if size):
            return 0, 255
    return (0, 255) if value.dtype == ir.DataType.UINT8 else ((-2.1, 2.6), (0, 1), (-1, 1), (0, 1))[number % 4]


def _ids(rows: int, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    """The largest activations come with special tokens and punctuation, which vocabularies keep at their ends."""
    anywhere = rng.integers(0, rows, shape)
    near_start = (np.float64(rows + 1) ** rng.random(shape)).astype(np.int64) - 1
    ids = np.where(rng.random(shape) < 0.6, near_start, anywhere).reshape(-1)
    special = np.array([0, 1, 2, 3, -1]) % rows
    places = rng.permutation(ids.size)[: min(len(special), ids.size // 4)]
    ids[places] = special[: len(places)]
    return ids.reshape(shape)


def usual_sample(model: ir.Model, shapes: SampleShapes) -> Feed:
    """For a decoder with a mask, one token on a past and no padding, which every form of cache takes."""
    decoder = decoder_of(model, roles_of(model))
    if decoder is None or decoder.mask is None:
        return generate_samples(model, shapes)[0]
    sample = generate_samples(model, shapes, SIZES[0][0]._replace(tokens=1, signal=1, past=SIZES[0][0].tokens))[0]
    real = np.ones(sample[str(decoder.mask.name)].shape, bool)
    return sample | decoder.derived(real, sample[str(decoder.tokens[0].name)].shape[1])


def synthetic_request(
    roles: Mapping[ir.Value, Role], named: Mapping[str, int], batch: int = 1, other: int = 1, seed: int = 0
) -> Feed:
    """A Session's own input, of any size. A dynamic axis that is not `named` and is no batch gets `other`."""
    for value in roles:
        if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING or value.shape is None:
            raise InputError(
                f"input {value.name!r} is no tensor of numbers with a declared shape, so none can be made up: "
                "give warm_up a request"
            )
    pixels = max(other, _LEAST_PIXELS) if any(role.kind == "image" for role in roles.values()) else other
    sizes = Sizes(batch, other, other, pixels, max(other, _LEAST_AUDIO), steps=1, latent=other, named=named)
    return Generator(roles, {}, {}, is_bland=True).samples(sizes, seed, count=1)[0]
