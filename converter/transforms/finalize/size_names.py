"""Giving inner tensors' axes one name only where they have one size.

Exports often give one name to input axes that differ. ONNX Runtime hands the names on to inner tensors, lets those of
one shape share a buffer, and fails if it does not fit. Which ones share changes with every rewrite, so an original that
runs is no assurance. The inputs keep their names: in the runtime, a declared name wins over one that is handed on.
"""

import onnx_ir as ir

from ...analysis.shapes import Shapes
from ...analysis.shapes.dims import Dim, symbol
from ...graph.notes import EQUAL_AXES

Axis = tuple[str, int]  # An input's name, and one of its axes.


def separate_size_names(model: ir.Model) -> None:
    """It must run ahead of `guard_sizes`, which clears the record of the axes that are equal."""
    labels = {
        (str(value.name), axis): dim.value
        for value in model.graph.inputs
        for axis, dim in enumerate(value.shape or ())
        if isinstance(dim, ir.SymbolicDim) and dim.value
    }
    sizes = _input_sizes(model, list(labels))
    namesakes: dict[str, list[Dim]] = {}
    for axis, label in labels.items():
        if sizes[axis] not in namesakes.setdefault(label, []):
            namesakes[label].append(sizes[axis])
    namesakes = {label: dims for label, dims in namesakes.items() if len(dims) > 1}
    if not namesakes:
        return
    given = {
        value: [sizes.get((str(value.name), axis)) for axis in range(len(value.shape))]
        for value in model.graph.inputs
        if value.shape is not None
    }
    shapes = Shapes(model, given=given)
    names: dict[Dim, str] = {}
    graph = None
    for node in shapes.nodes():
        if node.graph is not graph:  # A body may prove more sizes equal. The first axis of each name keeps it.
            graph, resolve = node.graph, shapes.unknowns.resolve
            owners = {label: resolve(dims[0]) for label, dims in namesakes.items()}
            others = {each for label, dims in namesakes.items() for each in map(resolve, dims) if each != owners[label]}
        for value in node.outputs:
            if not value.is_graph_output():
                _rename(value, shapes, owners, others, names)


def _input_sizes(model: ir.Model, axes: list[Axis]) -> dict[Axis, Dim]:
    """An unknown for each axis, which it shares with those that the model will be made to require equal."""
    sizes: dict[Axis, Dim] = {axis: symbol(number) for number, axis in enumerate(axes)}
    for one, other, may_be_one in EQUAL_AXES.of(model.graph):
        if not may_be_one and one in sizes and other in sizes and sizes[one] != sizes[other]:
            sizes = {axis: sizes[other] if dim == sizes[one] else dim for axis, dim in sizes.items()}
    return sizes


def _rename(value: ir.Value, shapes: Shapes, owners: dict[str, Dim], others: set[Dim], names: dict[Dim, str]) -> None:
    """`owners` has the size that each shared name still stands for, and `others` the input sizes that lose theirs."""
    dims = shapes[value]
    if dims is None or not isinstance(value.type, ir.TensorType):
        return
    declared = ir.Shape([None] * len(dims)) if value.shape is None else value.shape.copy()
    if len(declared) != len(dims):
        return
    for axis, (old, dim) in enumerate(zip(list(declared), dims, strict=True)):
        if isinstance(old, ir.SymbolicDim) and (dim in others or owners.get(old.value or "", dim) != dim):
            declared[axis] = names.setdefault(dim, f"amp_convert_size_{len(names)}")
            value.shape = declared
