"""Exact clean-ups of the fp32 graph, so that the planner and the patterns see each computation once and plainly."""

import onnx_ir as ir

from ...analysis.assumptions import assuming_shapes, record_assumptions
from ...analysis.shapes import ShapeBuilder, Shapes
from ...analysis.shapes.grids import Grids
from ...graph.edit import Editor, sweep
from ...graph.guards import is_size_guard
from ...graph.nodes import op, operands, walk
from ...ops import LAYERS, RECURRENT
from .branches import inline_known_branches
from .constants import ConstantPool
from .index_grids import gather_in_place
from .redundancy import Duplicates, passed_through, resized_fill, softmax_in_place
from .shape_arithmetic import constant_target, earlier_shape, record_shape
from .weights import computed_weight, resized_table

__all__ = ["simplify"]

WIDEST = 256  # onnx-ir copies all of a node's inputs to change one, so a wider node keeps those that it has.
_MOST_ROUNDS = 4  # One If may be known only once another is gone.


def simplify(model: ir.Model, *, trusts_names: bool = False, spares_cpu: bool = False) -> None:
    """Simplify a normalised model in place. The values that remain keep their names."""
    for _ in range(_MOST_ROUNDS):
        _one_round(model, trusts_names=trusts_names, spares_cpu=spares_cpu)
        if not inline_known_branches(model):
            break
        sweep(model)


def _one_round(model: ir.Model, *, trusts_names: bool, spares_cpu: bool) -> None:
    editor = Editor(model)
    shapes = Shapes(model, trusts_names=trusts_names) if trusts_names or spares_cpu else assuming_shapes(model)
    builder, grids = ShapeBuilder(editor, shapes), Grids(shapes)
    constants, duplicates = ConstantPool(editor, shapes), Duplicates(shapes, builder)
    for node in shapes.nodes():
        if len(node.inputs) <= WIDEST:
            constants.share(node)
        if is_size_guard(node) and not trusts_names:
            continue
        constant_target(node, shapes, constants)
        grids.learn(node)
        for value in node.outputs:
            record_shape(value, shapes)
        if not node.outputs or any(value.is_graph_output() for value in node.outputs):
            continue
        builder = builder.at(node)
        better = (
            constants.fold(node)
            or passed_through(node, shapes)
            or constants.fold_transposed(node)
            or (None if spares_cpu else earlier_shape(node, builder))
            or softmax_in_place(node, builder)
            or resized_fill(node, builder)
            or gather_in_place(node, grids, builder)
        )
        results = [better] if better else constants.fold_parts(node) or duplicates.earlier(node)
        for old, new in zip(node.outputs, results, strict=False):
            for reader, index in old.uses():
                if len(reader.inputs) <= WIDEST:
                    reader.replace_input_with(index, new)
    sweep(model)
    # Only now is it plain who reads a table.
    for node in [node for node in walk(model.graph) if op(node) == "Resize" and not node.outputs[0].is_graph_output()]:
        if (table := resized_table(node, shapes, constants)) is not None:
            node.outputs[0].replace_all_uses_with(table)
            sweep(model)
    layers = [node for node in walk(model.graph) if op(node) in (*LAYERS, *RECURRENT)]
    for value in [value for node in layers for value in operands(node)[1:]]:
        if constants.readers.few(value) and (stored := computed_weight(value, shapes, constants)) is not None:
            value.replace_all_uses_with(stored)
    record_assumptions(shapes)
    sweep(model)
