"""Convolutions, and all between them, with their channels last: the layout of GroupNorm's kernel and of tensor cores.

1. A region is a set of nodes that can work in that layout, joined by the images that they hand on.
2. It changes over if that takes no more Transposes than it saves. Each node is rewritten between two Transposes.
3. Those of neighbours cancel, and so do those with which the model itself goes between images and tokens.
4. The Transposes of a detour are no saving: the runtime drops them by itself.

The result no longer loads on the CPU. So a model with no GroupNorm changes only if it saves several Transposes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...analysis.flow import components
from ...analysis.shapes import Shapes
from ...analysis.shapes.rules import BROADCASTING, slice_bounds
from ...graph.nodes import (
    FLOAT,
    TO_FIRST,
    TO_LAST,
    array,
    attribute,
    attributes,
    is_transpose,
    op,
    operand,
    operands,
    producer,
    readers,
    walk,
    weight,
)
from ...ops import ELEMENTWISE
from ...ops.layers import NHWC_CONV
from ...ops.norms import GROUP_NORM
from ..driver import Rewrite
from .base import Fusion, Phase, uncast
from .layout import View, fresh_axes, in_order, leaves, moved, stored_last, to_last, trace_back, whole

_ARITHMETIC = ("Add", "Div", "Max", "Min", "Mul", "PRelu", "Sub", "Sum")
_WITH_AXES = ("Concat", "Pad", "Resize", "Slice", "Split")
_ANY_LAYOUT = ELEMENTWISE | BROADCASTING | {"Cast", "Concat", "Exp", "Log", "Pad", "Slice", "Split", "Sqrt", "Where"}
_WORTH_IT = 4  # Transposes.


class ChannelsLast(Fusion):
    kind, roots = "channels last", (*ELEMENTWISE, *_ARITHMETIC, *_WITH_AXES, "Conv", "Transpose")
    phase = Phase.LAYOUT

    def prepare(self) -> None:
        self._chosen = self._choose() if self.builder.has(NHWC_CONV) else set()

    def _choose(self) -> set[ir.Node]:
        nodes = list(walk(self.builder.editor.model.graph))
        has_norm = any(op(node) == GROUP_NORM for node in nodes)
        if not any(op(node) == "Conv" for node in nodes) or not (has_norm or "Transpose" in map(op, nodes)):
            return set()
        dropped = _detours(nodes, self.shapes)
        able = dict.fromkeys(node for node in self.shapes.nodes() if node in dropped or self._is_able(node))
        cancelled = {each for node in self.shapes.nodes() if op(node) == "Transpose" for each in self._undone(node)}
        links = ((node, value.producer()) for node in able for value in self._images(node))
        chosen, total = set[ir.Node](), 0
        for region in components(able, links):
            self.shapes.unknowns.enter(region[0].graph)
            saved, convolutions = self._saved(region, cancelled), sum(op(node) == "Conv" for node in region)
            # On the other layout, a convolution transposes inside.
            if saved + convolutions > 0 if has_norm else saved >= convolutions > 0:
                chosen.update(node for node in region if node not in dropped)
                total += saved
        return chosen if has_norm or total >= _WORTH_IT else set()

    def _saved(self, region: list[ir.Node], cancelled: set[tuple[ir.Value, ir.Node]]) -> int:
        """The Transposes that go, less those that come."""
        inside, saved = set(region), 0
        entries = {value: node for node in region for value in self._images(node) if value.producer() not in inside}
        for value, node in entries.items():
            found = stored_last(value, node, self.builder)
            saved += -1 if found is None else op(value.producer()) in ("Reshape", "Transpose")
        for value in (value for node in region for value in node.outputs):
            exits = [(value, node) in cancelled for node in readers(value) if node not in inside]
            saved += sum(exits) - (value.is_graph_output() or not all(exits))
        return saved

    def _undone(self, transpose: ir.Node) -> Iterator[tuple[ir.Value, ir.Node]]:
        """Each image that the Transpose gives with its channels last, and the reader that leads there."""
        axes = fresh_axes(self.shapes[transpose.outputs[0]] or ())
        for view in whole(trace_back(View(transpose.outputs[0], axes), transpose, self.shapes))[1:] if axes else ():
            if len(view.axes) == 4 and leaves(*(view.axes[axis] for axis in TO_LAST)) == leaves(*axes):
                yield view.value, view.nodes[-1]

    def _images(self, node: ir.Node) -> list[ir.Value]:
        """The inputs that have the layout, and are no constants."""
        data = operands(node)[: None if op(node) in (*_ARITHMETIC, "Concat") else 1]
        return [value for value in data if weight(uncast(value)) is None]

    def _is_able(self, node: ir.Node) -> bool:
        shapes, name = self.shapes, op(node)
        if name not in self.roots or name == "Transpose" or not self._images(node):
            return False
        if any(len(shapes[value] or ()) != 4 or value.dtype != self.builder.dtype for value in node.outputs):
            return False
        if any(shapes[value] is None for value in operands(node)):
            return False
        match name:
            case "Conv":
                return weight(uncast(node.inputs[1])) is not None
            case "Pad":
                pads = shapes.integers(node, 1, "pads")
                return pads is not None and len(pads) == 8 and operand(node, 3) is None
            case "Resize":  # The other modes take the last two axes alone.
                is_plain = attribute(node, "coordinate_transformation_mode") != "tf_crop_and_resize"
                is_nearest = attribute(node, "mode", "nearest") == "nearest" and len(node.inputs) > 2
                is_known = operand(node, 3) is not None or array(operand(node, 2)) is not None
                return is_plain and is_nearest and is_known and "axes" not in node.attributes
            case "Slice":
                return len(node.inputs) > 1 and slice_bounds(shapes, node) is not None
        return True

    def rewrite(self, node: ir.Node) -> Rewrite | ir.Value | None:
        if node not in self._chosen:
            return self._without_transposes(node) if self._chosen and op(node) == "Transpose" else None
        builder, is_conv, (inputs, settings) = self.builder, op(node) == "Conv", self._arguments(node)
        shapes = [moved(builder.dims(value), TO_LAST) for value in node.outputs]
        first = builder.fused(
            NHWC_CONV if is_conv else op(node), inputs, shapes[0], [node], outputs=len(shapes), **settings
        )
        twin = producer(first)
        twin.domain = twin.domain or node.domain  # A composite stays one.
        results = {
            old: builder.add("Transpose", builder.declare(new, dims), perm=TO_FIRST)
            for old, new, dims in zip(node.outputs, twin.outputs, shapes, strict=True)
        }
        return Rewrite(results, NHWC_CONV if is_conv else "", [node])

    def _without_transposes(self, node: ir.Node) -> ir.Value | None:
        """The node's result from an earlier tensor that holds it in the same order."""
        builder, result = self.builder, node.outputs[0]
        if (dims := self.shapes[result]) is None or builder.sources(dims) is None:
            return None
        axes = fresh_axes(dims)
        if (earlier := in_order(trace_back(View(result, axes), node, self.shapes)[2:], axes)) is None:
            return None
        same = builder.reshape(earlier.value, dims)
        return builder.add("Identity", same) if result.is_graph_output() else same

    def _arguments(self, node: ir.Node) -> tuple[list[ir.Value | None], dict[str, Any]]:
        builder, name, settings = self.builder, op(node), attributes(node)
        count = len(node.inputs) if name in (*_ARITHMETIC, "Concat") else 2 if name == "Conv" else 1
        inputs = [*(to_last(value, builder) for value in operands(node)[:count]), *node.inputs[count:]]
        if name == "Conv":  # Left out, the runtime's inference would read it off the weight in the old layout.
            settings["kernel_shape"] = list(builder.dims(node.inputs[1])[2:])
        elif name in ("Concat", "Split"):
            settings["axis"] = TO_FIRST[settings.get("axis", 0)]
        elif name == "Pad":
            pads = np.reshape(self.shapes.integers(node, 1, "pads") or [], (2, 4))[:, TO_LAST].ravel().tolist()
            if "pads" in settings:
                settings["pads"] = pads
            else:
                inputs[1] = builder.constant(pads)
        elif name == "Resize":
            if (scales := array(node.inputs[2])) is not None and scales.size:
                inputs[2] = builder.constant(scales[TO_LAST].tolist(), FLOAT)
            if (sizes := operand(node, 3)) is not None:
                inputs[3] = builder.add("Gather", sizes, TO_LAST)
        elif name == "Slice":
            axes = [TO_FIRST[axis] for axis, *_ in slice_bounds(self.shapes, node) or ()]
            inputs[3:4] = [builder.constant(axes, operands(node)[1].dtype or ir.DataType.INT64)]
        return inputs, settings


def _detours(nodes: Sequence[ir.Node], shapes: Shapes) -> set[ir.Node]:
    """The stretches that put an image's channels last, and first again, around ops that work in either layout.

    Exports from channels-last frameworks have one between any two convolutions.
    """

    def images(node: ir.Node) -> list[ir.Value]:
        return [each for each in operands(node) if weight(uncast(each)) is None and len(shapes[each] or ()) == 4]

    starts = {node for node in nodes if is_transpose(node, TO_LAST)}
    ends = {node for node in nodes if is_transpose(node, TO_FIRST)}
    steps = [node for node in nodes if (op(node) in _ANY_LAYOUT and images(node)) or node in ends]
    links = ((node, value.producer()) for node in steps for value in images(node) if value.producer() not in ends)
    found = set[ir.Node]()
    for stretch in components([*starts, *steps], links):
        inside = set(stretch)
        sources = (value.producer() for node in inside - starts for value in images(node))
        results = [value for node in inside - ends for value in node.outputs]
        is_closed = all(inside.issuperset(readers(value)) and not value.is_graph_output() for value in results)
        if is_closed and inside.issuperset(sources):
            found |= inside
    return found
