"""Refusing a model whose versions or wiring the later stages could not make sense of."""

import graphlib
from collections import ChainMap
from functools import cache
from typing import Any

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from ..errors import InputError
from .protos import Scope, scopes, subgraphs

OLDEST_OPSET = 7
AGAIN = "the model is invalid, so export it again"
_UPGRADE = "run `pip install --upgrade onnx`, or export the model for an older"


def check_encoding(model: onnx.ModelProto) -> None:
    """ONNX is proto2, which lets in names that are not UTF-8 and then cannot write them. proto3 refuses them."""
    try:
        _strict_model().FromString(model.SerializeToString())
    except (DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"a name or a note is not UTF-8; {AGAIN}") from error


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
            raise InputError(f"the model uses standard ops but imports no opset for them; {AGAIN}")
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
                raise InputError(f"attribute {attribute.name!r} of {describe(node)} has no type; {AGAIN}")
            names += [name for graph in subgraphs(attribute) for name in sorted(_check_scope(graph, visible))]
        for name in names:
            if name not in makers:
                if name not in outer:
                    raise InputError(f"{describe(node)} reads {name!r}, which is undefined; {AGAIN}")
                captured.add(name)
        needs[index] = [makers[name] for name in names if name in makers]
    for name in outputs:
        if name not in makers:
            if name in outer:
                raise InputError(f"a body returns the outer value {name!r} as it is; pass it through an Identity node")
            raise InputError(f"the output {name!r} is undefined; {AGAIN}")

    if any(maker >= index for index, each in needs.items() for maker in each):
        try:
            graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            node = scope.node[error.args[1][0]]
            raise InputError(f"the graph has a cycle through {describe(node)}; {AGAIN}") from None
    return captured


def _define(makers: dict[str, int], names: list[str], index: int) -> None:
    for name in names:
        if name in makers:
            raise InputError(f"{name!r} is defined twice; {AGAIN}")
        if not name:
            raise InputError(f"an input or a weight has no name; {AGAIN}")
        makers[name] = index


def describe(node: onnx.NodeProto) -> str:
    return f"the {node.op_type!r} node {node.name or next(iter(node.output), '')!r}"
