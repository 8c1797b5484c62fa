"""Refusing a model whose versions, wiring or nodes are not as ONNX defines them. No runtime would load it."""

import graphlib
import math
from collections import ChainMap
from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from onnx.defs import OpSchema

from ..errors import InputError
from .protos import Scope, scopes, scopes_in, subgraphs

OLDEST_OPSET = 7
_AGAIN = "the model is invalid, so export it again"
_UPGRADE = "run `pip install --upgrade onnx`, or export the model for an older"
_ELEMENT_TYPES = set(onnx.TensorProto.DataType.values())
_NAMES_A_TYPE = {"to", "dtype", "output_dtype", "output_datatype"}  # Of a result. A runtime may ignore the others.
_MOST_ELEMENTS = 2**48  # More than any machine holds.


def check_encoding(model: onnx.ModelProto) -> None:
    """ONNX is proto2, which lets in names that are not UTF-8 and then cannot write them. proto3 refuses them."""
    try:
        _strict_model().FromString(model.SerializeToString())
    except (DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"a name or a note is not UTF-8; {_AGAIN}") from error


@cache
def _strict_model() -> Any:
    schema = descriptor_pb2.FileDescriptorProto.FromString(onnx.ModelProto.DESCRIPTOR.file.serialized_pb)
    schema.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(onnx.ModelProto.DESCRIPTOR.full_name))


def check_versions(model: onnx.ModelProto) -> None:
    if not (model.HasField("graph") and model.ir_version > 0 and model.opset_import):
        raise InputError(
            "the model has no graph, IR version or opset, so it is incomplete; export or download it again"
        )
    newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
    for each in (each for owner in (model, *model.functions) for each in owner.opset_import):
        if each.version > newest.get(each.domain, each.version):
            name = f"{each.domain} opset {each.version}".lstrip()
            raise InputError(f"{name} is newer than the newest known, {newest[each.domain]}; {_UPGRADE} opset")
    if model.ir_version > onnx.IR_VERSION:
        raise InputError(
            f"IR version {model.ir_version} is newer than the newest known, {onnx.IR_VERSION}; {_UPGRADE} version"
        )
    # Models of ai.onnx.ml ops alone often import opset 1, or none.
    opsets = [{each.domain: each.version for each in owner.opset_import}.get("") for owner in (model, *model.functions)]
    opset = next((each for each in opsets if each is not None), None)
    if (opset or 0) < OLDEST_OPSET and any(not node.domain for scope in scopes(model) for node in scope.node):
        if opset is None:
            raise InputError(f"the model uses standard ops but imports no opset for them; {_AGAIN}")
        raise InputError(f"opset {opset} is older than {OLDEST_OPSET}; raise it with onnx.version_converter first")
    if model.training_info:
        raise InputError("the model has training graphs, which cannot be converted; clear its training_info")


def check_wiring(model: onnx.ModelProto) -> None:
    """Every name is defined once in its scope, every input is defined, and there is no cycle."""
    for scope in (model.graph, *model.functions):
        _check_scope(scope, ChainMap())


def _check_scope(scope: Scope, outer: ChainMap[str, int]) -> set[str]:
    """Returns the names that the scope takes from outer ones."""
    if isinstance(scope, onnx.FunctionProto):
        inputs, stored, outputs = list(scope.input), [], list(scope.output)
    else:
        inputs, outputs = [each.name for each in scope.input], [each.name for each in scope.output]
        stored = [each.name for each in scope.initializer]
    makers: dict[str, int] = {}  # The index of the node that makes each name; -1 for none.
    _define(makers, inputs, -1)
    _define({}, stored, -1)
    makers.update(dict.fromkeys(stored, -1))
    for index, node in enumerate(scope.node):
        _define(makers, [name for name in node.output if name], index)

    visible, captured = outer.new_child(makers), set()
    needs: dict[int, list[int]] = {}
    for index, node in enumerate(scope.node):
        names = [name for name in node.input if name]
        for attribute in node.attribute:
            if not attribute.type:
                raise InputError(f"attribute {attribute.name!r} of {_describe(node)} has no type; {_AGAIN}")
            names += [name for graph in subgraphs(attribute) for name in sorted(_check_scope(graph, visible))]
        for name in names:
            if name not in makers:
                if name not in outer:
                    raise InputError(f"{_describe(node)} reads {name!r}, which is undefined; {_AGAIN}")
                captured.add(name)
        needs[index] = [makers[name] for name in names if name in makers]
    for name in outputs:
        if name not in makers:
            if name in outer:
                raise InputError(f"a body returns the outer value {name!r} as it is; pass it through an Identity node")
            raise InputError(f"the output {name!r} is undefined; {_AGAIN}")

    if any(maker >= index for index, each in needs.items() for maker in each):
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            node = scope.node[error.args[1][0]]
            raise InputError(f"the graph has a cycle through {_describe(node)}; {_AGAIN}") from None
    return captured


