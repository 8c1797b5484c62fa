"""Whether the nodes that matter ran: each body was entered, and no heavy op was left with empty tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import onnx_ir as ir

from ..analysis.flow import Owners
from ..graph.nodes import attribute, key, op, origins, weight
from ..ops import HEAVY, MOVEMENT
from ..runtime.cpu import Feed
from .probes import RangeProbes, observable
from .trials import Forced


class Coverage:
    """Gives the model probes on the tensors for which `maker` names an op."""

    def __init__(self, model: ir.Model, maker: Callable[[ir.Value], str]) -> None:
        self._owners = Owners(model)
        made = defaultdict(list)
        for value in observable(model):
            if maker(value) not in {"", "Cast", "ConstantOfShape", "If", *MOVEMENT} and not self._is_dead(value.graph):
                made[value.graph].append(value)
        # One tensor of each group must be seen. Only a heavy op's first result is sure to be read.
        self._groups: list[list[ir.Value]] = []
        for graph, values in made.items():
            heavy = [[value] for value in values if maker(value) in HEAVY and not value.index()]
            self._groups += heavy or [values] * (graph is not model.graph)
        self._probes = RangeProbes(model, (value for group in self._groups for value in group))

    def _ifs_around(self, graph: ir.Graph | None) -> Iterator[tuple[ir.Node, bool]]:
        while (owner := self._owners.of(graph)) is not None:
            if op(owner) == "If":
                yield owner, attribute(owner, "then_branch") is graph
            graph = owner.graph

    def _is_dead(self, graph: ir.Graph | None) -> bool:
        conditions = ((weight(node.inputs[0]), side) for node, side in self._ifs_around(graph))
        return any(each is not None and bool(each.numpy().all()) != side for each, side in conditions)

    def unseen(self, runs: Iterable[Feed]) -> list[ir.Value]:
        seen = {name for run in runs for name in self._probes.made(run)}
        return [group[0] for group in self._groups if seen.isdisjoint(value.name for value in group)]

    def ways_in(self, runs: Iterable[Feed]) -> list[Forced]:
        """For each branch with something unseen, the sides that lead there."""
        ways = (
            frozenset((key(node), side) for node, side in self._ifs_around(each.graph)) for each in self.unseen(runs)
        )
        return list(dict.fromkeys(filter(None, ways)))

    def gaps(self, runs: Iterable[Feed]) -> list[str]:
        """What did not run, in words."""
        gaps: dict[ir.Graph | None, str] = {}
        for value in self.unseen(runs):
            if (owner := self._owners.of(value.graph)) is None:
                where = f"the 16-bit node that makes {value.name!r} got only empty tensors"
            else:
                side = "then" if attribute(owner, "then_branch") is value.graph else "else"
                body = f"{side} branch" if op(owner) == "If" else "body"
                where = f"16-bit nodes in the {body} of {op(owner)} {origins(owner)[0]!r} never ran"
            gaps.setdefault(value.graph, f"{where}; give --data that reaches there")
        return list(gaps.values())
