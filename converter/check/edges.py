"""How far beyond the samples a result holds: the same samples are run at another size, and with larger values."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from ..analysis.flow import float_sources, sources, upstream
from ..analysis.roles import Role
from ..graph.nodes import FLOAT, SHAPE_READERS, is_tensor, op, operands, rank, size, walk, weight
from ..ops import MOVEMENT, NORMS
from ..precision.plan import Range, Ranges
from ..runtime.cpu import Feed
from ..samples.sizes import open_axes, symbol

LOUDER = 4
# The sizes that people use.
_WIDTH, _PIXELS, _LENGTH, _SOUND = 3840, 3840 * 2160, 32768, 300 * 16000
_MOST_ENTRIES = 1 << 30  # A GPU has room for no larger tensor.
_LISTED = 8
_LARGE = 1 << 20  # A sample with more elements is halved, not doubled.
# A sum grows at least with the root of its length. Less than this is chance.
_LEAST_POWER = 0.4
_SUMMING = (
    "CumSum",
    "Einsum",
    "Gemm",
    "Loop",
    "MatMul",
    "ReduceL1",
    "ReduceL2",
    "ReduceSum",
    "ReduceSumSquare",
    "Scan",
)
_SQUARING = ("Pow", "ReduceSumSquare")
_POWERS = dict.fromkeys(("Cosh", "Exp", "Sinh"), math.inf)
_WEIGHING = MOVEMENT | {"Cast", "Dropout", "Softmax"}


def _is_data(value: ir.Value, role: Role) -> bool:
    is_float = value.dtype is not None and value.dtype.is_floating_point() and isinstance(value.type, ir.TensorType)
    return is_float and role.kind in ("audio", "image", "other") and (size(value) or math.inf) > 3


def louder(feed: Feed, roles: Mapping[ir.Value, Role], factor: float = LOUDER) -> Feed | None:
    names = [str(value.name) for value, role in roles.items() if _is_data(value, role)]
    with np.errstate(over="ignore"):  # A fill may be the lowest float.
        return feed | {name: feed[name].astype(np.float32) * factor for name in names} if names else None


def positive(feed: Feed, roles: Mapping[ir.Value, Role]) -> Feed:
    """What looks like sound may be a series of prices, which has no silence."""
    floats = {str(value.name): role.kind for value, role in roles.items() if is_tensor(value, FLOAT)}
    floors = {name: np.float32(kind == "audio") for name, kind in floats.items() if kind in ("audio", "other")}
    return feed | {name: np.asarray(np.abs(feed[name]) + floor) for name, floor in floors.items()}


def loudest(feed: Feed, roles: Mapping[ir.Value, Role]) -> float:
    """The largest magnitude among the inputs that `louder` changes."""
    data = (feed[str(value.name)] for value, role in roles.items() if _is_data(value, role))
    return max(float(np.abs(each).max(initial=0)) for each in data)


@dataclass(frozen=True)
class Resized:
    feed: Feed
    ratio: float
    """Of the largest input's extent, to the sample's."""
    extent: int
    """The sample's."""
    most: int
    """The extent at the usual sizes."""
    usual: str
    """Those sizes, in words. Empty for a list of items, such as points or documents, which has no usual length."""

    @property
    def room(self) -> float:
        return self.most / self.extent

    def power(self, before: float, after: float) -> float:
        """Of the size, with which a quantity changes that has these values on the sample and on this feed."""
        return math.log(after / before) / math.log(self.ratio)

    def room_for(self, before: Range, after: Range) -> float:
        """How many times the sample's extent it takes for this tensor to fill the memory."""
        counts = [max(math.prod(each.shape), 1) for each in (before, after)]
        power = self.power(*counts)
        return float((_MOST_ENTRIES / counts[0]) ** (1 / max(power, 1))) if power > 0 else math.inf

    def settled(self, before: Ranges, after: Ranges) -> "Resized":
        """A list of items is as long as the memory allows, which is short if each pair of them has an entry."""
        if self.usual:
            return self
        room = min((self.room_for(before[name], after[name]) for name in after if name in before), default=0)
        most = int(min(max(room * self.extent, _LENGTH), self.most))
        return replace(self, most=most, usual=f"a length of {_rounded_down(most):,.0f}")


