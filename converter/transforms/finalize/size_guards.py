"""Making a model fail on input sizes that its rewrites have ruled out. See `analysis/assumptions.py`."""

from collections.abc import Container
from functools import cache

import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.edit import Editor
from ...graph.guards import joined, require_zeros
from ...graph.nodes import SHAPE_READERS, graphs_in, op, operands, rank, walk
from ...graph.notes import EQUAL_AXES
from ..fuse.attention.widths import state_widths

# ONNX Runtime merges a chain of these into one Reshape if the result's shape is static, or drops them as doing nothing.
_MERGED = ("Cast", "Dropout", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def guard_sizes(model: ir.Model) -> None:
    editor, graphs = Editor(model), [each for each in graphs_in(model.graph) if EQUAL_AXES.of(each) and len(each)]
    for graph in graphs:
        _guard(graph, Builder(editor, graph[0]))
        EQUAL_AXES.set(graph, ())
    if graphs:
        state_widths(editor)


def _guard(graph: ir.Graph, builder: Builder) -> None:
    inputs = {value.name: value for value in builder.editor.model.graph.inputs}
    nodes = list(walk(graph))
    read = {value for node in nodes for value in operands(node)}
    carriers = [value for value in reversed(inputs.values()) if value in read and rank(value)]
    if not carriers:
        return
    inside = set(nodes)
    carriers = [value for value in carriers if _keeps_guard(value, inside)] or carriers
    # An optimiser folds the most around a static input. The last of the smallest hides the least from it.
    carrier = min(carriers, key=lambda value: (_is_static(value), abs((rank(value) or 0) - 2)))
    shape = cache(lambda name: builder.add("Shape", inputs[name]))
    size = cache(lambda name, axis: builder.add("Gather", shape(name), [axis]))
    axes, others, flags = zip(*EQUAL_AXES.of(graph), strict=True)
    gaps = []
    for may_be_one in sorted(set(flags)):
        chosen = [index for index, flag in enumerate(flags) if flag == may_be_one]
        sizes, wanted = (joined(builder, [size(*side[i]) for i in chosen]) for side in (axes, others))
        gap = builder.add("Sub", sizes, wanted)
        gaps.append(builder.add("Mul", gap, builder.add("Sub", sizes, 1)) if may_be_one else gap)
    guarded = require_zeros(builder, carrier, gaps, "input_axes_of_one_name_and_all_caches_must_be_equally_long")
    for node in nodes:
        for index in [index for index, value in enumerate(node.inputs) if value is carrier]:
            node.replace_input_with(index, guarded)


def _keeps_guard(value: ir.Value, nodes: Container[ir.Node]) -> bool:
    """Whether one of these nodes needs the value's contents, in a way that leaves a Reshape in front of it in place."""
    for node in (each for each in value.consumers() if each in nodes and op(each) not in SHAPE_READERS):
        result = node.outputs[0]
        if op(node) not in _MERGED:
            return True
        if not _is_static(result) and (result.is_graph_output() or _keeps_guard(result, nodes)):
            return True
    return False


def _is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()
