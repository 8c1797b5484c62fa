"""What the stages note on a node, a value or a graph. Notes travel with a clone, and are never written to a file."""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import onnx_ir as ir

T = TypeVar("T")
Owner = ir.Node | ir.Value | ir.Graph


@dataclass(frozen=True)
class Note(Generic[T]):
    name: str
    default: T

    def of(self, owner: Owner) -> T:
        return owner.meta.get(self.name, self.default)

    def set(self, owner: Owner, value: T) -> None:
        owner.meta[self.name] = value


class Origin(NamedTuple):
    """A node of the user's model."""

    name: str
    """What the user calls it."""
    output: str
    """What a plan calls it: unlike a node's name, this one is unique."""


class Dropped(NamedTuple):
    name: str
    op: str
    output: str


class EqualAxes(NamedTuple):
    """Two axes, each as an input's name and an index."""

    axis: tuple[str, int]
    other: tuple[str, int]
    may_be_one: bool
    """Whether the first may be 1 instead."""


# On a node.
ORIGINS: Note[tuple[Origin, ...]] = Note("origins", ())
ALIASES: Note[tuple[str, ...]] = Note("aliases", ())  # Other names that it answers to.
EXCLUDED: Note[str] = Note("excluded", "")  # The user's pattern that keeps it in fp32.
PINNED: Note[bool] = Note("pinned", False)  # The user made a choice about it, so nothing folds across it.
PARAMETERS_FOLDED: Note[bool] = Note("parameters_folded", False)  # Its parameters no longer need fp32.
NEAR_ONE: Note[bool] = Note("near_one", False)  # Its result is a factor near 1, which 16 bits hold at any size.
WIDENED: Note[bool] = Note("widened", False)  # It computes in fp32, but its weights fit 16 bits.

# On any graph.
EQUAL_AXES: Note[tuple[EqualAxes, ...]] = Note("equal_axes", ())  # What its rewrites rest on.

# On the main graph.
DROPPED: Note[tuple[Dropped, ...]] = Note("dropped", ())  # Constants, and nodes that nothing read.
# Those with an axis of -1, or with a size that may be only the exporter's.
DECLARED_SHAPES: Note[tuple[tuple[str, ir.Shape], ...]] = Note("declared_shapes", ())
INFERENCE_FAILURE: Note[str] = Note("inference_failure", "")  # What onnx said, if it could not infer any shape.