def resized(feed: Feed, roles: Mapping[ir.Value, Role]) -> Resized | None:
    """The same contents repeated along each open axis, so that nothing differs but the size."""
    axes = {
        value: open_axes(value, role) for value, role in roles.items() if isinstance(feed[str(value.name)], np.ndarray)
    }
    extents = {
        value: math.prod(feed[str(value.name)].shape[axis] for axis in each) for value, each in axes.items() if each
    }
    if not any(extents.values()):
        return None
    main = max(extents, key=extents.__getitem__)
    factor, changed = 0.5 if feed[str(main.name)].size > _LARGE else 2, dict(feed)
    for value, each in axes.items():
        contents = feed[str(value.name)]
        for axis in each:
            contents = contents.take(range(math.ceil(contents.shape[axis] * factor)), axis, mode="wrap")
        changed[str(value.name)] = (
            (contents * factor).astype(contents.dtype) if roles[value].kind == "lengths" else contents
        )
    has_tokens = any(roles[value].kind in ("ids", "cache") and rank(value) != 1 for value in extents)
    usual, words = _usual_extent(roles[main], len(axes[main]), has_tokens=has_tokens)
    return Resized(changed, factor ** len(axes[main]), extents[main], usual, words)


def _usual_extent(role: Role, axes: int, *, has_tokens: bool) -> tuple[int, str]:
    """The most that people give an input with this many open axes: as a number of positions, and in words."""
    if role.kind == "audio":
        return _SOUND, "5 minutes of sound at 16 kHz"
    if role.kind == "image":
        return (_WIDTH, f"images of {_WIDTH} pixels along their open axis") if axes == 1 else (_PIXELS, "4K images")
    if axes == 1:
        return (_LENGTH, "32k tokens") if has_tokens else (_PIXELS, "")
    return _PIXELS, "8 million positions along the open axes"


def _terms(node: ir.Node, ranges: Ranges) -> float:
    """A measure of how many terms each entry of the result sums. A mean under a Softmax's weights is no sum."""
    if op(node) not in _SUMMING or "Softmax" in map(op, upstream(operands(node), lambda each: op(each) in _WEIGHING)):
        return 0
    shapes, results = (
        [ranges[str(v.name)].shape for v in each if v.name in ranges] for each in (operands(node), node.outputs)
    )
    if op(node) in ("Einsum", "Gemm", "MatMul") and any(map(weight, node.inputs[:2])):
        return 0
    if op(node) == "MatMul":
        return shapes[0][-1] if shapes else 0
    largest = max(map(math.prod, shapes), default=0)
    return largest if op(node) in ("CumSum", "Loop", "Scan") or not results else max(largest / math.prod(results[0]), 1)


def grown(model: ir.Model, before: Ranges, after: Ranges, change: Resized) -> dict[str, Range]:
    """The ranges at the usual sizes of the tensors that grow: sums over an open axis, sizes, and what follows them."""
    found: dict[str, Range] = {}
    growing: set[ir.Value] = set()
    for node in walk(model.graph) if change.room > 1 else ():
        is_count = op(node) == "Range" or (op(node) == "Cast" and (operands(node)[0].dtype or FLOAT).is_integer())
        if not (is_count or growing.intersection(sources(node)) or _terms(node, before) != _terms(node, after)):
            continue
        for value in node.outputs:
            if (name := str(value.name)) not in before or name not in after:
                if value.dtype is None or value.dtype.is_floating_point():
                    growing.add(value)
            elif before[name].peak and after[name].peak:
                power = change.power(before[name].peak, after[name].peak)
                if power >= _LEAST_POWER:
                    found[name] = before[name].times(change.room ** min(power, 2))._replace(is_grown=True)
                    growing.add(value)
    return found


