"""A stored table that is interpolated to a fixed size, as position embeddings are, is stored at that size."""

import math

import numpy as np
import onnx
import onnx_ir as ir

from ...analysis.shapes import Shapes
from ...analysis.shapes.known import static_sizes
from ...graph.nodes import FLOAT, attribute, attributes, is_tensor, op, operand, weight
from ...graph.notes import PINNED
from ...ops import RESHAPES
from .constants import ConstantPool

# With these, each axis is interpolated by itself, and runtimes agree on how.
_PLAIN = {
    "mode": ("cubic", "linear"),
    "coordinate_transformation_mode": ("align_corners", "asymmetric", "half_pixel"),
    "antialias": (0,),
    "axes": (),
    "keep_aspect_ratio_policy": ("stretch",),
}
_LONGEST = 128  # Of an axis that changes: onnx's evaluator is slow.


def resized_table(node: ir.Node, shapes: Shapes, pool: ConstantPool) -> ir.Value | None:
    settings = {"mode": "nearest"} | attributes(node)
    if PINNED.of(node) or any(settings[name] not in plain for name, plain in _PLAIN.items() if name in settings):
        return None
    source, moves = operand(node, 0), []
    while source is not None and pool.readers.is_private(source) and (move := source.producer()) is not None:
        if op(move) not in (*RESHAPES, "Transpose") or (sizes := static_sizes(shapes[source], 1 << 26)) is None:
            return None
        moves.append((op(move) == "Transpose", attribute(move, "perm"), sizes))
        source = move.inputs[0]
    if (
        source is None
        or (table := weight(source)) is None
        or not (is_tensor(source, FLOAT) and pool.readers.is_private(source))
    ):
        return None
    before, after = (static_sizes(shapes[value], table.size) for value in (node.inputs[0], node.outputs[0]))
    # Scales need not be the ratios of the sizes.
    if not before or not after or not math.prod(after) or operand(node, 3) is None:
        return None
    changed = [axis for axis, size in enumerate(before) if size != after[axis]]
    if any(max(before[axis], after[axis]) > _LONGEST or min(before[axis], after[axis]) < 2 for axis in changed):
        return None
    matrices = {axis: _interpolation(before[axis], after[axis], settings) for axis in changed}

    def compute(data: np.ndarray) -> np.ndarray:
        for is_transpose, order, sizes in reversed(moves):
            data = data.transpose(order) if is_transpose else data.reshape(sizes)
        for axis, matrix in matrices.items():
            data = np.moveaxis(np.tensordot(data, matrix, (axis, 0)), -1, axis)
        return np.ascontiguousarray(data, np.float32)

    return pool.editor.derive(compute, [source], f"{source.name}_resized", shape=after)


def _interpolation(before: int, after: int, settings: dict[str, object]) -> np.ndarray:
    """What each old entry gives to each new one."""
    from onnx.reference import ReferenceEvaluator

    node = onnx.helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], **settings)  # type: ignore[arg-type]
    evaluator, sizes = ReferenceEvaluator(node), np.array([after])
    return np.array([evaluator.run(None, {"x": row, "sizes": sizes})[0] for row in np.eye(before)])  # type: ignore[index]
