"""Showing that padding changes none of a model's results, before any request is padded.

The model runs on the CPU in fp32 with no rounding, so that noise hides nothing. For each bucket of each axis:
1. A request that falls into it runs as it is, and another with other values. Their difference is the scale.
2. The first runs padded. Each result must have its old shape but for the padded axis, and its old values.
3. It runs again with other values in the padding, so that nothing rests on what the padding happens to hold.
An index or a flag hides how far it moved, so the floats that it is made from are compared too.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import pairwise, product

import numpy as np
import onnx_ir as ir

from ..errors import CannotRunError, InputError, one_line
from ..files.save import Scratch
from ..graph.facts import RANDOM
from ..graph.flow import downstream, upstream
from ..graph.nodes import FLOAT, attribute, is_tensor, op, operands, walk
from ..options import LOW_TYPES
from ..targets import CPU
from .buckets import Buckets, Feed
from .emulation import emulate
from .providers import open_session
from .settings import Settings
from .stand_in_inputs import StandIns
from .traits import analysed

_NOISE = 1e-3  # Of the difference between the results of two requests. fp32's own noise is near 1e-6.
_OTHER_SIZES = ((3, 8), (1, 8), (1, 64), (1, 224))  # For first and other axes with no buckets, until the model runs.
_STRUCTURE = ("lengths", "mask", "positions")


class _Unproven(Exception):
    pass


def prove(buckets: Buckets, model: ir.Model, settings: Settings) -> None:
    """Find the masks and where to cut the outputs, or raise an InputError with the reason."""
    name = next(iter(buckets.sizes))
    try:
        with Scratch() as scratch:
            proof = _Proof(buckets, StandIns(analysed(model)), _unrounded(model), settings, scratch)
            for name, sizes in buckets.sizes.items():
                for below, size in pairwise((0, *sizes)):
                    if size - below > 1:
                        proof.of_bucket(name, below, size)
    except (_Unproven, CannotRunError) as error:
        raise InputError(f"buckets: {name!r} cannot be padded, since {error}: leave it out of buckets") from error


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


class _Proof:
    def __init__(
        self, buckets: Buckets, stand_ins: StandIns, model: ir.Model, settings: Settings, scratch: Scratch
    ) -> None:
        graph, self.buckets, self.stand_ins = model.graph, buckets, stand_ins
        for node in walk(graph):
            if op(node) == "If" or op(node) in RANDOM:
                raise _Unproven(f"the model has a node of type {op(node)}, so a few runs cannot speak for all")
        for value in (each for each in graph.outputs if not isinstance(each.type, ir.TensorType)):
            raise _Unproven(f"output {value.name!r} is not a tensor")
        roles = self.stand_ins.roles
        padded = {place for places in buckets.places.values() for place in places}
        masks = (value for value, role in roles.items() if role.kind == "mask")
        buckets.masks = {str(m.name): roles[m].padding for m in masks if (m.name, len(m.shape or ()) - 1) in padded}
        self.lengths = [str(value.name) for value, role in roles.items() if role.kind == "lengths"]
        names = {value.name for value, role in roles.items() if role.kind not in _STRUCTURE}
        data = [value for value in graph.inputs if value.name in names]
        fed = {*data, *(each for node in downstream(data, lambda _: True) for each in node.outputs)}

        self.labels = {str(value.name): f"output {value.name!r}" for value in graph.outputs}
        for output in [each for each in graph.outputs if not _is_float(each)]:
            deciding = upstream([output], lambda node: node.graph is graph and not _is_float(node.outputs[0]), operands)
            made_from = (each for node in (*deciding, *filter(None, [output.producer()])) for each in operands(node))
            for value in made_from:
                if value in fed and _is_float(value) and value.producer() and not value.is_graph_output():
                    graph.outputs.append(value)
                    self.labels[str(value.name)] = f"what output {output.name!r} is made from"
        self.must_vary = {str(value.name) for value in graph.outputs if value in fed and _is_float(value)}
        self.session = open_session(scratch.write(model), CPU, optimise=False, settings=settings)
        self.is_cut: set[str] = set()

    def run(self, feed: Feed) -> Feed:
        try:
            return dict(zip(self.labels, self.session.run(list(self.labels), feed), strict=True))
        except Exception as error:  # ONNX Runtime's errors have no narrower common base.
            raise CannotRunError(one_line(error)[:300]) from error

    def of_bucket(self, name: str, below: int, bucket: int) -> None:
        # At a size of 1 nothing can be mixed along the axis, so that alone is a poor test.
        sizes = dict.fromkeys(min(each, bucket - 1) for each in (max(below + 1, 5), (below + bucket + 1) // 2, bucket))
        rest = {axis: next((n for n in each if n > 2), each[-1]) for axis, each in self.buckets.sizes.items()}
        refusals = []
        for (first, other), size in product(_OTHER_SIZES, sizes):
            request = partial(self._request, name, rest, first, other)
            try:
                self._of_size(name, request, size, bucket)
            except CannotRunError as error:
                refusals.append(error)
                continue
            if not below and size > 1:
                with suppress(CannotRunError):  # The model need not take it.
                    self._of_size(name, request, 1, bucket)
            return
        raise _Unproven(f"the model does not run on made-up inputs near size {bucket} ({refusals[0]})")

    def _of_size(self, name: str, request: Callable[[int, int], Feed], size: int, bucket: int) -> None:
        feed, filler = request(size, 0), request(bucket, 2)
        plain, other = self.run(feed), self.run(request(size, 1))
        padded = self.buckets.resized(feed, name, bucket)
        refilled = dict(padded)
        for tensor, axis in self.buckets.places[name]:
            if not self.buckets.hides(tensor, axis):
                refilled[tensor] = _with_tail(refilled[tensor], filler[tensor], axis, size)
        for each in (padded, refilled):
            try:
                results = self.run(each)
            except CannotRunError as error:
                raise _Unproven(f"the model does not run at size {bucket} ({error})") from error
            self._find_cuts(name, plain, results, size, bucket)
            for tensor, result in self.buckets.cut(results, {name: size}).items():
                if other[tensor].shape != result.shape:
                    raise _Unproven(f"the shape of {self.labels[tensor]} depends on the inputs' values")
                kept = self._real_entries(name, tensor, feed, result.shape)
                self._compare(tensor, plain[tensor][kept], result[kept], other[tensor][kept], size, bucket)

    def _request(self, axis: str, rest: dict[str, int], first: int, other: int, size: int, seed: int) -> Feed:
        """As in a batch: the second row is padded on the right, and the third on the left."""
        feed = self.stand_ins.feed(rest | {axis: size}, first, other, seed)
        for name, padding in self.buckets.masks.items():
            if count := feed[name].shape[-1] // 4:
                feed[name][1:2, ..., -count:] = feed[name][2:3, ..., :count] = padding
        for name in self.lengths:
            feed[name][1:2] -= feed[name][1:2] // 4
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

    def _real_entries(self, name: str, tensor: str, feed: Feed, shape: tuple[int, ...]) -> np.ndarray:
        """All but those of tokens that the request's own mask hides: a row with no key to see has no meaning."""
        kept = np.ones(shape, bool)
        for mask in (each for each, axis in self.buckets.places[name] if self.buckets.hides(each, axis)):
            real = feed[mask] != self.buckets.masks[mask]
            for axis in (axis for each, axis in self.buckets.cuts[name] if each == tensor and axis):
                if real.ndim == 2 and len(real) == shape[0]:
                    kept &= np.expand_dims(real, [each for each in range(1, len(shape)) if each != axis])
        return kept

    def _compare(
        self, tensor: str, plain: np.ndarray, padded: np.ndarray, other: np.ndarray, size: int, bucket: int
    ) -> None:
        label, step = self.labels[tensor], f"{size} to {bucket}"
        if plain.dtype.kind != "f":
            if not np.array_equal(plain, padded):
                raise _Unproven(f"padding from size {step} changes {label}")
            return
        finite = np.isfinite(plain)
        both = finite & np.isfinite(other)
        scale = np.linalg.norm(plain[both].astype(np.float64) - other[both])
        if tensor in self.must_vary and not scale and (size > 1 or bucket == 2):
            raise _Unproven(f"{label} is the same for different made-up inputs, so nothing can be shown")
        norm, moved = (np.linalg.norm(each) for each in (plain[finite], padded[finite] - plain[finite].astype(float)))
        is_near = moved <= max(_NOISE * scale, 1e-6 * norm)
        if not is_near or not np.array_equal(plain[~finite], padded[~finite], equal_nan=True):
            hint = "" if self.buckets.masks else ", and no input is a mask"
            raise _Unproven(f"padding from size {step} changes {label} by {moved / (norm or 1):.2g} of its size{hint}")


def _with_tail(array: np.ndarray, filler: np.ndarray, axis: int, start: int) -> np.ndarray:
    return np.concatenate([np.split(array, [start], axis)[0], np.split(filler, [start], axis)[1]], axis)
