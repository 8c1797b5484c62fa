"""Where a converted model goes wrong: its error tensor by tensor."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..graph.nodes import MASKING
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
    made = [each for each in observable(emulated) if each.name in known or STORED_AS.of(each) is not None]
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
