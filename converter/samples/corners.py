"""Corner cases: inputs that occur in use, but not in random samples. A model gets those that its graph calls for.

The graph does not show all that its original accepts. So a case offers samples in turn, until the original runs one.
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import onnx_ir as ir

from ..analysis.flow import downstream
from ..analysis.indices import SCATTERS
from ..analysis.roles import Role
from ..analysis.tables import extreme_keys
from ..analysis.windows import windows_of
from ..graph.nodes import FLOAT, is_tensor, op, rank, reduced_axes
from ..runtime.cpu import Feed
from ..runtime.traits import weight_bytes
from .generate import Generator, with_keys
from .sizes import Sizes, axis_names, choose_dims, largest_tensor, open_axes

Case = Iterator[list[Feed]]
Axis = str | tuple[str, int]
"""A dynamic axis: its name, or else its input and its place there."""

_ACCUMULATING = ("CumSum", "GRU", "InstanceNormalization", "LSTM", "Loop", "RNN", "Scan", *SCATTERS)
_UPDATES = (32768, 4096)  # In fp16, a sum of equal terms stops growing at 2048 of them.
_PADDED_SOUND = 4 * 16000
_MOST_KEYS, _MOST_AXES, _MOST_WINDOWS = 16, 4, 3
_MOST_ROWS, _TEXT = 4096, 16
_MOST_ELEMENTS = 1 << 25
SMALL_MODEL = 1 << 25  # Bytes of weights. More samples cost such a model next to nothing.
_MOST_READS = 1 << 37  # The bytes of the weights, times the tokens of a long sample.


@dataclass(frozen=True)
class Corners:
    model: ir.Model
    generator: Generator
    usual: Feed
    """A sample that the original runs, of these `sizes`."""
    sizes: Sizes
    fixed: Container[str]
    """The inputs whose contents must stay."""

    def of_contents(self) -> list[Case]:
        return [self._each_key(), self._unknown_key(), self._integers(), self._masks(), self._zero_rows()]

    def of_sizes(self, tried: Sequence[Feed]) -> list[Case]:
        return [
            self._own_sizes(tried),
            self._all_keys(),
            self._spread_indices(),
            self._one_index(),
            self._padded_sound(),
        ]

    @property
    def _is_small(self) -> bool:
        return weight_bytes(self.model) < SMALL_MODEL

    def _inputs(self, test: Callable[[ir.Value, Role], object]) -> dict[str, Role]:
        roles = self.generator.roles.items()
        chosen = {str(value.name): role for value, role in roles if value.name not in self.fixed and test(value, role)}
        return {name: role for name, role in chosen.items() if self.usual[name].size}

    def _with(self, changes: Mapping[str, np.ndarray], feed: Feed | None = None) -> Feed:
        feed = feed or self.usual
        return feed | {name: np.array(each, feed[name].dtype, order="C") for name, each in changes.items()}

    def _each_key(self) -> Case:
        """A sample for each, so that no large result hides the error of a small one."""
        tables = self._inputs(lambda _, role: role.keys)
        count = max((len(keys) for role in tables.values() for keys in role.keys), default=0)
        yield [
            self._with({name: with_keys(self.usual[name], role.keys, place) for name, role in tables.items()})
            for place in range(min(count, _MOST_KEYS if self._is_small else 2))
        ]

    def _all_keys(self) -> Case:
        """Those that are too many for a sample each, in one long sample."""
        tables, free, sizes = self._inputs(lambda _, role: role.keys), self._axes(self.usual), dict[Axis, int]()
        for value, role in ((value, role) for value, role in self.generator.roles.items() if value.name in tables):
            count, axes = max(map(len, role.keys)), [axis for axis in _axes_of(value) if axis and axis in free]
            if axes and count > _MOST_KEYS:
                sizes[axes[-1]] = max(min(count, _MOST_ROWS), sizes.get(axes[-1], 0))
        if sizes and self._is_small:
            yield self._resized(sizes)

    def extreme_rows(self) -> Case:
        """Of the tables that ids or keys pick from: random ones miss a single large row."""
        names, feeds = self._inputs(lambda _, role: role.keys or (role.kind == "ids" and not role.values)), []
        values = (value for value in self.generator.roles if value.name in names)
        tables = {str(value.name): extreme_keys(value, only_outliers=not self._is_small) for value in values}
        count = max((len(keys) for columns in tables.values() for keys in columns), default=0)
        for place in range(min(count, _MOST_KEYS)):
            changes = {name: with_keys(self.usual[name], keys, place) for name, keys in tables.items() if keys}
            for name, ids in changes.items():
                # A text stays one: no model is made for one token over and over.
                if ids.ndim and ids.shape[-1] >= _TEXT and len(set(tables[name])) == 1:
                    changes[name] = np.where(np.arange(ids.shape[-1]) % 4, self.usual[name], ids)
            feeds.append(self._with(changes))
        yield feeds

    def _unknown_key(self) -> Case:
        """For a table's default."""
        if tables := self._inputs(lambda _, role: role.keys):
            unknown = {name: tuple(keys and (_unlisted(keys),) for keys in role.keys) for name, role in tables.items()}
            yield [self._with({name: with_keys(self.usual[name], keys, 0) for name, keys in unknown.items()})]

    def _integers(self) -> Case:
        """Equal terms add up where random ones cancel, and have no variance. One-hot rows hit single weights."""
        rng = np.random.default_rng(0)
        ids = self._inputs(lambda value, role: role.kind == "ids" and rank(value) and _is_accumulated(value))
        numbers = self._inputs(lambda _, role: role.kind == "number" and not role.is_gate and not role.keys)
        rows = {name: self.usual[name] for name in (*ids, *numbers) if self.usual[name].shape[-1] > 1}
        equal = {name: np.broadcast_to(each[..., -1:], each.shape) for name, each in rows.items()}
        one_hot = {name: _some(rows[name].shape, 1, rng) for name in numbers if name in rows}
        yield [self._with(each) for each in (equal, one_hot) if each]

    def _masks(self) -> Case:
        """Rows that keep little, and a last row that keeps nothing. If that row gives NaN, only the first kind."""
        masks = self._inputs(lambda value, role: role.is_gate or (role.kind in ("lengths", "mask") and rank(value)))
        if not masks:
            return
        rng = np.random.default_rng(0)

        def sample(kept: int, *, has_empty_row: bool = False, is_inverted: bool = False) -> Feed:
            changes = {}
            for name, role in masks.items():
                usual = self.usual[name]
                if role.kind == "lengths":
                    mask = np.minimum(usual, kept)
                elif role.is_gate:
                    mask = _some(usual.shape, kept, rng)
                else:
                    mask = np.broadcast_to(np.arange(usual.shape[-1]) < kept, usual.shape).copy()
                if has_empty_row:
                    mask[slice(-1, None) if mask.ndim > 1 or role.kind == "lengths" else ...] = 0
                changes[name] = mask == 0 if role.padding or (is_inverted and role.is_gate) else mask
            return self._with(changes)

        if any(role.is_gate for role in masks.values()):  # Either value may be the one that keeps.
            sides = [(kept, side) for kept in ((2, 3, 5) if self._is_small else (2,)) for side in (False, True)]
            yield [
                *(sample(kept, is_inverted=side) for kept, side in sides),
                *(sample(1, has_empty_row=True, is_inverted=side) for side in (False, True)),
            ]
        elif all(len(self.usual[name]) > 1 for name in masks):
            yield [sample(2, has_empty_row=True)]
            yield [sample(2)]
        else:
            yield [sample(2), sample(2, has_empty_row=True)]

    def _zero_rows(self) -> Case:
        """A short sequence of features is padded with zeros. The layers then give their biases alone."""
        names, changes = self._inputs(lambda value, role: role.kind == "other" and is_tensor(value, FLOAT)), {}
        for value, role in self.generator.roles.items():
            if (name := str(value.name)) in names and not role.is_gate and (axes := open_axes(value, role)):
                changes[name] = _zero_padded(self.usual[name], axes[0])
        if changes:
            yield [self._with(changes)]

    def _padded_sound(self) -> Case:
        """In a batch, a short recording is mostly padding: zeros, which no microphone gives."""
        names, free, sizes = self._inputs(lambda _, role: role.kind == "audio"), self._axes(self.usual), {}
        for value, role in ((value, role) for value, role in self.generator.roles.items() if value.name in names):
            for place, axis in enumerate(_axes_of(value)):
                if axis and axis in free:
                    sizes[axis] = max(free[axis], _PADDED_SOUND) if place in open_axes(value, role) else 1
        for feed in [*(self._resized(sizes) if sizes else ()), self.usual] if names else ():
            sounds = {name: _zero_padded(feed[name], int(np.argmax(feed[name].shape))) for name in names}
            yield [self._with(sounds, feed)]

    def _axes(self, feed: Feed) -> dict[Axis, int]:
        """The size of each dynamic axis that the user left open."""
        axes: dict[Axis, int] = {}
        for value in self.generator.roles:
            sizes = zip(_axes_of(value), feed[str(value.name)].shape, strict=False)
            axes |= {axis: size for axis, size in sizes if axis}
        shapes = self.generator.shapes
        given = {axis for value in self.generator.roles if value.name in shapes for axis in _axes_of(value)}
        return {axis: size for axis, size in axes.items() if axis not in given and axis not in shapes}

    def _resized(self, sizes: Mapping[Axis, int]) -> list[Feed]:
        """One sample, or none if it would be too large."""
        shapes = {}
        for value in self.generator.roles:
            usual, axes = self.usual[str(value.name)].shape, dict(enumerate(_axes_of(value)))
            shapes[value] = [sizes.get(axes.get(place) or "", size) for place, size in enumerate(usual)]
        if largest_tensor(self.model, shapes) > _MOST_ELEMENTS:
            return []
        by_name = {str(value.name): shape for value, shape in shapes.items()}
        return replace(self.generator, shapes=by_name).samples(self.sizes, count=1)

    def _own_sizes(self, tried: Sequence[Feed]) -> Case:
        """For axes that were equal in every sample so far: all at once, and else each alone."""
        runs, alike = [self._axes(each) for each in tried], dict[tuple[int, ...], list[Axis]]()
        for axis in self._axes(self.usual):
            alike.setdefault(tuple(run[axis] for run in runs), []).append(axis)
        usual, sizes = self._axes(self.usual), dict[Axis, int]()
        for axes in alike.values():
            for place, axis in enumerate(axes[1:], start=1):
                # In steps that keep it a multiple of the strides.
                sizes[axis] = usual[axis] + place * max(min(usual[axis] // 2, 32), 1)
        if sizes:
            yield self._resized(sizes)
        if len(sizes) > 1:
            yield [feed for axis in list(sizes)[-_MOST_AXES:] for feed in self._resized({axis: sizes[axis]})]

    def _scatter_axes(self) -> tuple[list[str], list[Axis]]:
        """The inputs that hold a scatter's indices, and their dynamic axes."""
        names, free = self._inputs(lambda _, role: role.is_scatter_index), self._axes(self.usual)
        values = (value for value in self.generator.roles if value.name in names)
        return list(names), [axis for value in values for axis in _axes_of(value) if axis and axis in free]

    def _spread_indices(self) -> Case:
        """The usual samples hold nothing above 1 there, where the largest index is not known."""
        names = [name for name in self._scatter_axes()[0] if self.usual[name].max() <= 1]
        rng = np.random.default_rng(0)
        for feed in [*self._resized(dict.fromkeys(self._axes(self.usual), 32)), self.usual] if names else ():
            for rows in (32, 2):
                yield [self._with({name: rng.integers(0, rows, feed[name].shape) for name in names}, feed)]

    def _one_index(self) -> Case:
        """In a list of pairs, such as a graph's edges, each end in turn: a node that sends all to itself is no use."""
        names, axes = self._scatter_axes()
        if not names:
            return
        counts = (each for each in _UPDATES if axes and each * weight_bytes(self.model) <= _MOST_READS)
        for feed in chain((feed for count in counts for feed in self._resized({axes[-1]: count})), [self.usual]):
            ends = ({name: _zero_at(feed[name], end) for name in names} for end in (0, 1))
            yield [self._with(each, feed) for each in ends][: 1 + any(_is_pairs(feed[name]) for name in names)]

    def past_windows(self, tried: Sequence[Feed], make: Callable[[Sizes], list[Feed]]) -> Case:
        """Longer than the longest window that can be afforded. `make` gives the samples of some sizes."""
        roles = self.generator.roles
        lengths = [
            feed[str(value.name)].shape[axis]
            for value, role in roles.items()
            if role.kind not in ("audio", "image") and (role.kind in ("cache", "mask") or (rank(value) or 0) < 4)
            for axis in open_axes(value, role)
            for feed in tried
        ]
        if not lengths:
            return
        windows = windows_of(self.model, (value for value, role in roles.items() if role.kind == "positions"))
        longer = [each + each // 8 + 3 for each in windows if each + 2 >= max(lengths)]
        for length in [each for each in longer if each * weight_bytes(self.model) <= _MOST_READS][:_MOST_WINDOWS]:
            sizes = self.sizes._replace(batch=1, tokens=length, signal=length)
            dims = choose_dims(roles, self.generator.shapes, sizes)[0]
            if any(length in each for each in dims.values()) and largest_tensor(self.model, dims) <= _MOST_ELEMENTS:
                yield make(sizes)


def _axes_of(value: ir.Value) -> list[Axis | None]:
    """None for a static axis."""
    axes = enumerate(zip(value.shape or (), axis_names(value), strict=True))
    return [None if isinstance(dim, int) and dim >= 0 else name or (str(value.name), at) for at, (dim, name) in axes]


def _some(shape: tuple[int, ...], count: int, rng: np.random.Generator) -> np.ndarray:
    """True at this many random places of each row."""
    return rng.random(shape).argsort(-1) < count


def _zero_padded(contents: np.ndarray, axis: int) -> np.ndarray:
    """A copy with zeros past the first quarter of the axis."""
    padded = contents.copy()
    np.moveaxis(padded, axis, 0)[contents.shape[axis] // 4 :] = 0
    return padded


def _is_pairs(indices: np.ndarray) -> bool:
    return indices.ndim == 2 and 2 in indices.shape


def _zero_at(indices: np.ndarray, end: int) -> np.ndarray:
    """Zeros at this end of each pair, or everywhere if they are no pairs."""
    if not _is_pairs(indices):
        return np.zeros_like(indices)
    return indices * np.expand_dims(np.arange(2) != end, 1 - indices.shape.index(2))


def _unlisted(keys: Sequence[str | float]) -> str | float:
    """A number is one that every type holds."""
    if isinstance(keys[0], str):
        return max(map(str, keys)) + "0"
    return min(set(range(128)).difference(keys), default=0)


def _is_accumulated(value: ir.Value) -> bool:
    """Whether some node sums or steps over its entries. A sum over the last axis is one over features."""

    def is_over_features(node: ir.Node) -> bool:
        axes, last = reduced_axes(node), (rank(node.inputs[0]) or 0) - 1
        return axes is not None and set(np.ravel(axes).tolist()) <= {-1, last} and last > 1

    nodes = downstream([value])
    reductions = (node for node in nodes if op(node).startswith("Reduce"))
    return any(op(node) in _ACCUMULATING for node in nodes) or not all(map(is_over_features, reductions))