def _define(makers: dict[str, int], names: list[str], index: int) -> None:
    for name in names:
        if name in makers:
            raise InputError(f"{name!r} is defined twice; {_AGAIN}")
        if not name:
            raise InputError(f"an input or a weight has no name; {_AGAIN}")
        makers[name] = index


def _describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type!r} node {node.name or next(iter(node.output), '')!r}"


def check_nodes(model: onnx.ModelProto) -> None:
    """Each node has its schema's form. Unknown attributes are let through, since a vendor's runtime may know them.

    A function's nodes are not looked at: they have their form only once they are inlined.
    """
    owners = (*model.functions, model)  # The model's opset is the one that holds, once functions are inlined.
    opsets = {each.domain: each.version for owner in owners for each in owner.opset_import}
    local = {(each.domain, each.name) for each in model.functions}
    for node in (node for scope in scopes_in(model.graph) for node in scope.node):
        is_local = (node.domain, node.op_type) in local
        schema = None if is_local else _schema(node.op_type, opsets.get(node.domain, 1), node.domain)
        if not node.op_type:
            raise InputError(f"{_describe(node)} has no op; {_AGAIN}")
        if schema is not None and (fault := next(_faults(node, schema), None)):
            raise InputError(f"{_describe(node)} {fault}; {_AGAIN}")


def check_interface(model: onnx.ModelProto) -> None:
    """Only these sizes bind: a runtime takes those of an output or a body for hints."""
    for value in model.graph.input:
        count = 1
        for size in (dim.dim_value for dim in value.type.tensor_type.shape.dim):
            if (count := count * max(size, 1)) > _MOST_ELEMENTS:
                raise InputError(
                    f"{value.name!r} has an axis of {size}, and so more than 2^48 elements; make that axis dynamic"
                )


@cache
def _schema(op: str, opset: int, domain: str) -> OpSchema | None:
    if not 0 < opset < 2**31 or not onnx.defs.has(op, opset, domain):
        return None
    if (op, domain) == ("Constant", ""):
        opset = onnx.defs.onnx_opset_version()  # A runtime makes it a weight before it consults any schema.
    return onnx.defs.get_schema(op, opset, domain)


def _faults(node: onnx.NodeProto, schema: OpSchema) -> Iterator[str]:
    """onnx's own checker refuses more than a runtime does, so it cannot serve here."""
    is_constant = node.op_type == "Constant"
    for noun, names, formals, least, most in (
        ("input", node.input, schema.inputs, schema.min_input, math.inf if is_constant else schema.max_input),
        ("output", node.output, schema.outputs, schema.min_output, schema.max_output),
    ):
        given = {index for index, name in enumerate(names) if name}
        for index, formal in enumerate(formals):
            if index not in given and formal.option == OpSchema.FormalParameterOption.Single:
                yield f"lacks its {noun} {formal.name}"
        if least and (len(names) < least or not given):
            yield f"has {len(given)} {noun}s, and needs {least}"
        if max(given, default=-1) >= most:
            yield f"has {len(names)} {noun}s, and can have {most}"
    if is_constant and len(node.attribute) != 1:
        yield f"has {len(node.attribute)} values, and needs one"
    known: dict[str, Any] = schema.attributes
    present = {each.name for each in node.attribute}
    yield from (f"lacks its attribute {name}" for name, each in known.items() if each.required and name not in present)
    for each in (each for each in node.attribute if each.name in known):
        wanted, is_required = int(known[each.name].type), known[each.name].required
        if each.type != wanted:
            found, needed = map(onnx.AttributeProto.AttributeType.Name, (each.type, wanted))
            yield f"has an attribute {each.name} of type {found}, which must be {needed}"
        elif each.type == each.STRING and each.s.decode(errors="ignore").encode() != each.s and _has_modes(schema):
            yield f"has an attribute {each.name} that is not UTF-8"
        elif node.op_type == "ConstantOfShape" and (count := math.prod(each.t.dims)) != 1:
            yield f"has a value of {count} elements, and needs one"
        elif each.name in _NAMES_A_TYPE and (each.i not in _ELEMENT_TYPES or (is_required and not each.i)):
            yield f"has {each.name}={each.i}, which is no element type"  # In an optional one, 0 stands for none.


def _has_modes(schema: OpSchema) -> bool:
    """Whether its string attributes are words of the standard. Otherwise they are data, and may be any bytes."""
    return not schema.domain and all(each.types != {"tensor(string)"} for each in schema.inputs)
