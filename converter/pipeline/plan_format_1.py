"""Format 1 has a decision for each node that its release's folds left. This finds the constraints behind them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import onnx_ir as ir
from msgspec import Struct

from amp_lists import OpLists

from ..analysis.flow import downstream
from ..graph.nodes import key, op, origins, walk
from ..precision.plan import Constraints, Refusal

# How format 1 begins each reason for fp32 that follows from the graph and the options. Any other is a constraint.
_FOUND_AGAIN = re.compile(
    "excluded by |a loss is computed |its .* is in the conditional-fp32 list|you put it in |it is in the fp32 list"
    "|an op that is in no list |an unknown op |sequences, optionals |state that is carried |random numbers are "
    r"|the type of its result |its parameters keep |\w+ has no \w+ kernel |cuda leaves this form |the table stays "
    "|the model's own Cast|a branch returns fp32|its widest input is fp32|its input is fp32|it is read in fp32"
    "|the Cast is cheaper |takes probabilities to a Log|computes an angle |takes boxes or |computes boxes, "
    "|computes a shape, |predicts a length, |reads integers that |sums many values|squares values on "
    "|applies a small epsilon"
)


class Decided(Struct):
    output: str
    op: str
    nodes: list[str]
    inputs: list[str]
    precision: Literal["fp16", "bf16", "fp32", "unchanged"]
    rule: str
    reason: str
    low_inputs: list[int]


class FormatOne:
    def __init__(self, rows: Sequence[Decided], scales: Mapping[str, int], lists: OpLists) -> None:
        self._rows, self._scales, self._lists = rows, scales, lists

    def constraints(self, original: ir.Model) -> Constraints:
        outputs = defaultdict(list)
        for node in walk(original.graph):
            outputs[origins(node)[0]].append(key(node))
        held: dict[str, Refusal] = {}
        for row in self._rows:
            if row.precision == "fp32" and not _FOUND_AGAIN.match(row.reason):
                # Two branches may give one name to their nodes.
                found = ([row.output] if row.output in outputs[name] else outputs[name] for name in row.nodes)
                held |= dict.fromkeys(
                    (row.output, *(each for names in found for each in names)), Refusal(row.rule, row.reason)
                )
        return Constraints(scales=self._scales, held=held, roundable=frozenset(self._roundable()))

    def _roundable(self) -> Iterator[str]:
        """Where a node followed its inputs into 16 bits, those that came in fp32 had been seen to bear rounding."""
        low = {row.output for row in self._rows if row.precision in ("fp16", "bf16")}
        for row in self._rows:
            if row.output in low and row.op == "Cast":
                yield row.output
            elif row.output in low and row.rule == "follows" and not row.reason.startswith("the Cast is"):
                inputs = [name for index, name in enumerate(row.inputs) if index in row.low_inputs]
                deciding = inputs if self._lists.kind(row.op) == "widest-type" else inputs[:1]
                yield from (name for name in deciding if name not in low and not name.startswith("constant ["))

    def difference(self, original: ir.Model, folded: ir.Model) -> str | None:
        """Later folds change a node's inputs and merge nodes, so this goes by the names of the original nodes."""
        rows, planned = {row.output: row for row in self._rows}, {name for row in self._rows for name in row.nodes}
        kept = {key(node): op(node) for node in walk(folded.graph)}
        for node in walk(original.graph):
            row = rows.get(name := key(node))
            if row is not None and row.nodes == list(origins(node)) and row.op not in (op(node), kept.get(name)):
                return f"{name!r} is {op(node)} here, and {row.op} in the plan"
        for node in downstream(folded.graph.inputs, lambda _: True):
            if planned.isdisjoint(origins(node)):
                return f"it has no node that makes {key(node)!r}, a {op(node)}"
        present = {name for model in (original, folded) for node in walk(model.graph) for name in origins(node)}
        missing = (row.output for row in self._rows if not present.issuperset(row.nodes))
        return next((f"the model has no node that makes {name!r}" for name in missing), None)
