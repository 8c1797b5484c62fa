"""Applying patterns to a model.

1. A pattern is offered each node of its root ops, in the main graph and in bodies, in order.
2. It drafts new nodes and edits no old one. If it then raises NearMiss, the draft is taken back.
3. The driver alone hands the old results' readers to the new ones, and sweeps up.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import onnx_ir as ir

from ..analysis.shapes import Shapes
from ..graph.builder import Builder, NearMiss
from ..graph.edit import Editor, sweep
from ..graph.nodes import SHAPE_READERS, key, op, origins, stands_for, walk
from ..targets import Target

LEFT_OUT = "with it the model did not pass its check"


class Rewrite(NamedTuple):
    results: Mapping[ir.Value, ir.Value]
    """Each old value, and the one that takes its place."""
    op: str = ""
    """For the report: what was made, and the nodes that it stands for. With no op, it is not reported."""
    covers: Sequence[ir.Node] = ()
    alike: Sequence[tuple[ir.Value, ir.Value]] = ()
    """An old value that a Shape must not keep alive, and an earlier new one of that shape."""
    unfused: str = ""
    """Why the op that was made will run as several kernels all the same, on some card."""
    shifted: Sequence[ir.Value] = ()
    """Those that now hold other numbers. They are renamed, since the check compares tensors of one name."""


class Instance(NamedTuple):
    """One match of a kind of pattern, by an origin of its root. With no origin, every match of that kind."""

    kind: str
    origin: str = ""


@dataclass(frozen=True)
class Outcome:
    """A rewrite that was made, or a near miss."""

    instance: Instance
    at: str  # The root's output.
    op: str = ""  # Empty for a near miss.
    why: str = ""  # Empty unless it is a near miss.
    nodes: tuple[str, ...] = ()
    unfused: str = ""

    @property
    def kind(self) -> str:
        return self.instance.kind


class Context:
    """What the patterns of one pass over a model share."""

    def __init__(self, builder: Builder, target: Target, shapes: Shapes | None = None) -> None:
        self.builder, self.target, self._shapes = builder, target, shapes
        self._graph: ir.Graph | None = builder.editor.model.graph

    @property
    def shapes(self) -> Shapes:
        """What is known in the graph of the node at hand. They are worked out only if a pattern asks."""
        if self._shapes is None:
            self._shapes = Shapes(self.builder.editor.model)
            self.enter(self._graph)
        return self._shapes

    def enter(self, graph: ir.Graph | None) -> None:
        self._graph = graph
        if self._shapes is not None:
            self._shapes.unknowns.enter(graph)

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        if self._shapes is not None:
            self._shapes[new] = self._shapes[old]


class Pattern:
    """One object serves one pass over a model."""

    kind: ClassVar[str]
    """What targets, plans and reports call it."""
    roots: ClassVar[Iterable[str]]
    is_reported: ClassVar[bool] = True

    def __init__(self, context: Context) -> None:
        self.context, self.target, self.editor = context, context.target, context.builder.editor
        self.builder = context.builder
        """The driver moves it in front of each root."""
        self.prepare()

    def prepare(self) -> None:
        """Runs once, before the pass."""

    @property
    def shapes(self) -> Shapes:
        return self.context.shapes

    def visit(self, node: ir.Node) -> None:
        """Gets every node, before any pattern is offered it."""

    def rewrite(self, node: ir.Node) -> Rewrite | ir.Value | None:
        """None if the pattern is not there. A bare value takes the place of the node's result, and is not reported."""
        raise NotImplementedError

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        """Gets each result once it has been replaced."""


def apply(patterns: Sequence[Pattern], left_out: Container[Instance] = ()) -> list[Outcome]:
    """One pass, of patterns with one context. The first of them to rewrite a node has it."""
    context, by_root, outcomes = patterns[0].context, defaultdict(list), []
    for pattern in patterns:
        for root in pattern.roots:
            by_root[root].append(pattern)
    model = context.builder.editor.model
    for node in list(walk(model.graph)):
        context.enter(node.graph)
        for pattern in patterns:
            pattern.visit(node)
        for pattern in by_root.get(op(node), ()):
            if (outcome := _attempt(pattern, node, left_out)) is None:
                continue
            if pattern.is_reported and (outcome.op or outcome.why):
                outcomes.append(outcome)
            if not outcome.why:
                break
    sweep(model)
    return outcomes


def apply_in_turn(patterns: Iterable[type[Pattern]], model: ir.Model, target: Target) -> list[Outcome]:
    """A pass for each, in order."""
    editor = Editor(model)
    return [outcome for each in patterns for outcome in apply([each(Context(Builder(editor), target))])]


def _attempt(pattern: Pattern, root: ir.Node, left_out: Container[Instance]) -> Outcome | None:
    pattern.builder = pattern.context.builder.at(root)
    try:
        with pattern.editor.draft() as drafted:
            if (made := pattern.rewrite(root)) is None:
                return None
            if any(each in left_out for each in (Instance(pattern.kind), *_instances(pattern, root))):
                raise NearMiss(LEFT_OUT)
    except NearMiss as miss:
        return Outcome(_instances(pattern, root)[0], key(root), why=str(miss), nodes=origins(root))
    rewrite = made if isinstance(made, Rewrite) else Rewrite({root.outputs[0]: made})
    covered = origins(*rewrite.covers)
    outcome = Outcome(_instances(pattern, root)[0], key(root), rewrite.op, nodes=covered, unfused=rewrite.unfused)
    for old, new in rewrite.results.items():
        if new.producer() in drafted:
            pattern.editor.replace(old, new)
        else:  # It was there already, and keeps its own name.
            old.replace_all_uses_with(new)
        pattern.context.replaced(old, new)
        pattern.replaced(old, new)
    for value in rewrite.shifted:
        value.name = pattern.editor.name(f"{value.name}_shifted")
    for old, new in rewrite.alike:
        for reader in (each for each in old.consumers() if op(each) in SHAPE_READERS):
            reader.replace_input_with(0, new)
    return outcome


def _instances(pattern: Pattern, root: ir.Node) -> list[Instance]:
    return [Instance(pattern.kind, origin.output) for origin in stands_for(root)]
