"""What to give up so that a model that missed its tolerance meets it: nodes in 16 bits, or fusions.

1. Tracing the error finds the places that magnify it. Their nodes are the suspects.
2. The search starts with all held back, which passes, and lets groups go: all but the suspects, then the dearest.
3. A group that breaks the model is halved. So one culprit is found in a few rounds, and many take a bounded number.
"""

import heapq
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import accumulate, count
from typing import Any, TypeVar

import onnx_ir as ir

from ..analysis.flow import float_sources, is_plain
from ..errors import CannotRunError
from ..graph.nodes import key, op, producer, readers, walk
from ..ops import HEAVY
from ..progress import stage
from ..transforms.driver import Instance
from .trace import TensorError
from .verdict import Verdict

# The search spends the whole allowance, and other inputs will be a little worse than the samples.
MARGIN = 0.8
_AS_GOOD = 1.03  # Where the error comes from elsewhere, other roundings still move it by this much.
_REACH = 8
T = TypeVar("T", bound=Hashable)
Position = tuple[int, str]  # Of a suspect: its distance from a bad tensor, and its op.
_NONE: Mapping[Any, Position] = {}
_MAGNIFIED = 8
_FEW_PLACES = 3
ROUNDS = 24
_NOT_WORTH_A_ROUND = 0.002


def nodes_to_widen(
    model: ir.Model,
    low: Mapping[str, int],
    miss: Verdict,
    check: Callable[[Collection[str]], Verdict],
    trace: Callable[[Collection[str]], Sequence[TensorError]],
) -> set[str] | None:
    """Of the `low` nodes, given with their costs, those to keep in fp32. None if no part passes in 16 bits.

    `check` and `trace` run the model with some nodes in fp32.
    """
    passed: list[float] = []

    @cache
    def passes(kept: frozenset[str]) -> bool:
        verdict = check(kept)
        error, limit = verdict.error or 0, max(verdict.tolerance * MARGIN, _AS_GOOD * min(passed, default=0))
        if verdict.status == "failed" or error > limit:
            return False
        passed.append(error)
        return True

    values = {str(value.name): value for node in walk(model.graph) for value in node.outputs}
    bad, suspects = [values[name] for name in [miss.first_bad_tensor] if name in values], dict[str, Position]()
    with stage("Tracing the error"), suppress(CannotRunError):
        for round_number in count():
            if round_number >= _FEW_PLACES:  # One bad place hides those behind it, so layers like it are taken along.
                forms = set(map(_form, bad))
                bad = [value for value in values.values() if _form(value) in forms]
            near = {name: position for value in bad for name, position in _neighbours(value).items() if name in low}
            if not (found := {name: position for name, position in near.items() if name not in suspects}):
                break
            # Heavy ops come last. Their fp32 results would also widen the next bad place, and so hide it.
            suspects |= {name: position for name, position in found.items() if position[1] not in HEAVY} or found
            if passes(frozenset(suspects)):
                break
            bad = magnifying(values, trace(suspects), miss.tolerance)
    kept = hold_back("Repairing", low, lambda kept: passes(frozenset(kept)), suspects)
    return kept if len(kept) < len(low) else None


def fusions_to_leave_out(
    kinds: Sequence[str], made: Sequence[Instance], passes: Callable[[set[Instance]], bool]
) -> set[Instance]:
    """For a model that passes with no fusion. It finds the kinds at fault, then the instances of those."""
    title = "Finding the fusion at fault"
    faulty = hold_back(title, dict.fromkeys(map(Instance, kinds), 1), passes)
    instances = dict.fromkeys((each for each in made if Instance(each.kind) in faulty), 1)
    unlisted = faulty - {Instance(each.kind) for each in instances}
    kept = hold_back(title, instances, lambda kept: passes(kept | unlisted))
    return kept | unlisted if len(kept) < len(instances) else faulty


def magnifying(values: Mapping[str, ir.Value], steps: Sequence[TensorError], tolerance: float) -> list[ir.Value]:
    """The tensors that are past the tolerance, and far worse than all that they are made from."""
    measured = {step.tensor: math.inf if step.overflows else step.error for step in steps}
    errors: dict[ir.Value, float] = {}
    found = []
    for name, value in values.items():
        before = max((errors.get(each, 0) for each in float_sources(producer(value))), default=0)
        errors[value] = before if (error := measured.get(name)) is None else error
        if errors[value] > max(tolerance, _MAGNIFIED * before):
            found.append(value)
    return found


def _form(value: ir.Value) -> tuple[str, ...]:
    """The ops around a tensor, which are the same in each of a model's layers."""
    makers = (each.producer() for each in float_sources(producer(value)))
    return tuple(map(op, (producer(value), *makers, *readers(value))))


def _neighbours(value: ir.Value) -> dict[str, Position]:
    """A bad tensor's readers, and the nodes that lead to it back to the nearest heavy ops.

    Where digits cancel, the tensor that shows the error is not the one whose rounding caused it.
    """
    layer, distances = [value], dict.fromkeys(readers(value), -1)
    for distance in range(_REACH):
        nodes = [node for each in layer if (node := each.producer()) is not None and node not in distances]
        distances |= dict.fromkeys(nodes, distance)
        layer = [each for node in dict.fromkeys(nodes) if is_plain(node) for each in float_sources(node)]
    return {key(node): (distance, op(node)) for node, distance in distances.items()}


def hold_back(
    title: str, costs: Mapping[T, int], passes: Callable[[set[T]], bool], suspects: Mapping[T, Position] = _NONE
) -> set[T]:
    """Of the keys of `costs`, those to hold back: the last set that passed. All but the suspects are tried first."""
    items, order = list(costs), count()
    kept, total = set(items), sum(costs.values())
    queue: list[tuple[bool, int, int, list[T]]] = []

    def offer(group: list[T], first: bool = False) -> None:
        if (cost := sum(costs[each] for each in group)) > total * _NOT_WORTH_A_ROUND:
            heapq.heappush(queue, (not first, -cost, next(order), group))

    def halve(group: list[T]) -> None:
        positions = sorted({suspects[each] for each in group if each in suspects})
        if (
            len(positions) > 1
            and len(group) >= _FEW_PLACES * len(positions)
            and all(each in suspects for each in group)
        ):
            for position in positions:  # Many places are bad for one reason, so they need the same nodes.
                offer([each for each in group if suspects[each] == position])
        elif len(group) > 1:
            sums = list(accumulate(costs[each] for each in group))
            middle = min(range(1, len(group)), key=lambda index: abs(2 * sums[index - 1] - sums[-1]))
            offer(group[:middle])
            offer(group[middle:])

    if 0 < len(kept.intersection(suspects)) < len(kept):
        offer([each for each in items if each not in suspects], first=True)
        offer([each for each in items if each in suspects])
    else:
        halve(items)
    with stage(title, ROUNDS) as advance:
        for _ in range(ROUNDS):
            if not queue:
                break
            group = heapq.heappop(queue)[-1]
            if passes(kept.difference(group)):
                kept.difference_update(group)
            else:
                halve(group)
            advance()
    return kept
