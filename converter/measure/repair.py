"""Find a cheap set of nodes to keep in fp32, so that a model that missed its tolerance meets it.

The search starts with every node in fp32, which passes, and hands groups of nodes back to 16 bits, dearest first. A
group that breaks the tolerance is halved. The first group is all but the neighbours of the first bad tensor, so a
fault with one cause is settled at once, and one that is spread over the model takes a bounded number of rounds.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, count

import onnx_ir as ir

from ..graph.flow import float_sources, is_plain
from ..graph.nodes import key, readers, walk
from ..progress import stage
from .verdict import Verdict

ROUNDS = 24
# The search spends the whole allowance, and other inputs will be a little worse than the samples.
_MARGIN = 0.8
_REACH = 8
_NOT_WORTH_A_ROUND = 0.002


def repair(
    low: Sequence[str], suspects: set[str], costs: Mapping[str, int], check: Callable[[set[str]], Verdict]
) -> set[str] | None:
    """Of the `low` nodes, those to keep in fp32. None if no part of the model passes in 16 bits."""
    kept, queue, order = set(low), [], count()  # type: ignore[var-annotated]
    total = sum(costs[name] for name in low)

    def offer(group: list[str], first: bool = False) -> None:
        if (cost := sum(costs[name] for name in group)) > total * _NOT_WORTH_A_ROUND:
            heapq.heappush(queue, (not first, -cost, next(order), group))

    def halve(group: list[str]) -> None:
        if len(group) > 1:
            sums = list(accumulate(costs[name] for name in group))
            middle = min(range(1, len(group)), key=lambda index: abs(2 * sums[index - 1] - sums[-1]))
            offer(group[:middle])
            offer(group[middle:])

    if 0 < len(suspects & kept) < len(kept):
        offer([name for name in low if name not in suspects], first=True)
        offer([name for name in low if name in suspects])
    else:
        halve(list(low))
    with stage("Repairing", ROUNDS) as advance:
        for _ in range(ROUNDS):
            if not queue:
                break
            group = heapq.heappop(queue)[-1]
            verdict = check(kept.difference(group))
            if verdict.status == "passed" and (verdict.error or 0) <= verdict.tolerance * _MARGIN:
                kept.difference_update(group)
            else:
                halve(group)
            advance()
    return kept if len(kept) < len(low) else None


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
