"""What a definition of an op holds, and what its decompositions are written with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from amp_lists.signatures import signature
from amp_lists.targets import KernelTable

from ..graph.builder import Builder, NearMiss
from ..graph.edit import Editor
from ..graph.nodes import (
    BOOL,
    COMPOSITE_DOMAIN,
    FLOAT,
    INT64,
    TYPE_NAMES,
    attribute,
    op,
    operand,
    operands,
    opset_of,
    producer,
)
from ..graph.notes import Note

# From a node and the shape of each input, by position, to those of its results. None is a shape that is not known.
ShapeRule = Callable[[ir.Node, Sequence[Any]], list[Any]]
# Gives the node's results, in order. None is one that it does not make.
Decomposition = Callable[["Decomposer"], Sequence[ir.Value | None]]

END = 2**31 - 1  # Of any axis, for a Slice.
STORED_AS: Note[ir.DataType | None] = Note("stored_as", None)  # On a rounded tensor of an emulation.


def like_first_input(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    return [inputs[0]]


@dataclass(frozen=True)
class Op:
    is_fused: bool = True
    """Whether it is one of ONNX Runtime's own. onnx knows nothing of those. Their work follows from shapes alone."""
    shapes: ShapeRule | None = like_first_input
    """For a fused op."""
    decompose: Decomposition | None = None
    """It in plainer ops, exactly. For a target that lacks it, and for the CPU."""
    emulate: Decomposition | None = None
    """Where a 16-bit kernel rounds inside, for the targets that call it modelled. With no results, the node stays."""
    runs_on_cpu: bool = True
    is_heavy: bool = False
    is_norm: bool = False
    bias_input: int | None = None
    """Of attention: the input that is added to the scores."""
    offsets_input: int | None = None
    """Of attention: the input with lengths, offsets or a flag for each key."""
    cache_slots: Mapping[int, int] = field(default_factory=dict)
    """Of attention: the inputs that are a past, and the output that each comes out at."""


OPS: dict[str, Op] = {}


def define(name: str, **facts: Any) -> str:
    """Register an op. Returns its name."""
    OPS[name] = Op(**facts)
    return name


def with_width(width: Callable[[ir.Node, Sequence[Any]], Any]) -> ShapeRule:
    """For an op that changes the last axis alone."""
    return lambda node, inputs: [inputs[0] and (*inputs[0][:-1], width(node, inputs))]


def last_size(dims: Any, parts: int = 1) -> int | None:
    return dims[-1] // parts if dims and isinstance(dims[-1], int) and parts > 0 else None