@dataclass(frozen=True)
class Edges:
    """Of a model in fp32, or of an emulation."""

    ranges: Ranges = field(default_factory=dict)
    """On the samples."""
    grown: Ranges = field(default_factory=dict)
    """At the usual sizes."""
    loud: Sequence[tuple[float, Ranges, Ranges]] = ()
    """For some samples: the largest float in it, the ranges on it, and those on it made louder."""
    steepest: Mapping[str, float] = field(default_factory=dict)
    """The power of the inputs with which a tensor can grow at most, where that is over 1."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """The most that each tensor may hold that the model itself stores in 16 bits."""
    usual: str = ""
    """The usual sizes for this kind of input, in words."""
    faint: Collection[str] = ()
    """The tensors that are too small for fp16 at those sizes."""

    def largest_input(self, limits: Mapping[str, float]) -> float:
        """How large float inputs may be before one of these tensors passes its limit."""
        reaches = [
            peak * _headroom(before[name].peak, after[name].peak, limit, self.steepest.get(name, 1))
            for peak, before, after in self.loud
            for name, limit in limits.items()
            if peak and name in before and name in after and 0 < 1.5 * before[name].peak < after[name].peak
        ]
        return min(reaches, default=math.inf)

    def statements(self, limits: Mapping[str, float]) -> Iterator[str]:
        """`limits` has the most that each 16-bit tensor may hold."""
        if (largest := self.largest_input(limits)) < 1e30:
            yield f"float inputs up to about {_rounded_down(largest):g} in magnitude: larger ones may overflow"
        if past := [name for name, each in self.grown.items() if each.peak > limits.get(name, math.inf)]:
            name = max(past, key=lambda name: self.ranges[name].peak / limits[name])
            room = limits[name] / self.ranges[name].peak
            yield f"sizes up to about {room:.2g} times those tried: {name!r} grows with them, and then overflows"
        elif self.grown:
            yield f"up to {self.usual} without overflow, though the error was measured only at the sizes tried"


def steepest(model: ir.Model) -> dict[str, float]:
    """Up to the next norm, a product of two activations may grow as a square, and an Exp past any power."""
    powers: dict[str, float] = {}
    for node in (node for node in walk(model.graph) if op(node) not in (*NORMS, *SHAPE_READERS)):
        factors = [value for value in float_sources(node) if weight(value) is None]
        is_square = op(node) in _SQUARING or (op(node) in ("Einsum", "MatMul", "Mul") and len(factors) > 1)
        own = 2 if is_square else _POWERS.get(op(node), 1)
        if (power := max([own, *(powers.get(str(value.name), 1) for value in sources(node))])) > 1:
            powers |= {str(value.name): power for value in node.outputs}
    return powers


def _rounded_down(number: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(number or 1)) - 1)
    return number // unit * unit


def _headroom(before: float, after: float, limit: float, most: float) -> float:
    """The factor on the input at which a tensor reaches the limit."""
    power = math.log(after / before, LOUDER)
    if after > limit:
        return (limit / before) ** (1 / power)
    if most == math.inf and power > 2:
        return LOUDER + (LOUDER - 1) * math.log(limit / after) / math.log(after / before)
    return LOUDER * math.exp(min(math.log(limit / after) / min(power, most), 100))


def tried(feeds: Sequence[Feed], roles: Mapping[ir.Value, Role]) -> Iterator[str]:
    """The sizes of the dynamic axes, and the values of the inputs that steer the model."""
    sizes: dict[str, set[float]] = defaultdict(set)
    values: dict[str, set[float]] = defaultdict(set)
    for value, role in roles.items():
        for contents in (each for feed in feeds if isinstance(each := feed.get(str(value.name)), np.ndarray)):
            for axis, (dim, length) in enumerate(zip(value.shape or (), contents.shape, strict=False)):
                if not isinstance(dim, int):
                    sizes[symbol(dim) or f"{value.name}[{axis}]"].add(length)
            is_setting = role.kind in ("ids", "other") and (size(value) or 4) <= 3
            steers = role.kind in ("choice", "steps", "time") or (is_setting and contents.ndim < 2)
            if steers and contents.dtype.kind in "biuf":
                values[str(value.name)].update(contents.ravel().tolist())
    for title, found in (("sizes", sizes), ("values", values)):
        if texts := [f"{name} {_listed(sorted(each))}" for name, each in found.items() if each]:
            yield f"the {title} tried: {'; '.join(texts[:_LISTED])}" + ("; ..." if len(texts) > _LISTED else "")


def _listed(numbers: list[float]) -> str:
    texts = [f"{each:.3g}" if isinstance(each, float) else str(each).lower() for each in numbers]
    return ", ".join(texts) if len(texts) <= 3 else f"{texts[0]} to {texts[-1]}"
