"""A margin for inputs that the check did not see, where the samples pass but a stretch of their results does not.

Such a model magnifies rounding on some sounds or tokens, and another input may hold more of those. A search like
repair's would end at roundings that are lucky on the samples. So it tries only two short runs of nodes in fp32:

1. Those that lead up to the tensor that magnifies the error most, such as the Softmax of very large scores.
2. The first ones, whose rounding passes through all the magnification that follows.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate

import onnx_ir as ir

from ..analysis.flow import sources, upstream
from ..errors import CannotRunError
from ..graph.nodes import key, walk
from ..progress import stage
from .repair import MARGIN, magnifying
from .trace import TensorError
from .verdict import Verdict

ALLOWANCE = 1 / 32  # Of the work in 16 bits. Nothing has missed, so a margin may cost little.
_UNSEEN = 4  # Unseen sentences and recordings were up to about this many times as far off as the worst sample.
_FIRST_SHARES = (1 / 8, 1 / 4, 3 / 8)  # Of the work in 16 bits, so that most of it stays there.
_GAIN = 0.75  # Other roundings move an error a little, either way.


def is_past_half(verdict: Verdict) -> bool:
    return verdict.status == "passed" and 2 * (verdict.error or 0) > verdict.tolerance


def is_near_miss(verdict: Verdict) -> bool:
    return min(verdict.worst_stretch, _UNSEEN * (verdict.error or 0)) > MARGIN * verdict.tolerance


def can_afford_a_node(low: Mapping[str, int]) -> bool:
    return bool(low) and min(low.values()) <= ALLOWANCE * sum(low.values())


def runs_to_widen(
    model: ir.Model, low: Mapping[str, int], verdict: Verdict, trace: Callable[[], Sequence[TensorError]]
) -> Iterator[list[str]]:
    """Of the `low` nodes, which are given in order with their costs."""
    allowed, steps = ALLOWANCE * sum(low.values()), list[TensorError]()
    if not can_afford_a_node(low):
        return
    with stage("Tracing the error"), suppress(CannotRunError):
        steps += trace()
    values = {str(value.name): value for node in walk(model.graph) for value in node.outputs}
    errors = {step.tensor: step.error or 0 for step in steps}
    places = sorted(magnifying(values, steps, (verdict.error or 0) / 2), key=lambda each: errors[str(each.name)])
    leading = set(map(key, upstream(places[-1:], lambda _: True, sources)))
    for names in ([name for name in reversed(list(low)) if name in leading], list(low)):
        totals = accumulate(low[name] for name in names)
        if run := [name for name, total in zip(names, totals, strict=True) if total <= allowed]:
            yield run


def lacks_room(verdict: Verdict) -> bool:
    return verdict.status == "passed" and (verdict.error or 0) > MARGIN * verdict.tolerance


def first_runs(low: Mapping[str, int]) -> Iterator[list[str]]:
    """Ever longer runs of the first nodes, for an error that builds up evenly. Each ends with a node past its share."""
    before = list(accumulate(low.values(), initial=0))
    lengths = sorted({bisect_left(before, share * before[-1]) for share in _FIRST_SHARES})
    return (list(low)[:length] for length in lengths if 0 < 2 * before[length] <= before[-1])


def is_clear_gain(before: Verdict, after: Verdict, *, is_thin: bool) -> bool:
    """A very few samples may be lucky in their roundings, and hide a gain. They can only show a clear loss."""
    ratio = 1 / _GAIN if is_thin else _GAIN
    return after.status == "passed" and (after.error or 0) < ratio * (before.error or 0)
