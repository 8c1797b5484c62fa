"""What to give up so that a model that missed its tolerance meets it: nodes in 16 bits, or fusions.

The search starts with all of them held back, which passes, and lets groups go, dearest first. A group that breaks the
model is halved. So one culprit is found in a few rounds, and many take a bounded number.
"""

import heapq
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import accumulate, count
from typing import TypeVar

import onnx_ir as ir

from ..analysis.flow import float_sources, is_plain
from ..graph.nodes import key, readers, walk
from ..progress import stage
from ..transforms.driver import Instance
from .verdict import Verdict

# The search spends the whole allowance, and other inputs will be a little worse than the samples.
_MARGIN = 0.8
_REACH = 8
T = TypeVar("T", bound=Hashable)
ROUNDS = 24
_NOT_WORTH_A_ROUND = 0.002


def nodes_to_widen(low: Mapping[str, int], suspects: set[str], check: Callable[[set[str]], Verdict]) -> set[str] | None:
    """Of the `low` nodes, given with their costs, those to keep in fp32. None if no part passes in 16 bits."""

    def passes(kept: set[str]) -> bool:
        verdict = check(kept)
        return verdict.status != "failed" and (verdict.error or 0) <= verdict.tolerance * _MARGIN

    kept = hold_back("Repairing", low, passes, suspects)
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


def neighbours(model: ir.Model, tensor: str) -> set[str]:
    """A bad tensor's readers, and the nodes that lead to it back to the nearest heavy ops.

    Where digits cancel, the tensor that shows the error is not the one whose rounding caused it.
    """
    layer = [value for node in walk(model.graph) for value in node.outputs if value.name == tensor]
    found = {node for value in layer for node in readers(value)}
    for _ in range(_REACH):
        nodes = {node for value in layer if (node := value.producer()) is not None} - found
        found |= nodes
        layer = [value for node in nodes if is_plain(node) for value in float_sources(node)]
    return set(map(key, found))


def hold_back(
    title: str, costs: Mapping[T, int], passes: Callable[[set[T]], bool], suspects: Collection[T] = ()
) -> set[T]:
    """Of the keys of `costs`, those to hold back: the last set that passed. All but the suspects are tried first."""
    items, order = list(costs), count()
    kept, total = set(items), sum(costs.values())
    queue: list[tuple[bool, int, int, list[T]]] = []

    def offer(group: list[T], first: bool = False) -> None:
        if (cost := sum(costs[each] for each in group)) > total * _NOT_WORTH_A_ROUND:
            heapq.heappush(queue, (not first, -cost, next(order), group))

    def halve(group: list[T]) -> None:
        if len(group) > 1:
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
