"""The fused ops of a model that was already optimised, written exactly in plain ops, for a target that lacks them.

This comes first, so that the later stages see what they would in a plain export. A form with no exact spelling stays.
"""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.shapes import Shapes
from ...graph.edit import Editor
from ...graph.nodes import TYPE_NAMES, is_tensor, op, walk
from ...targets import Target
from ..driver import NearMiss, Pattern, Rewrite, apply
from ..normalise import normalise
from . import activations, attention, layers, norms, quantised
from .writer import Writer

SPELLINGS = activations.SPELLINGS | attention.SPELLINGS | layers.SPELLINGS | norms.SPELLINGS | quantised.SPELLINGS
_OLDEST_OPSET = 11


class FusedOp(Pattern[ir.Node]):
    kind, roots = "fused op", tuple(SPELLINGS)
    has_empty_rows = True

    def __init__(self, editor: Editor, shapes: Shapes, target: Target) -> None:
        self.editor, self.shapes, self.target = editor, shapes, target

    def match(self, node: ir.Node) -> ir.Node | None:
        # Before opset 17, LayerNormalization is one of ONNX Runtime's own.
        return None if op(node) == "LayerNormalization" and self.editor.opset >= 17 else node

    def check(self, match: ir.Node) -> None:
        if self.editor.opset < _OLDEST_OPSET:
            raise NearMiss(f"that needs --opset {_OLDEST_OPSET} or later")
        if not is_tensor(match.outputs[0], *TYPE_NAMES):
            raise NearMiss("its result is not fp32, fp16 or bf16")

    def rewrite(self, match: ir.Node) -> Rewrite:
        add = Writer(match, self.editor, self.target.kernels, self.shapes)
        add.has_empty_rows = self.has_empty_rows
        # A result may be one of the node's inputs, and an output of the graph needs a node of its own.
        made = [add("Identity", each) if each and each in match.inputs else each for each in SPELLINGS[op(match)](add)]
        results = {old: new for old, new in zip(match.outputs, made, strict=False) if new is not None and old.name}
        for value in match.outputs:
            if value not in results and (value.uses() or value.is_graph_output()):
                raise NearMiss(f"its output {value.name!r} is read")
        return Rewrite(results, op(match), [match])

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        self.shapes[new] = self.shapes[old]


def decompose(model: ir.Model, target: Target) -> Iterator[str]:
    """Says what is left, and why."""
    if SPELLINGS.keys().isdisjoint(map(op, walk(model.graph))):
        return
    editor, ops = Editor(model), {value.name: op(node) for node in walk(model.graph) for value in node.outputs}
    outcomes = apply([FusedOp(editor, Shapes(model), target)], editor)
    if made := Counter(each.op.rpartition(".")[2] for each in outcomes if each.op):
        if not any(node.domain == "com.microsoft" for node in walk(model.graph)):
            model.opset_imports.pop("com.microsoft", None)
        normalise(model)
        yield f"Written in plain ops: {', '.join(f'{count} {name}' for name, count in made.items())}."
    for (name, why), count in Counter((ops[each.at], each.why) for each in outcomes if each.why).items():
        yield f"{count} {name} could not be written in plain ops: {why}."


class _Attention(FusedOp):
    roots, has_empty_rows = ("Attention", "com.microsoft.MultiHeadAttention"), False


def take_attention_apart(model: ir.Model, target: Target) -> None:
    """For a shared cache, under which every token sees itself."""
    if any(op(node) in _Attention.roots for node in walk(model.graph)):
        editor = Editor(model)
        apply([_Attention(editor, Shapes(model), target)], editor)
        normalise(model)