class Decomposer(Builder):
    """Writes one node in other ops, which share the user's choices about it. Decompositions call it `g`."""

    has_empty_rows = True
    """Whether a query of an attention may see no key."""

    def __init__(
        self,
        editor: Editor,
        node: ir.Node,
        kernels: KernelTable | None = None,
        shapes: Callable[[ir.Value], Any] = lambda _: None,
        stores: ir.DataType | None = None,
    ) -> None:
        """`kernels` are the target's. An emulation has none: its node is fp32, and stands for the type `stores`."""
        super().__init__(editor, node)
        self.kernels, self._shapes, self.stores, self._notes = kernels, shapes, stores, node.meta
        self.x, self.dtype = operands(node)[0], node.outputs[0].dtype or FLOAT

    def _insert(self, node: ir.Node) -> None:
        super()._insert(node)
        node.meta.update(self._notes)

    def has(self, *ops: str) -> bool:
        """Whether the target has all of these in the node's type."""
        dtype, kernels = TYPE_NAMES[self.dtype], self.kernels
        return kernels is not None and all(
            kernels.supports(each, 1 if "." in each else self.opset, dtype) for each in ops
        )

    def inputs(self, count: int) -> list[Any]:
        """None for each that is left out. The decomposition knows no later input, so the node must have none."""
        if any(value is not None for value in self.node.inputs[count:]):
            raise NearMiss(f"it has more than {count} inputs")
        return [operand(self.node, index) for index in range(count)]

    def setting(self, name: str, default: Any = None) -> Any:
        """An attribute, or else its schema's default."""
        formal = signature(op(self.node), opset_of(self.node, self.editor.model))
        stated = formal.attributes[name].default if formal and name in formal.attributes else None
        stated = stated.decode() if isinstance(stated, bytes) else stated
        return attribute(self.node, name, default if stated is None else stated)

    def refuse(self, *settings: str) -> None:
        for name in settings:
            if self.setting(name):
                raise NearMiss(f"it has {name}")

    def require_opset(self, least: int) -> None:
        if self.opset < least:
            raise NearMiss(f"that needs --opset {least} or later")

    def dims(self, value: ir.Value, *ranks: int) -> tuple[Any, ...]:
        if (dims := self._shapes(value)) is None:
            raise NearMiss("the rank of an input is not known")
        if ranks and len(dims) not in ranks:
            raise NearMiss(f"an input has {len(dims)} axes")
        return dims

    def width(self, value: ir.Value) -> int:
        if not isinstance(size := self.dims(value)[-1], int):
            raise NearMiss("the last axis of an input is not fixed")
        return size

    def composite(self, name: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.add(f"{COMPOSITE_DOMAIN}.{name}", *filter(None, inputs), **attributes)

    def stored(self, value: ir.Value, name: str | None = None) -> ir.Value:
        """Marks a value that the kernel keeps in the type of its tensors. An emulation rounds it."""
        if self.stores is None:
            return value
        return self.add("Cast", self.add("Cast", value, to=self.stores), name=name, to=FLOAT)

    def rounded(self, number: float) -> float:
        """Like `stored`, for a number."""
        with np.errstate(over="ignore"):
            return number if self.stores is None else float(np.float32(number).astype(self.stores.numpy()))

    def watched(self, value: ir.Value, what: str) -> ir.Value:
        """Like `stored`, for a node that stays. If the value overflows, the node's first input turns to NaN."""
        rounded = self.stored(value, f"{self.node.outputs[0].name} ({what} inside)")
        STORED_AS.set(rounded, self.stores)
        # A NaN is no overflow: the original may have it too, in rows of its own.
        is_infinite = self.add("Greater", self.add("Abs", rounded), float(FLOAT.max))
        count = self.add("ReduceSum", self.cast(is_infinite, FLOAT), keepdims=0)
        zero_or_nan = self.add("Sqrt", self.add("Neg", count))
        self.node.replace_input_with(0, self.add("Add", self.node.inputs[0], zero_or_nan))
        return rounded

    def plus(self, first: ir.Value, *others: ir.Value | None) -> ir.Value:
        """The sum of those that are there, taken in the type of the tensors."""
        for other in filter(None, others):
            first = self.stored(self.add("Add", first, other))
        return first

    def times(self, value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else self.add("Mul", value, factor)

    def columns(self, value: ir.Value, start: int, end: int, step: int = 1) -> ir.Value:
        """A slice of the last axis."""
        return self.add("Slice", value, [start], [end], [-1], [step])

    def parts(self, value: ir.Value, count: int) -> Sequence[ir.Value]:
        """Equal slices of the last axis."""
        return producer(self.add("Split", value, axis=-1, outputs=count)).outputs

    def loop(
        self, count: ir.Value, states: Sequence[ir.Value], step: Callable[..., Sequence[ir.Value]]
    ) -> Sequence[ir.Value]:
        """An fp32 Loop. `step` gets a builder, the step's number and the states. Its further results are stacked."""
        number, goes_on = (ir.val(self.editor.name("step"), dtype, ir.Shape(())) for dtype in (INT64, BOOL))
        old = [ir.val(self.editor.name("state"), FLOAT) for _ in states]
        body = ir.Graph([number, goes_on, *old], [], nodes=[], name=self.editor.name("steps"))
        inside = self.at_end(body)
        body.outputs.extend([inside.add("Identity", goes_on), *step(inside, number, *old)])
        made = self.add("Loop", count, None, *states, dtype=FLOAT, outputs=len(body.outputs) - 1, body=body)
        return producer(made).outputs


def rounded_factors(g: Decomposer) -> list[ir.Value]:
    """The model of a kernel that takes its float attributes in the type of its tensors."""
    for name, each in list(g.node.attributes.items()):
        if each.type == ir.AttributeType.FLOAT:
            g.node.attributes.add(ir.AttrFloat32(name, g.rounded(each.as_float())))
    return []
