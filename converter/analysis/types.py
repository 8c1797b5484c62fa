"""Give every value a type, and a shape where ONNX can tell."""

import onnx
import onnx_ir as ir

from amp_lists.signatures import Signature, signature

from ..errors import one_line
from ..files import protos
from ..files.save import skeleton
from ..graph.nodes import COMPOSITE_DOMAIN, attribute, bodies, graphs_in, op, opset_of, values_of, walk, weight
from ..graph.notes import INFERENCE_FAILURE
from ..ops import SURE_AXES, has_disputed_size


def type_string(dtype: ir.DataType) -> str:
    """The spelling that schemas and kernel tables use."""
    return f"tensor({dtype.name.lower()})"


_TYPES = {type_string(dtype): dtype for dtype in ir.DataType}


def signature_of(node: ir.Node, model: ir.Model) -> Signature | None:
    return signature(op(node), opset_of(node, model))


def type_parameters(node: ir.Node, formal: Signature) -> list[tuple[ir.Value, str]]:
    """Each input and result that is present, with its type parameter."""
    inputs = [(value, formal.input_param(index)) for index, value in enumerate(node.inputs) if value is not None]
    return inputs + [(value, formal.output_param(index)) for index, value in enumerate(node.outputs) if value.name]


def infer_types(model: ir.Model) -> None:
    """Stored value_info may be stale. For ops that ONNX cannot infer, only its types and ranks are believed."""
    for value in values_of(*graphs_in(model.graph)):
        if value.is_initializer() and not value.is_graph_output() and (tensor := weight(value)) is not None:
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
    inner = [
        value
        for node in walk(model.graph)
        if onnx.defs.has(node.op_type, opset_of(node, model), node.domain)
        for value in node.outputs
        if not value.is_graph_output()
    ]
    for value in inner:
        value.type = value.shape = None
    for value in (value for node in walk(model.graph) if node.domain != COMPOSITE_DOMAIN for value in node.outputs):
        if value.shape is not None and not value.is_graph_output():
            value.shape = ir.Shape([None] * len(value.shape))
    inferred = _inferred_by_onnx(model)
    declared = [
        value for graph in graphs_in(model.graph) for value in (*graph.inputs, *graph.outputs) if value.type is None
    ]
    for value in (*inner, *declared):
        if (proto := inferred.get(value.name)) is not None and not protos.holds_map(proto):
            _adopt(value, proto)
    for node in walk(model.graph):
        if any(value is not None and value.name and value.type is None for value in (*node.inputs, *node.outputs)):
            _type_by_signature(node, model)


def _inferred_by_onnx(model: ir.Model) -> dict[str | None, onnx.TypeProto]:
    proto = skeleton(model)
    _hide_disputed_sizes(proto)
    try:
        main = onnx.shape_inference.infer_shapes(proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        # A runtime may still take the model. The summary passes this on.
        INFERENCE_FAILURE.set(model.graph, one_line(error))
        return {}
    graphs = (each for each in protos.scopes_in(main) if isinstance(each, onnx.GraphProto))
    return {info.name: info.type for graph in graphs for info in (*graph.value_info, *graph.input, *graph.output)}


def _hide_disputed_sizes(proto: onnx.ModelProto) -> None:
    """Put a Tile of unknown repeats in the place of each such node: onnx then knows only its type and rank."""
    unknown = onnx.helper.make_tensor_value_info("amp_convert.repeats", onnx.TensorProto.INT64, [None])
    proto.graph.input.append(unknown)
    for node in (node for scope in protos.scopes(proto) for node in scope.node if node.op_type in SURE_AXES):
        settings = {each.name: ir.serde.deserialize_attribute(each).value for each in node.attribute}
        if not node.domain and has_disputed_size(node.op_type, settings):
            node.CopyFrom(onnx.helper.make_node("Tile", [*node.input[:1], unknown.name], node.output[:1]))


def _adopt(value: ir.Value, proto: onnx.TypeProto) -> None:
    value.type = ir.serde.deserialize_type_proto_for_type(proto)
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    if shape is not None and value.type is not None:
        value.shape = ir.Shape([None if str(dim).startswith("unk__") else dim for dim in shape])


def _type_by_signature(node: ir.Node, model: ir.Model) -> None:
    """Follow the op's type parameters, which works past the com.microsoft and unknown ops where ONNX gives up."""
    for body in bodies(node):
        if op(node) in ("If", "Loop", "Scan"):
            for value, source in zip(node.outputs, body.outputs[op(node) == "Loop" :], strict=False):
                value.type = value.type or source.type
        return
    if (formal := signature_of(node, model)) is None:
        return
    slots = type_parameters(node, formal)
    bound = {param: value.type for value, param in slots if value.type is not None}
    if (stated := _stated_type(node)) is not None:
        bound.setdefault(formal.output_param(0), ir.TensorType(stated))
    for value, param in slots:
        choices = formal.allowed.get(param, {param})
        only = _TYPES.get(next(iter(choices))) if len(choices) == 1 else None
        value.type = value.type or bound.get(param) or (ir.TensorType(only) if only else None)


def _stated_type(node: ir.Node) -> ir.DataType | None:
    """The result's type, for ops that do not take it from an input with the same type parameter."""
    if code := attribute(node, "to") or attribute(node, "dtype"):
        return ir.DataType(code) if isinstance(code, int) else None
    if op(node) == "ConstantOfShape":
        return attribute(node, "value").dtype if "value" in node.attributes else ir.DataType.FLOAT
    source = {"CastLike": 1, "RandomNormalLike": 0, "RandomUniformLike": 0, "SimplifiedLayerNormalization": 1}.get(
        op(node)
    )
    return value.dtype if source is not None and (value := node.inputs[source]) is not None else None
