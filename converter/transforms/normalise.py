"""Bring any valid model into the one form that the later stages expect, and back into its own form at the end."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ..analysis.shapes import shapes_of
from ..analysis.types import infer_types
from ..errors import InputError
from ..files.blame import blaming
from ..files.save import skeleton
from ..files.validate import check_nodes
from ..graph.builder import Builder
from ..graph.edit import Editor, sweep
from ..graph.nodes import (
    COMPOSITE_DOMAIN,
    attribute,
    bodies,
    graphs_in,
    key,
    label,
    op,
    origins,
    producer,
    rank,
    values_of,
    walk,
)
from ..graph.notes import ALIASES, DECLARED_SHAPES, DROPPED, ORIGINS, Dropped, Origin

_CALLER = "amp_convert.caller."
_ALONG_AXIS = (
    *("ArgMax", "ArgMin", "Concat", "Flatten", "Gather", "GatherElements", "Hardmax", "LayerNormalization"),
    *("LogSoftmax", "LpNormalization", "RMSNormalization", "ScatterElements", "Softmax", "Split", "TopK"),
)


def normalise(model: ir.Model) -> None:
    """Sort, inline functions, make names unique, lift constants into the main graph and give every value a type."""
    model.graph.sort()
    _inline_functions(model)
    with blaming(model):
        _normalise_inlined(model)


def normalised_copy(model: ir.Model) -> ir.Model:
    model.graph.sort()  # Cloning needs it, and it changes no meaning.
    normalise(model := model.clone())
    return model


def _normalise_inlined(model: ir.Model) -> None:
    editor = Editor(model)
    _make_names_unique(model, editor)
    _label_nodes(model)
    labelled = {node: Dropped(origins(node)[0], op(node), key(node)) for node in walk(model.graph)}
    _lift_constants(model, editor)
    sweep(model)
    # The user may still name a Constant or an unread node, and ask what became of it.
    kept = set(walk(model.graph))
    dropped = (each for node, each in labelled.items() if node not in kept)
    DROPPED.set(model.graph, (*DROPPED.of(model.graph), *dropped))
    _forget_negative_sizes(model)
    infer_types(model)
    for node in list(walk(model.graph)):
        _plainest_form(node, editor)
    _forget_traced_sizes(model)
    _check_axes(model.graph)


def denormalise(model: ir.Model) -> None:
    """Undo what was only for the stages' sake."""
    sweep(model)
    model.opset_imports.pop(COMPOSITE_DOMAIN, None)
    declared = dict(DECLARED_SHAPES.of(model.graph))
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = declared.get(str(value.name), value.shape)
    if model.ir_version < 4:
        model.graph.inputs.extend([value for value in model.graph.initializers.values() if not value.is_graph_input()])


def _forget_negative_sizes(model: ir.Model) -> None:
    """Some exporters write a dynamic axis as -1, and onnx's inference would compute with that as a size."""
    main, declared = model.graph, dict(DECLARED_SHAPES.of(model.graph))
    for graph in graphs_in(model.graph):
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if value.shape is not None and any(isinstance(dim, int) and dim < 0 for dim in value.shape):
                if graph is main and (value.is_graph_input() or value.is_graph_output()):
                    declared[str(value.name)] = value.shape
                value.shape = ir.Shape([None if isinstance(dim, int) and dim < 0 else dim for dim in value.shape])
    DECLARED_SHAPES.set(main, tuple(declared.items()))


def _check_axes(graph: ir.Graph) -> None:
    """Of the main graph, since a body may be one that never runs at these ranks."""
    for node in (node for node in graph if op(node) in _ALONG_AXIS and node.inputs):
        axis, count = attribute(node, "axis"), rank(node.inputs[0])
        if isinstance(axis, int) and count and not -count <= axis < count + (op(node) == "Flatten"):
            raise InputError(f"{label(node)} has axis {axis}, and its input has {count} axes; export the model again")


def _forget_traced_sizes(model: ir.Model) -> None:
    """An exporter may declare the sizes of its trace, which hold for no other input. Keep those that are proved.

    The runtime plans its buffers by those of a Loop's state, and the nodes that read an output would rely on its own.
    """
    graph = model.graph
    loops = [body for node in walk(graph) if op(node) == "Loop" for body in bodies(node)]
    states = [value for body in loops for value in (*body.inputs[2:], *body.outputs[1 : len(body.inputs) - 1])]
    read = [value for value in graph.outputs if value.uses() and value.producer()]
    outputs = [value for value in read if any(isinstance(dim, int) for dim in value.shape or ())]
    if not states and not outputs:
        return
    shapes, forgotten = shapes_of(model), {}
    for value in states:
        if value.shape is not None and isinstance(value.type, ir.TensorType):
            proven = dims if len(dims := shapes[value] or ()) == len(value.shape) else [None] * len(value.shape)
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in proven])
    for value in outputs:
        if value.shape is not None and len(proven := shapes[value] or ()) == len(value.shape):
            pairs = zip(value.shape, proven, strict=True)
            kept = [None if isinstance(dim, int) and dim != real else dim for dim, real in pairs]
            if kept != list(value.shape):
                forgotten[str(value.name)], value.shape = value.shape, ir.Shape(kept)
    DECLARED_SHAPES.set(graph, tuple((forgotten | dict(DECLARED_SHAPES.of(graph))).items()))
    if states or forgotten:
        infer_types(model)


