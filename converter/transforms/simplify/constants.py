"""Small constants: computed ahead of time, and stored once."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import onnx_ir as ir

from ...analysis.flow import Readers
from ...analysis.shapes import Shapes
from ...analysis.shapes.known import static_sizes
from ...analysis.shapes.rules import slice_bounds
from ...graph.edit import Editor
from ...graph.nodes import array, attribute, op, operands, weight

TINY = 16  # So few elements take no more room than the node that makes them.
_CUTS = ("Slice", "Split")


class ConstantPool:
    def __init__(self, editor: Editor, shapes: Shapes) -> None:
        self.editor, self.shapes = editor, shapes
        self.readers = Readers()
        self._stored: dict[Hashable, ir.Value] = {}

    def get(self, contents: np.ndarray, name: str) -> ir.Value:
        key = _key(contents)
        if key not in self._stored:
            self._stored[key] = self.editor.constant(contents.copy(), name)
        return self._stored[key]

    def share(self, node: ir.Node) -> None:
        """Let the node read the first of several equal constants. Float vectors are weights, and stay apart."""
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype is not None and value.dtype != ir.DataType.STRING:
                contents = array(value, 1 if value.dtype.is_floating_point() else TINY)
                first = value if contents is None else self._stored.setdefault(_key(contents), value)
                if first is not value:
                    node.replace_input_with(index, first)

    def fold(self, node: ir.Node) -> ir.Value | None:
        """The node's result as a constant, unless that makes the file larger by more than one vector."""
        contents = self.shapes.contents(node.outputs[0])
        if contents is None or contents.dtype == object:
            return None
        if contents.size > TINY and not _is_from_vector(node, contents):
            freed = [weight(value) for value in operands(node) if self.readers.is_private(value)]
            if contents.nbytes > sum(tensor.nbytes for tensor in freed if tensor is not None):
                return None
        return self.get(contents, f"{node.outputs[0].name}_folded")

    def fold_transposed(self, node: ir.Node) -> ir.Value | None:
        """A weight that is only read transposed is stored that way. A tied one is not: it would be stored twice."""
        source = node.inputs[0] if op(node) == "Transpose" else None
        tensor = weight(source)
        if source is None or tensor is None or not tensor.dtype.is_floating_point():
            return None
        order = attribute(node, "perm") or range(len(tensor.shape))[::-1]
        if not self.readers.is_private(source) or sorted(order) != list(range(len(tensor.shape))):
            return None
        shape, name = [tensor.shape.numpy()[axis] for axis in order], f"{source.name}_transposed"
        return self.editor.derive(lambda data: data.transpose(order), [source], name, shape=shape)

    def fold_parts(self, node: ir.Node) -> list[ir.Value]:
        """A weight that is only read in parts is stored in parts, as the projections of an attention are."""
        if op(node) not in _CUTS or (tensor := weight(source := operands(node)[0])) is None:
            return []
        cuts = self.readers.few(source) or []
        if not tensor.dtype.is_floating_point() or not cuts or any(op(each) not in _CUTS for each in cuts):
            return []
        parts = (value for each in cuts for value in each.outputs)
        sizes = {value: list(static_sizes(self.shapes[value], tensor.size) or ()) for value in parts}
        if not all(sizes.values()) or sum(map(math.prod, sizes.values())) > tensor.size:
            return []
        if any(value.is_graph_output() for value in sizes):
            return []
        if op(node) == "Split":
            axis = attribute(node, "axis", 0)
            ends = accumulate((sizes[value][axis] for value in node.outputs), initial=0)
            bounds = [[(axis, start, end, 1)] for start, end in pairwise(ends)]
        else:
            bounds = [slice_bounds(self.shapes, node) or []]
        if not all(each and all(isinstance(n, int) for bound in each for n in bound) for each in bounds):
            return []
        if any(step < 0 for *_, step in bounds[0]):  # Going backwards, numpy does not clamp a start as the runtimes do.
            return []
        return [
            self.editor.derive(partial(_cut, each), [source], f"{value.name}_folded", shape=sizes[value])
            for value, each in zip(node.outputs, bounds, strict=True)
        ]


def _cut(bounds: Sequence[tuple[int, int, int, int]], contents: np.ndarray) -> np.ndarray:
    places = [slice(None)] * contents.ndim
    for axis, *ends in bounds:
        places[axis] = slice(*ends)
    return contents[tuple(places)]


def _is_from_vector(node: ir.Node, contents: np.ndarray) -> bool:
    """Whether it is a float for each channel, made from as many. Left to the runtime, it would count as fp32 data."""
    is_vector = contents.dtype.kind == "f" and contents.size in contents.shape
    return is_vector and any(tensor.size == contents.size for tensor in filter(None, map(weight, node.inputs)))


def _key(contents: np.ndarray) -> Hashable:
    return contents.dtype, contents.shape, contents.tobytes()
