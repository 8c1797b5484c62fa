"""What all folds share: they take in no node that the user chose, and no tensor that a plan has scaled."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import onnx_ir as ir

from ...analysis.shapes import Dims, Shapes
from ...graph.edit import Editor
from ...graph.nodes import label, producer, readers, stands_for
from ...graph.notes import ORIGINS, PINNED
from ..driver import NearMiss, Pattern, Rewrite


@dataclass(frozen=True)
class Region:
    nodes: Sequence[ir.Node]
    last: ir.Node
    """The one whose result the fold gives."""


class LazyShapes:
    """Symbolic shapes for one pass, worked out only if a fold asks for one."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._shapes: Shapes | None = None

    def around(self, value: ir.Value) -> Shapes:
        """What is known in the value's graph."""
        if self._shapes is None:
            self._shapes = Shapes(self._model)
        self._shapes.unknowns.enter(value.graph)
        return self._shapes

    def __getitem__(self, value: ir.Value) -> Dims | None:
        return self.around(value)[value]

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        if self._shapes is not None:
            self._shapes[new] = self[old]


Guarded = Callable[[], Container[ir.Node]]  # Gives the nodes that a safety rule keeps in fp32.
Found = TypeVar("Found", bound=Region)


class Fold(Pattern[Found]):
    turn: ClassVar[int] = 0
    """Its pass. A layer takes in only the arithmetic that is no part of a norm or an activation."""
    is_optional: ClassVar[bool] = False
    """Whether it is made only for a target that asks for its kind."""

    def __init__(
        self, editor: Editor, scaled: Container[str], held: Container[str], guarded: Guarded, shapes: LazyShapes
    ) -> None:
        self.editor, self.scaled, self.held, self.guarded, self.shapes = editor, scaled, held, guarded, shapes

    def replaced(self, old: ir.Value, new: ir.Value) -> None:
        self.shapes.replaced(old, new)

    def check(self, match: Found) -> None:
        for node in match.nodes:
            if self.is_chosen(node):
                raise NearMiss(f"you made a choice about {label(node)}")
            result = node.outputs[0]
            if node is not match.last and result.name in self.scaled and {*result.consumers()} <= {*match.nodes}:
                raise NearMiss(f"the plan scales {result.name}")

    def require_private(self, match: Found) -> None:
        """For a fold that takes several kernels, and so gains nothing unless the old ones go."""
        inside = set(match.nodes)
        for node in inside - {match.last}:
            result = node.outputs[0]
            if result.is_graph_output() or not inside.issuperset(readers(result)):
                raise NearMiss(f"the result of {label(node)} is read elsewhere")

    def is_chosen(self, node: ir.Node) -> bool:
        return PINNED.of(node)

    def folded(self, match: Found, result: ir.Value, alike: Sequence[ir.Node] = ()) -> Rewrite:
        ORIGINS.set(producer(result), stands_for(*match.nodes))
        shapes = [(node.outputs[0], result) for node in alike]
        return Rewrite({match.last.outputs[0]: result}, producer(result).op_type, match.nodes, shapes)
