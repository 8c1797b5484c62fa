"""Showing that padding changes none of a model's results, before any request is padded.

The model runs on the CPU in fp32 with no rounding, so that noise hides nothing. For each bucket of each axis:
1. A request that falls into it runs as it is, and another with other values. Their difference is the scale.
2. The first runs padded. Each result must have its old shape but for the padded axis, and its old values in each of its
   rows and columns, so that a large one hides no other.
3. It runs again with its other entries in the padding, so that nothing rests on what its last one happens to be.
4. For the first bucket, the same is done with each value that the graph looks out for in last place.
An index, a flag or a squashed number hides how far it moved, so the floats that it is made from are compared.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..analysis.flow import downstream, is_plain, upstream
from ..analysis.roles import Role, roles_of
from ..errors import CannotRunError, InputError
from ..files.save import Scratch
from ..graph.nodes import COMPARISONS, FLOAT, array, attribute, is_tensor, op, operands, walk
from ..ops import RANDOM
from ..options import LOW_TYPES
from ..runtime import execute
from ..runtime.cpu import Feed, WorkerSession
from ..runtime.emulation import emulate
from ..runtime.providers import open_session
from ..runtime.settings import Settings
from ..runtime.worker import CrashError
from ..samples.generate import synthetic_request
from ..targets import CPU
from ..transforms.normalise import normalised_copy
from .buckets import Buckets

_NOISE = 1e-3  # Of the difference between the results of two requests. fp32's own noise is near 1e-6.
_OTHER_SIZES = ((3, 8), (1, 8), (1, 64), (1, 224))  # For first and other axes with no buckets, until the model runs.
_STRUCTURE = ("lengths", "mask", "positions")
_SQUASHES = ("Sigmoid", "Tanh")  # Near their limits, the kernels' own error is as large as the result's changes.
_MOST_LANDMARKS = 16
_MOST_OTHERS = 6  # Requests that make the scale. In a single entry, two may agree by chance.

Landmark = tuple[str, float] | None  # An input, and the value that it ends with.


class _Unproven(Exception):
    pass


def prove(buckets: Buckets, model: ir.Model, settings: Settings) -> None:
    """Find the masks and where to cut the outputs, or raise an InputError with the reason."""
    name = next(iter(buckets.sizes))
    try:
        roles, unrounded = roles_of(normalised_copy(model)), _unrounded(model)
        proof = _Proof(buckets, roles, unrounded)
        with Scratch() as scratch, _opened(scratch.write(unrounded), settings) as run:
            for name, sizes in buckets.sizes.items():
                for below, size in pairwise((0, *sizes)):
                    if size - below > 1:
                        proof.of_bucket(run, name, below, size)
    except (_Unproven, CannotRunError) as error:
        raise InputError(f"buckets: {name!r} cannot be padded, since {error}: leave it out of buckets") from error


@contextmanager
def _opened(path: Path, settings: Settings) -> Iterator[Callable[[Feed], Feed]]:
    """In the worker, since synthetic inputs may crash a kernel. But custom ops on SessionOptions cannot go there."""
    with WorkerSession(path, settings.libraries) as session:
        run: Callable[[Feed], Feed] = session.run
        try:
            session.load()
        except execute.LoadError:
            if not settings.is_fixed:
                raise
            run = partial(execute.outputs_of, open_session(path, CPU, optimise=False, settings=settings), str(path))
        yield run


def _landmarks(value: ir.Value, role: Role) -> list[float]:
    """Values that the graph looks out for in an input, and that chance would miss: an end token, or a threshold."""
    if value.dtype is None or value.dtype == ir.DataType.BOOL:
        return []
    found: list[float] = []
    for node in (each for each in downstream([value], is_plain) if op(each) in COMPARISONS):
        constants = (each for each in (array(v, _MOST_LANDMARKS) for v in node.inputs) if each is not None)
        for number in (float(each) for constant in constants if constant.dtype.kind != "O" for each in constant.flat):
            step = 1 + abs(number) * value.dtype.is_floating_point()
            found += [number] if op(node) == "Equal" else [number + step, number - step, number]
    low, high = (0, role.rows - 1) if role.rows else (value.dtype.min, value.dtype.max)
    return [each for each in dict.fromkeys(found) if low <= each <= min(high, 2**62)][:_MOST_LANDMARKS]


def _unrounded(model: ir.Model) -> ir.Model:
    model = emulate(model)
    for node in walk(model.graph):
        is_down = op(node) == "Cast" and attribute(node, "to") in LOW_TYPES.values()
        if is_down and all(op(reader) == "Cast" for reader in node.outputs[0].consumers()):
            node.attributes.add(ir.AttrInt64("to", FLOAT))
            node.outputs[0].type = ir.TensorType(FLOAT)
    return model


def _is_float(value: ir.Value) -> bool:
    return is_tensor(value, FLOAT, ir.DataType.DOUBLE)


def _before_squashing(value: ir.Value) -> ir.Value | None:
    is_squashed = False
    while (node := value.producer()) and op(node) in (*_SQUASHES, "Cast", "Identity") and _is_float(operands(node)[0]):
        value, is_squashed = operands(node)[0], is_squashed or op(node) in _SQUASHES
    return value if is_squashed and value.producer() else None


class _Proof:
    def __init__(self, buckets: Buckets, roles: Mapping[ir.Value, Role], model: ir.Model) -> None:
        """The model gets the further outputs that are compared."""
        graph, self.buckets, self.roles = model.graph, buckets, roles
        for node in walk(graph):
            if op(node) == "If" or op(node) in RANDOM:
                raise _Unproven(f"the model has a node of type {op(node)}, so a few runs cannot speak for all")
        if others := [value.name for value in graph.outputs if not isinstance(value.type, ir.TensorType)]:
            raise _Unproven(f"output {others[0]!r} is not a tensor")
        padded = {place for places in buckets.places.values() for place in places}
        masks = (value for value, role in roles.items() if role.kind == "mask")
        buckets.masks = {str(m.name): roles[m].padding for m in masks if (m.name, len(m.shape or ()) - 1) in padded}
        buckets.lengths = [str(value.name) for value, role in roles.items() if role.kind == "lengths"]
        names = {value.name for value, role in roles.items() if role.kind not in _STRUCTURE}
        data = [value for value in graph.inputs if value.name in names]
        fed = {*data, *(each for node in downstream(data, lambda _: True) for each in node.outputs)}

        read = ((value, role) for value, role in roles.items() if value.name in names and value.shape)
        self.landmarks = [(str(value.name), each) for value, role in read for each in _landmarks(value, role)]

        self.labels = {str(value.name): f"output {value.name!r}" for value in graph.outputs}
        for output in [each for each in graph.outputs if not _is_float(each)]:
            deciding = upstream([output], lambda node: node.graph is graph and not _is_float(node.outputs[0]), operands)
            made_from = (each for node in (*deciding, *filter(None, [output.producer()])) for each in operands(node))
            for value in made_from:
                if value in fed and _is_float(value) and value.producer() and not value.is_graph_output():
                    graph.outputs.append(value)
                    self.labels[str(value.name)] = f"what output {output.name!r} is made from"
        self.squashed: set[str] = set()
        for output in [each for each in graph.outputs if _is_float(each)]:
            if (source := _before_squashing(output)) is not None:
                self.squashed.add(str(output.name))
                if not source.is_graph_output():
                    graph.outputs.append(source)
                    self.labels[str(source.name)] = f"what {self.labels[str(output.name)]} is made from"
        self.must_vary = {str(value.name) for value in graph.outputs if value in fed and _is_float(value)}
        self.is_cut: set[str] = set()

    def of_bucket(self, run: Callable[[Feed], Feed], name: str, below: int, bucket: int) -> None:
        # At a size of 1 nothing can be mixed along the axis, so that alone is a poor test.
        sizes = dict.fromkeys(min(each, bucket - 1) for each in (max(below + 1, 5), (below + bucket + 1) // 2, bucket))
        rest = {axis: next((n for n in each if n > 2), each[-1]) for axis, each in self.buckets.sizes.items()}
        is_first, refusals = name not in self.is_cut, []
        for (first, other), size in product(_OTHER_SIZES, sizes):
            shown: list[Callable[[int, int], Feed]] = []
            for landmark in (None, *self.landmarks):  # The model may need one, and need not take each.
                request = partial(self._request, name, rest, first, other, landmark)
                try:
                    if is_first or not shown:
                        self._of_size(run, name, request, size, bucket)
                        shown.append(request)
                except CannotRunError as error:
                    refusals.append(error)
                    if isinstance(error, CrashError) and not shown:  # Each costs a new worker.
                        break
            if shown:
                for short in range(below + 1, min(size, 4)):  # A window or a prefix may be longer than these.
                    with suppress(CannotRunError):  # The model need not take it.
                        self._of_size(run, name, shown[0], short, bucket)
                return
        raise _Unproven(f"nothing can be shown on made-up inputs near size {bucket} ({refusals[0]})")

    def _of_size(
        self, run: Callable[[Feed], Feed], name: str, request: Callable[[int, int], Feed], size: int, bucket: int
    ) -> None:
        feed, seeded = request(size, 0), cache(lambda seed: run(request(size, seed)))
        plain, other = run(feed), seeded(1)
        for tensor, label in self.labels.items():
            if other[tensor].shape != plain[tensor].shape:
                raise _Unproven(f"the shape of {label} depends on the inputs' values")

        def others(tensor: str) -> Iterator[np.ndarray]:
            for seed in range(1, _MOST_OTHERS + 1):
                with suppress(CannotRunError):
                    if (result := seeded(seed)[tensor]).shape == plain[tensor].shape:
                        yield result

        for cycles in (False, True) if size > 1 else (False,):
            try:
                results = run(self.buckets.resized(feed, name, bucket, cycles=cycles))
            except CannotRunError as error:
                raise _Unproven(f"the model does not run at size {bucket} ({error})") from error
            self._find_cuts(name, plain, results, size, bucket)
            for tensor, result in self.buckets.cut(results, {name: size}).items():
                kept = self.buckets.real_entries(tensor, feed, result.shape)
                if tensor not in self.squashed and (how := _change(plain[tensor], result, others(tensor), kept)):
                    hint = "" if self.buckets.masks else ", and no input is a mask"
                    raise _Unproven(f"padding from size {size} to {bucket} {how % self.labels[tensor]}{hint}")
        for tensor in sorted(self.must_vary - self.squashed) if size > 1 or bucket == 2 else ():
            finite = np.isfinite(plain[tensor]) & np.isfinite(other[tensor])
            if np.array_equal(plain[tensor][finite], other[tensor][finite]):
                raise CannotRunError(f"{self.labels[tensor]} is the same for different ones")

    def _request(
        self, axis: str, rest: dict[str, int], first: int, other: int, landmark: Landmark, size: int, seed: int
    ) -> Feed:
        """As in a batch: the second row is padded on the right, and the third on the left."""
        feed = synthetic_request(self.roles, rest | {axis: size}, first, other, seed)
        for name, padding in self.buckets.masks.items():
            if count := feed[name].shape[-1] // 4:
                feed[name][1:2, ..., -count:] = feed[name][2:3, ..., :count] = padding
        for name in self.buckets.lengths:
            feed[name][1:2] -= feed[name][1:2] // 4
        if landmark:
            name, number = landmark
            along = next((each for tensor, each in self.buckets.places[axis] if tensor == name and each), -1)
            np.moveaxis(feed[name], along, 0)[-1] = number
        return feed

    def _find_cuts(self, name: str, plain: Feed, padded: Feed, size: int, bucket: int) -> None:
        cuts = []
        for tensor, label in self.labels.items():
            before, after = plain[tensor].shape, padded[tensor].shape
            changes = {axis: pair for axis, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]}
            if len(before) != len(after) or any(pair != (size, bucket) for pair in changes.values()):
                raise _Unproven(f"from size {size} to {bucket}, {label} goes from {list(before)} to {list(after)}")
            cuts += [(tensor, axis) for axis in changes]
        if name in self.is_cut and cuts != self.buckets.cuts[name]:
            raise _Unproven(f"the outputs do not follow it at size {bucket} as they do at other sizes")
        self.is_cut.add(name)
        self.buckets.cuts[name] = cuts


def _change(plain: np.ndarray, padded: np.ndarray, others: Iterator[np.ndarray], kept: np.ndarray) -> str:
    """Words for it, with a place for the output's name. Empty if there is none beyond noise."""
    is_number = kept & np.isfinite(plain) & np.isfinite(padded) if plain.dtype.kind == "f" else np.zeros_like(kept)
    if not np.array_equal(plain[kept & ~is_number], padded[kept & ~is_number], equal_nan=plain.dtype.kind == "f"):
        return "changes %s"
    if not is_number.any():
        return ""

    def squares(first: np.ndarray, second: np.ndarray | float) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.where(is_number & np.isfinite(second), np.square(first.astype(np.float64) - second), 0)

    moved, sizes, scale = squares(plain, padded), squares(plain, 0), np.zeros(plain.shape)
    rounding = 1e-12 * (sizes + sizes[is_number].mean()) * is_number
    lines = [tuple(each for each in range(plain.ndim) if each != axis) for axis in range(plain.ndim)] or [()]
    for other in others:
        scale = np.maximum(scale, squares(plain, other))
        allowed = _NOISE**2 * scale + rounding
        if all((moved.sum(each) <= allowed.sum(each)).all() for each in lines):
            return ""
    worst = max(np.max(moved.sum(each) / np.where(sizes.sum(each), sizes.sum(each), 1)) for each in lines)
    return f"changes %s, in places by {np.sqrt(worst):.2g} of its size"
