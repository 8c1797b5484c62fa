"""Walking a ModelProto, and the types in it that onnx-ir cannot hold."""

from collections.abc import Iterator

import onnx

Scope = onnx.GraphProto | onnx.FunctionProto

# onnx-ir has no map type, so a type with a map in it travels as an opaque type whose name is the type's bytes.
MAP_DOMAIN = "amp_convert.map"

_GRAPH, _GRAPHS = onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS


def subgraphs(attribute: onnx.AttributeProto) -> list[onnx.GraphProto]:
    if attribute.type == _GRAPHS:
        return list(attribute.graphs)
    return [attribute.g] if attribute.type == _GRAPH and not attribute.ref_attr_name else []


def attributes(scope: Scope) -> Iterator[onnx.AttributeProto]:
    """The attributes of a scope's own nodes, and a function's defaults."""
    if isinstance(scope, onnx.FunctionProto):
        yield from scope.attribute_proto
    for node in scope.node:
        yield from node.attribute


def tensors(scope: Scope) -> Iterator[onnx.TensorProto]:
    """A scope's own initializers and tensor attributes."""
    if isinstance(scope, onnx.GraphProto):
        yield from scope.initializer
    for each in attributes(scope):
        yield from [each.t] if each.type == each.TENSOR and not each.ref_attr_name else each.tensors


def scopes(model: onnx.ModelProto) -> Iterator[Scope]:
    """The main graph, the functions, and every body in them."""
    return scopes_in(*model.functions, model.graph)


def scopes_in(*roots: Scope) -> Iterator[Scope]:
    pending = list(roots)
    while pending:
        scope = pending.pop()
        yield scope
        pending += [graph for attribute in attributes(scope) for graph in subgraphs(attribute)]


def holds_map(proto: onnx.TypeProto) -> bool:
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    return kind == "map_type"


def hide_maps(model: onnx.ModelProto) -> None:
    """Make the model's map types opaque, so that onnx-ir can read it."""
    for each in _types(model):
        if holds_map(each):
            name = each.SerializeToString(deterministic=True).hex()
            each.opaque_type.domain, each.opaque_type.name = MAP_DOMAIN, name


def restore_maps(model: onnx.ModelProto) -> None:
    for each in _types(model):
        if each.HasField("opaque_type") and each.opaque_type.domain == MAP_DOMAIN:
            each.ParseFromString(bytes.fromhex(each.opaque_type.name))


def _types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for scope in scopes(model):
        interface = [*scope.input, *scope.output] if isinstance(scope, onnx.GraphProto) else []
        yield from (info.type for info in [*interface, *scope.value_info])
        yield from (attribute.tp for attribute in attributes(scope) if attribute.HasField("tp"))
