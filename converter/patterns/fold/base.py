"""What all folds share: they take in no node that the user chose, and no tensor that a plan has scaled."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import label, producer, stands_for
from ...graph.notes import ORIGINS, PINNED
from ..driver import NearMiss, Pattern, Rewrite


@dataclass(frozen=True)
class Region:
    nodes: Sequence[ir.Node]
    last: ir.Node
    """The one whose result the fold gives."""


Guarded = Callable[[], Container[ir.Node]]  # Gives the nodes that a safety rule keeps in fp32.
Found = TypeVar("Found", bound=Region)


class Fold(Pattern[Found]):
    turn: ClassVar[int] = 0
    """Its pass. A layer takes in only the arithmetic that is no part of a norm or an activation."""

    def __init__(self, editor: Editor, scaled: Container[str], held: Container[str], guarded: Guarded) -> None:
        self.editor, self.scaled, self.held, self.guarded = editor, scaled, held, guarded

    def check(self, match: Found) -> None:
        for node in match.nodes:
            if self.is_chosen(node):
                raise NearMiss(f"you made a choice about {label(node)}")
            result = node.outputs[0]
            if node is not match.last and result.name in self.scaled and {*result.consumers()} <= {*match.nodes}:
                raise NearMiss(f"the plan scales {result.name}")

    def is_chosen(self, node: ir.Node) -> bool:
        return PINNED.of(node)

    def folded(self, match: Found, result: ir.Value, alike: Sequence[ir.Node] = ()) -> Rewrite:
        ORIGINS.set(producer(result), stands_for(*match.nodes))
        shapes = [(node.outputs[0], result) for node in alike]
        return Rewrite({match.last.outputs[0]: result}, producer(result).op_type, match.nodes, shapes)
