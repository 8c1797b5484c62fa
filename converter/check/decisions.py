"""Where a graph decides, a near tie flips in any precision, and all that follows is then another result.

So each decision is judged on the tensors that it is made from, and the converted model goes on with the original's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..analysis.flow import float_sources, learned
from ..graph.builder import Builder
from ..graph.edit import Editor
from ..graph.nodes import MASKING, attribute, attributes, is_tensor, key, op, operands, weight
from ..runtime.cpu import Feed
from ..runtime.memory import PLAIN_TYPES
from .compare import FLIPS, Finding, error, judge
from .parts import Partition, Parts

_RANKING = ("ArgMax", "ArgMin", "Hardmax", "TopK")
_QUANTISING = ("DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft.QuantizeLinear")
_OTHERS = (
    *("Bernoulli", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Multinomial"),
    *("NonMaxSuppression", "Round", "Sign"),
)


def _loops(model: ir.Model) -> dict[ir.Graph | None, ir.Node]:
    """By its body: each Loop of the main graph."""
    return {attribute(node, "body"): node for node in model.graph if op(node) == "Loop"}


def deciding_nodes(model: ir.Model, *, in_loops: bool) -> list[ir.Node]:
    """Sizes and indices that no layer predicts must come out exactly, so they are left out."""
    # What a loop's end depends on is left out too: that it ends is to be seen.
    steps = [
        node
        for body in _loops(model)
        if in_loops and body
        for node in body
        if op(node) in (*_RANKING, *_QUANTISING, "Multinomial")
    ]
    nodes = [*model.graph, *steps]
    predicted = learned(model) | {n: None for n in nodes if op(n) in _QUANTISING and weight(n.inputs[0]) is None}

    def decides(node: ir.Node) -> bool:
        dtype = node.outputs[0].dtype
        rounds = op(node) == "Cast" and dtype is not None and not dtype.is_floating_point()
        is_plain = all(is_tensor(value, *PLAIN_TYPES) for value in (*operands(node), *node.outputs))
        return (rounds or op(node) in (*_RANKING, *_QUANTISING, *_OTHERS)) and bool(float_sources(node)) and is_plain

    return [node for node in nodes if node in predicted and decides(node)]


def _decided(node: ir.Node) -> Sequence[ir.Value]:
    """TopK's values are no decision: they are taken again at the indices that it chose."""
    return node.outputs[op(node) == "TopK" :]


def _name(decision: str, side: str, index: int) -> str:
    return f"amp_convert.{side}.{index}.{decision}"


def expose(model: ir.Model, nodes: Mapping[str, ir.Node]) -> None:
    """Give the model outputs with what each node, named by its decision, reads and decides: in a loop, at each step."""
    builder, loops = Builder(Editor(model)), _loops(model)
    for decision, node in nodes.items():
        for side, values in (("read", operands(node)), ("decided", _decided(node))):
            for index, value in enumerate(values):
                result = builder.after(node.outputs[0]).add("Identity", value)
                if node.graph is not None and (loop := loops.get(node.graph)) is not None:
                    node.graph.outputs.append(result)
                    loop.resize_outputs(len(loop.outputs) + 1)
                    (result := loop.outputs[-1]).type = value.type
                result.name = _name(decision, side, index)
                model.graph.outputs.append(result)


def pin(model: ir.Model, nodes: Mapping[str, ir.Node]) -> None:
    """Let the model take each decision as an input. It still shows its own."""
    editor = Editor(model)
    for decision, node in nodes.items():
        add = Builder(editor, node).add
        for index, value in enumerate(_decided(node)):
            model.graph.inputs.append(given := ir.Value(name=_name(decision, "given", index), type=value.type))
            if node.graph is not None and node.graph is not model.graph:
                step = add("Reshape", node.graph.inputs[0], [])
                given = add("Gather", given, step)
            editor.replace(value, add("Identity", given))
        if op(node) == "TopK" and editor.opset >= 11:
            picked = add("GatherElements", node.inputs[0], given, axis=attribute(node, "axis", -1))
            editor.replace(node.outputs[0], picked)
    expose(model, nodes)


class Decisions:
    """Those of the original, on each trial."""

    def __init__(self, original: ir.Model, nodes: Sequence[ir.Node], runs: Sequence[Feed]) -> None:
        self._main = original.graph
        self.nodes, self._runs = {key(node): node for node in nodes}, runs
        self.parts = Parts(original, (value for node in nodes for value in _decided(node)))

    def matching(self, twins: Mapping[str, ir.Node], model: ir.Model) -> dict[str, ir.Node]:
        """The twins that decide in the same way."""
        loops = _loops(model)

        def form(node: ir.Node, main: ir.Graph) -> object:
            return node.graph is main, attributes(node), len(operands(node)), [value.dtype for value in _decided(node)]

        return {
            name: node
            for name, node in twins.items()
            if (node.graph is model.graph or node.graph in loops)
            and form(node, model.graph) == form(self.nodes[name], self._main)
        }

    def given(self, trial: int) -> Feed:
        return {
            _name(decision, "given", index): self._runs[trial][_name(decision, "decided", index)]
            for decision, node in self.nodes.items()
            for index in range(len(_decided(node)))
        }

    def judge(self, actual: Sequence[Feed], tolerance: float) -> Iterator[tuple[str, Finding]]:
        """A finding for each tensor that a pinned decision is made from."""
        blank = [None] * len(actual)
        for decision, node in self.nodes.items():
            if _name(decision, "read", 0) not in actual[0]:
                continue
            is_stacked = node.graph is not self._main
            flips = (
                max(_flips(node, decision, *runs, is_stacked) for runs in zip(self._runs, actual, strict=True)) / FLIPS
            )
            for index, value in enumerate(operands(node)):
                wanted, found = ([run[_name(decision, "read", index)] for run in runs] for runs in (self._runs, actual))
                finding = judge(wanted, found, tolerance, Partition((self.parts.part(value),)), blank, blank)
                yield f"{value.name} (into {op(node)})", finding._replace(error=max(finding.error, flips * (not index)))


def _flips(node: ir.Node, decision: str, expected: Feed, actual: Feed, is_stacked: bool) -> float:
    """The share by which the model's own decisions differ. A close operand may still have lost what decides."""
    if op(node) in _QUANTISING:
        return 0.0
    wanted, found = (
        run[_name(decision, "read" if op(node) in _RANKING else "decided", 0)] for run in (expected, actual)
    )
    if op(node) == "NonMaxSuppression":
        ours, theirs = ({tuple(row) for row in each.tolist()} for each in (wanted, found))
        return max(len(ours - theirs) - 1, len(theirs - ours) - 1, 0) / max(len(ours), 1)
    if wanted.shape != found.shape:
        return math.inf
    if op(node) not in _RANKING or not wanted.size:
        return max(int(np.sum(wanted != found)) - 1, 0) / max(wanted.size, 1)
    # An order rests on the differences along its axis.
    axis, counted = attribute(node, "axis", 0 if op(node).startswith("Arg") else -1), np.abs(wanted) < -MASKING
    axis += is_stacked and axis >= 0
    count = np.maximum(counted.sum(axis, keepdims=True), 1)
    kept = (np.where(counted, each, 0).astype(np.float64) for each in (wanted, found))
    return error(*(counted * (each - each.sum(axis, keepdims=True) / count) for each in kept))
