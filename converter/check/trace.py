"""Where a converted model goes wrong: its error tensor by tensor."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.token_region import RESIZED
from ..graph.builder import Builder
from ..graph.edit import Editor
from ..graph.nodes import MASKING, op, operands
from ..runtime.cpu import Feed
from ..runtime.emulation import STORED_AS
from .compare import error
from .probes import Glimpse, GlimpseProbes, RangeProbes, observable


class TensorError(NamedTuple):
    tensor: str
    error: float | None
    """None if the original has no tensor of this name."""
    overflows: bool
    peak: float | None
    """The largest magnitude in the original."""


def error_by_tensor(original: ir.Model, emulated: ir.Model, run: Callable[[ir.Model], Feed]) -> list[TensorError]:
    """One step for each tensor that the converted model computes, in order. Both models gain probes.

    In a body, only a tensor that overflows is a step.
    """
    known = {value.name: value for value in observable(original) if value.producer()}
    padded = _cut_padding(original, emulated, known, run)
    made = [each for each in observable(emulated) if each.name in known or STORED_AS.of(each) is not None]
    made = [each for each in made if each not in padded]
    seen = []
    for model, values in ((original, [known[each.name] for each in made if each.name in known]), (emulated, made)):
        inner = RangeProbes(model, [each for each in values if each.graph is not model.graph])
        outer = GlimpseProbes(model, [each for each in values if each.graph is model.graph])
        results = run(model)
        ends = {name: Glimpse(each.low, each.high, np.zeros(0)) for name, each in inner.made(results).items()}
        seen.append(ends | outer.read(results))
    expected, actual = seen
    steps = (
        (each, _step(name, expected.get(name), actual[name])) for each in made if (name := str(each.name)) in actual
    )
    return [step for value, step in steps if step.overflows or value.graph is emulated.graph]


def _cut_padding(
    original: ir.Model, emulated: ir.Model, known: Mapping[Any, ir.Value], run: Callable[[ir.Model], Feed]
) -> Container[ir.Value]:
    """Give each tensor whose tokens were padded for the fused attention a copy of the original's name and shape."""
    names = {each.name for each in observable(emulated)}
    pairs = {
        value: known[name]
        for value in observable(emulated)
        if (name := str(value.name).removesuffix(RESIZED)) in known and name not in names
        if value.graph is emulated.graph and known[name].graph is original.graph
    }
    if not pairs:
        return ()
    pads = [(operands(node)[0], node.outputs[0]) for node in emulated.graph if op(node) == "Pad"]
    shapes = _shapes(original, pairs.values(), run) | _shapes(emulated, chain(pairs, *pads), run)
    lengths = {each for data, result in pads for each in zip(shapes[data], shapes[result], strict=True) if each[0]}
    builder = Builder(Editor(emulated))
    for value, twin in pairs.items():
        add, dims, cut = builder.after(value).add, shapes[twin], value
        for axis, (size, longer) in enumerate(zip(dims, shapes[value], strict=False)):
            # The axis may hold the tokens of several sequences.
            fitting = [short for short, long in lengths if size % short == 0 and size * long == longer * short]
            if size != longer and fitting:
                apart = add("Reshape", cut, [*dims[:axis], size // max(fitting), -1, *dims[axis + 1 :]])
                cut = add("Reshape", add("Slice", apart, [0], [max(fitting)], [axis + 1]), dims)
        add("Identity", cut).name = twin.name
    return pairs


def _shapes(model: ir.Model, values: Iterable[ir.Value], run: Callable[[ir.Model], Feed]) -> dict[ir.Value, list[int]]:
    builder = Builder(Editor(model))
    probes = {value: builder.add("Shape", value) for value in values}
    model.graph.outputs.extend(probes.values())
    results = run(model)
    return {value: results[str(probe.name)].tolist() for value, probe in probes.items()}


def _step(name: str, expected: Glimpse | None, actual: Glimpse) -> TensorError:
    # A mask's fill may turn into -inf without harm.
    is_broken = actual.high == math.inf or bool(
        np.isnan([actual.low, actual.high]).any() or np.isnan(actual.some).any()
    )
    if expected is None or expected.some.shape != actual.some.shape:
        return TensorError(name, None if expected is None else math.inf, is_broken, None)
    peak = max(abs(expected.low), abs(expected.high))
    is_sound = math.isfinite(peak) and bool(np.isfinite(expected.some).all())
    if is_sound and (is_broken or (actual.low == -math.inf and expected.low > -1e8)):
        return TensorError(name, math.inf, True, peak)
    counted = (expected.some > MASKING) & np.isfinite(expected.some) & np.isfinite(actual.some)
    wanted, found = expected.some[counted].astype(np.float64), actual.some[counted].astype(np.float64)
    if wanted.any() and found.any():
        # A rescaled tensor differs by a power of two, by design.
        found *= 2.0 ** round(math.log2(np.abs(wanted).sum() / np.abs(found).sum()))
    return TensorError(name, error(wanted, found), False, peak if is_sound else None)


def first_bad(steps: Sequence[TensorError], tolerance: float) -> TensorError | None:
    """The first overflow, or else the first tensor past the tolerance."""
    suspects = [step for step in steps if step.overflows] or [step for step in steps if (step.error or 0) > tolerance]
    return next(iter(suspects), None)
