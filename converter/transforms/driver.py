"""Applying patterns: match, then check, then rewrite.

1. A pattern is offered each node of its root ops, in the main graph and in bodies, in order.
2. Until the check has passed, it only reads the graph.
3. Its rewrite drafts new nodes, and edits no old one. If that finds a near miss after all, the draft is taken back.
4. The driver alone hands the old results' readers to the new ones, and sweeps up.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import onnx_ir as ir

from ..graph.edit import Editor, sweep
from ..graph.nodes import SHAPE_READERS, key, op, origins, stands_for, walk

Match = TypeVar("Match")

LEFT_OUT = "with it the model did not pass its check"


class NearMiss(Exception):
    """The pattern is there, but must be left alone. The message says why."""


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


class Pattern(Generic[Match]):
    """One object serves one pass over a model."""

    kind: ClassVar[str]
    roots: ClassVar[Iterable[str]]
    is_reported: ClassVar[bool] = True

    def visit(self, node: ir.Node) -> None:
        """Gets every node, before any pattern is offered it."""

    def match(self, node: ir.Node) -> Match | None:
        """None if the pattern is not there. It may raise NearMiss."""
        raise NotImplementedError

    def check(self, match: Match) -> None:
        """Raise NearMiss if the match must be left alone."""

    def rewrite(self, match: Match) -> Rewrite:
        raise NotImplementedError

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        """Gets each result once it has been replaced."""


def apply(
    patterns: Sequence[Pattern[Any]],
    editor: Editor,
    nodes: Iterable[ir.Node] | None = None,
    left_out: Container[Instance] = (),
) -> list[Outcome]:
    """One pass over `nodes`, by default all of them. The first pattern to rewrite a node has it."""
    by_root, outcomes = defaultdict(list), []
    for pattern in patterns:
        for root in pattern.roots:
            by_root[root].append(pattern)
    for node in list(walk(editor.model.graph)) if nodes is None else nodes:
        for pattern in patterns:
            pattern.visit(node)
        for pattern in by_root.get(op(node), ()):
            if (outcome := _attempt(pattern, node, editor, left_out)) is not None:
                outcomes += [outcome] * (pattern.is_reported and bool(outcome.op or outcome.why))
                if not outcome.why:
                    break
    sweep(editor.model)
    return outcomes


def _attempt(pattern: Pattern[Any], root: ir.Node, editor: Editor, left_out: Container[Instance]) -> Outcome | None:
    try:
        if (match := pattern.match(root)) is None:
            return None
        pattern.check(match)
        if any(each in left_out for each in (Instance(pattern.kind), *_instances(pattern, root))):
            raise NearMiss(LEFT_OUT)
        with editor.draft() as drafted:
            rewrite = pattern.rewrite(match)
    except NearMiss as miss:
        return Outcome(_instances(pattern, root)[0], key(root), why=str(miss), nodes=origins(root))
    covered = origins(*rewrite.covers)
    outcome = Outcome(_instances(pattern, root)[0], key(root), rewrite.op, nodes=covered, unfused=rewrite.unfused)
    for old, new in rewrite.results.items():
        if new.producer() in drafted:
            editor.replace(old, new)
        else:  # It was there already, and keeps its own name.
            old.replace_all_uses_with(new)
        pattern.replaced(old, new)
    for old, new in rewrite.alike:
        for reader in (each for each in old.consumers() if op(each) in SHAPE_READERS):
            reader.replace_input_with(0, new)
    return outcome


def _instances(pattern: Pattern[Any], root: ir.Node) -> list[Instance]:
    return [Instance(pattern.kind, origin.output) for origin in stands_for(root)]
