"""Ops that the target lacks, as their decompositions. A form that has no exact one stays."""

from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from ...analysis.shapes import Shapes
from ...graph.builder import Builder
from ...graph.edit import Editor
from ...graph.nodes import FLOAT, TYPE_NAMES, is_tensor, op, walk
from ...graph.notes import PINNED
from ...ops.attention import ATTENTION, MULTI_HEAD_ATTENTION
from ...ops.base import OPS, Decomposer
from ...ops.norms import LAYER_NORM
from ...ops.standard import OFTEN_MISSING
from ...targets import Target
from ..driver import Context, NearMiss, Outcome, apply
from ..fuse.attention.empty_rows import beyond_guards
from ..fuse.attention.faults import faulty_attention
from ..fuse.attention.kernels import with_slow_masks
from ..normalise import normalise
from .base import Legalization

_OLDEST_OPSET = 11  # From here on, the decompositions of the fused ops mean the same.


class MissingOp(Legalization):
    kind, roots = "missing op", OFTEN_MISSING

    def applies(self, node: ir.Node) -> bool:
        is_missing = not self.target.kernels.has_kernel(op(node), self.editor.opset, {})
        return is_missing and (op(node) == "Size" or is_tensor(node.inputs[0], FLOAT))

    def write(self, g: Decomposer) -> Sequence[ir.Value | None]:
        decomposition = OPS[op(g.node)].decompose
        assert decomposition is not None
        return decomposition(g)


class _FusedOp(MissingOp):
    kind, roots = "fused op", tuple(name for name, each in OPS.items() if each.decompose and name not in OFTEN_MISSING)

    def applies(self, node: ir.Node) -> bool:
        return op(node) not in self.target.keeps_fused and (op(node) != LAYER_NORM or self.editor.opset < 17)

    def check(self, node: ir.Node) -> None:
        if self.editor.opset < _OLDEST_OPSET:
            raise NearMiss(f"that needs --opset {_OLDEST_OPSET} or later")
        if not is_tensor(node.outputs[0], *TYPE_NAMES):
            raise NearMiss("its result is not fp32, fp16 or bf16")


class _CausalAttention(_FusedOp):
    roots = (ATTENTION, MULTI_HEAD_ATTENTION)

    def write(self, g: Decomposer) -> Sequence[ir.Value | None]:
        g.has_empty_rows = False
        return super().write(g)


def decompose(model: ir.Model, target: Target) -> Iterator[str]:
    """For a model that was already optimised, so that later stages see a plain export. Says what is left, and why."""
    ops = {value.name: op(node) for node in walk(model.graph) for value in node.outputs}
    outcomes = _apply(_FusedOp, model, target)
    if made := Counter(each.op.rpartition(".")[2] for each in outcomes if each.op):
        if not any(node.domain == "com.microsoft" for node in walk(model.graph)):
            model.opset_imports.pop("com.microsoft", None)
        yield f"Written in plain ops: {', '.join(f'{count} {name}' for name, count in made.items())}."
    for (name, why), count in Counter((ops[each.at], each.why) for each in outcomes if each.why).items():
        yield f"{count} {name} could not be written in plain ops: {why}."


def decompose_attention(model: ir.Model, target: Target) -> None:
    """For a shared cache, under which every token sees itself."""
    _apply(_CausalAttention, model, target)


def decompose_to_fuse_again(model: ir.Model, target: Target, *, fuses: bool) -> None:
    """The model's own attention ops whose empty rows no guard reaches, or whose kernel is slow or faulty."""
    nodes = beyond_guards(model)
    if fuses:
        nodes |= with_slow_masks(model, target) | {node for node, _ in faulty_attention(model, target, fuses=True)}

    class Chosen(_FusedOp):
        def applies(self, node: ir.Node) -> bool:
            return node in nodes and not PINNED.of(node) and target.kernels.has_kernel(op(node), 1, {})

    if nodes:
        _apply(Chosen, model, target)


def _apply(pattern: type[_FusedOp], model: ir.Model, target: Target) -> list[Outcome]:
    if set(pattern.roots).isdisjoint(map(op, walk(model.graph))):
        return []
    outcomes = apply([pattern(Context(Builder(Editor(model)), target, Shapes(model)))])
    if any(each.op for each in outcomes):
        normalise(model)
    return outcomes
