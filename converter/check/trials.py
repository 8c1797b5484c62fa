"""A trial is a sample, and the branches that are entered by force while it runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..errors import CannotRunError
from ..graph.edit import Editor
from ..graph.nodes import key, op, operands, origins, walk
from ..runtime.cpu import Feed, Runner

# The side that each If takes, by its output in the original.
Forced = frozenset[tuple[str, bool]]


class Trial(NamedTuple):
    feed: Feed
    forced: Forced = frozenset()
    is_given: bool = False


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
            for mark in ((0, op(node), origins(node)), *[(1, op(node), names)] * bool(names)):
                found[mark].append(node)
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
            results |= zip(indices, runner.attempt(model, [trials[index].feed for index in indices]), strict=True)
        finally:
            for node, condition in conditions.items():
                node.replace_input_with(0, condition)
    return [results[index] for index in range(len(trials))]