def _plainest_form(node: ir.Node, editor: Editor) -> None:
    # ONNX Runtime crashes on some nodes whose last input is an empty name.
    while node.inputs and node.inputs[-1] is None and not node.domain and op(node) != "Loop":
        node.resize_inputs(len(node.inputs) - 1)
    if op(node) == "CastLike" and (like := node.inputs[1]) is not None and like.dtype is not None:
        node.op_type = "Cast"
        node.attributes.add(ir.AttrInt64("to", like.dtype))
        node.resize_inputs(1)
    for index, value in enumerate(node.inputs if op(node) == "Range" else ()):
        # The runtime takes a vector of one here only until it learns the shape, as it does once constants are folded.
        if rank(value) == 1:
            node.replace_input_with(index, Builder(editor, node).add("Reshape", value, [], shape=[]))


def _inline_functions(model: ir.Model) -> None:
    if not model.functions:
        return
    for function in model.functions.values():
        function.sort()
        # ONNX requires a function's ops to mean the same at the model's opset.
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    editor = Editor(model)
    for index, node in enumerate(node for graph in graphs for node in walk(graph)):
        # The inliner hands a call's metadata down to the nodes that replace it.
        node.metadata_props[f"{_CALLER}{index}"] = node.name or key(node)
        for value in node.outputs if node.op_identifier() in model.functions else ():
            # The body still makes a result that the call leaves out, and may read it.
            value.name = value.name or editor.name("unread")
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        raise InputError(f"The model's functions cannot be inlined ({error}). Export it without functions.") from error
    model.functions.clear()
    check_nodes(skeleton(model))


def _make_names_unique(model: ir.Model, editor: Editor) -> None:
    """Sibling bodies may reuse a name, but a plan knows nodes by their outputs' names."""
    seen = set()
    for value in (value for value in list(values_of(*graphs_in(model.graph))) if value.name):
        if value.name in seen:
            value.name = editor.name(str(value.name))
        seen.add(value.name)


def _label_nodes(model: ir.Model) -> None:
    """Record what the user calls each node. A node from a function is `call/node`, and answers to both parts too."""
    for node in walk(model.graph):
        path = [node.metadata_props.pop(name) for name in list(node.metadata_props) if name.startswith(_CALLER)]
        invented = not node.name or node.name.startswith(f"node_{node.op_type}_")
        name = "/".join(path) if len(path) > 1 else node.name or key(node)
        if not ORIGINS.of(node):
            ORIGINS.set(node, (Origin(name, key(node)),))
            ALIASES.set(node, (*path, *([key(node)] if invented else [])))


def _lift_constants(model: ir.Model, editor: Editor) -> None:
    main = model.graph
    if model.ir_version < 4:
        # There every initializer must be listed as an input, so being listed does not mean that it can be fed.
        for value in [value for value in main.inputs if value.is_initializer()]:
            main.inputs.remove(value)
    for node in list(walk(main)):
        for body in bodies(node):
            for name, value in list(body.initializers.items()):
                if not value.is_graph_input():
                    _return_through_identity(body, value, editor)
                    main.register_initializer(body.initializers.pop(name))
        if op(node) == "Constant" and node.graph is not None:
            old = node.outputs[0]
            _return_through_identity(node.graph, old, editor)
            if (tensor := ir.convenience.get_const_tensor(old)) is not None:
                new = editor.constant(tensor, "constant")
                old.name, new.name = editor.name("lifted"), old.name
                old.replace_all_uses_with(new)
    for body in list(main.subgraphs()):
        for value in [value for value in body.outputs if value.producer() is None]:
            _return_through_identity(body, value, editor)


def _return_through_identity(graph: ir.Graph, value: ir.Value, editor: Editor) -> None:
    """A body must return values of its own, so one that is about to move out is returned through an Identity."""
    for index, output in enumerate(graph.outputs if value.is_graph_output() else ()):
        if output is value:
            result = Builder(editor).at_end(graph).add("Identity", value, name=f"{value.name}_returned")
            ORIGINS.set(producer(result), (Origin(str(value.name), str(result.name)),))
            graph.outputs[index], result.type, result.shape = result, value.type, value.shape
            if graph is editor.model.graph:
                result.name, value.name = value.name, result.name
