"""A trial is a sample, and the branches that are entered by force while it runs. `Coverage` says what trials reach."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.flow import Owners
from ..errors import CannotRunError
from ..graph.edit import Editor
from ..graph.nodes import attribute, key, op, operands, origins, walk, weight
from ..ops import HEAVY, MOVEMENT
from ..runtime.cpu import Feed, Runner
from ..runtime.execute import LeadIn
from .probes import RangeProbes, observable

# The side that each If takes, by its output in the original.
Forced = frozenset[tuple[str, bool]]


class Trial(NamedTuple):
    feed: Feed
    forced: Forced = frozenset()
    is_given: bool = False
    kind: Literal["usual", "features", "level", "text", "corner"] = "usual"
    """Each of the first four kinds has results of a size of its own. A corner case is rare in use."""
    lead_in: LeadIn | None = None
    """The feed holds the states that the original has after these steps. Each model goes on from its own."""


def twins(nodes: Iterable[ir.Node], original: ir.Model, other: ir.Model) -> dict[str, ir.Node]:
    """By the output of each of the original's nodes: the node that does its work in another model, where it is clear.

    Converters keep a node's name, or the names of its tensors that are no floats, or at least the order of such nodes.
    """
    nodes = list(nodes)
    kinds = set(map(op, nodes))
    ours, theirs = ([node for node in walk(model.graph) if op(node) in kinds] for model in (original, other))

    def marks(group: list[ir.Node]) -> dict[tuple[object, ...], ir.Node]:
        found: dict[tuple[object, ...], list[ir.Node]] = defaultdict(list)
        by_op = {kind: [node for node in group if op(node) == kind] for kind in kinds}
        for node in group:
            exact = operands(node) if op(node) == "If" else node.outputs
            names = tuple(value.name for value in exact if value.dtype and not value.dtype.is_floating_point())
            found[0, op(node), origins(node)].append(node)
            if names:
                found[1, op(node), names].append(node)
        places = {(2, kind, len(each), index): node for kind, each in by_op.items() for index, node in enumerate(each)}
        return {mark: each[0] for mark, each in found.items() if len(each) == 1} | places

    known, wanted, result = marks(theirs), set(nodes), {}
    for mark, node in sorted(marks(ours).items(), key=lambda item: item[0][:1], reverse=True):
        if node in wanted and mark in known:
            result[key(node)] = known[mark]
    return result


def run_trials(
    trials: Sequence[Trial], model: ir.Model, branches: Mapping[str, ir.Node], runner: Runner
) -> list[Feed | CannotRunError]:
    """`branches` are the model's twins of the original's Ifs. The model is as it was afterwards."""
    groups: dict[Forced, list[int]] = defaultdict(list)
    for index, trial in enumerate(trials):
        groups[trial.forced].append(index)
    results: dict[int, Feed | CannotRunError] = {}
    for forced, indices in groups.items():
        sides = {branches[name]: side for name, side in forced if name in branches}
        conditions = {node: node.inputs[0] for node in sides}
        try:
            for node, side in sides.items():
                node.replace_input_with(0, Editor(model).constant(np.array(side), "forced"))
            group = [trials[index] for index in indices]
            runs = runner.attempt(model, [each.feed for each in group], [each.lead_in for each in group])
            results |= zip(indices, runs, strict=True)
        finally:
            for node, condition in conditions.items():
                node.replace_input_with(0, condition)
    return [results[index] for index in range(len(trials))]


class Coverage:
    """Whether the nodes that matter ran: each body was entered, and no heavy op was left with empty tensors."""

    def __init__(self, model: ir.Model, maker: Callable[[ir.Value], str]) -> None:
        """Gives the model probes on the tensors for which `maker` names an op."""
        self._owners = Owners(model)
        made = defaultdict(list)
        for value in observable(model):
            if maker(value) not in {"", "Cast", "ConstantOfShape", "If", *MOVEMENT} and not self._is_dead(value.graph):
                made[value.graph].append(value)
        # One tensor of each group must be seen. Only a heavy op's first result is sure to be read.
        self._groups: list[list[ir.Value]] = []
        for graph, values in made.items():
            heavy = [[value] for value in values if maker(value) in HEAVY and not value.index()]
            if heavy or graph is not model.graph:
                self._groups += heavy or [values]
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
        left = self._groups
        for run in runs:
            if not (left := self._not_in(run, left)):
                break
        return [group[0] for group in left]

    def _not_in(self, run: Feed, groups: list[list[ir.Value]]) -> list[list[ir.Value]]:
        made = self._probes.made(run) if groups else {}
        return [group for group in groups if not any(value.name in made for value in group)]

    def first_to_reach(self, runs: Iterable[Feed]) -> list[int]:
        """The first run, and each that reaches what none before it did."""
        firsts, left = [], self._groups
        for index, run in enumerate(runs):
            unseen = self._not_in(run, left)
            if not index or len(unseen) < len(left):
                firsts.append(index)
            left = unseen
        return firsts

    def ways_in(self, runs: Iterable[Feed]) -> list[Forced]:
        """For each branch with something unseen, the sides that lead there."""
        ways = (
            frozenset((key(node), side) for node, side in self._ifs_around(each.graph)) for each in self.unseen(runs)
        )
        return list(dict.fromkeys(filter(None, ways)))

    def gaps(self, runs: Iterable[Feed], more_data: str) -> list[str]:
        """What did not run, in words. `more_data` is how to ask for samples."""
        gaps: dict[ir.Graph | None, str] = {}
        for value in self.unseen(runs):
            if (owner := self._owners.of(value.graph)) is None:
                where = f"the 16-bit node that makes {value.name!r} got only empty tensors"
            else:
                side = "then" if attribute(owner, "then_branch") is value.graph else "else"
                body = f"{side} branch" if op(owner) == "If" else "body"
                where = f"16-bit nodes in the {body} of {op(owner)} {origins(owner)[0]!r} never ran"
            gaps.setdefault(value.graph, f"{where}; give {more_data} that reaches there")
        return list(gaps.values())
