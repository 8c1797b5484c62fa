"""Reading a model: the graph is checked and copied, and the weights stay where they are until they are needed."""

import os
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from ..errors import InputError, one_line
from ..spelling import entry_point
from . import protos
from .limits import check_limits
from .read import read_file, read_proto
from .serialise import serialise
from .validate import check_encoding, check_interface, check_nodes, check_versions, check_wiring
from .weights import TensorTable

_SOURCE = "source"  # On the graph, since a clone keeps none of the model's own meta.


@dataclass(frozen=True)
class Source:
    """Where a model came from."""

    files: tuple[Path, ...]  # The model's file, if it has one, then its data files.
    external: bool
    nbytes: int


def source_of(model: ir.Model) -> Source:
    """Of a model that `load` returned, or a clone of one."""
    return model.graph.meta.get(_SOURCE) or Source((), False, 0)


def load(source: str | os.PathLike[str] | onnx.ModelProto | ir.Model) -> ir.Model:
    """A private copy of the model, which shares no mutable object with the caller's."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto | ir.Model):
        raise InputError(f"expected a path, an onnx.ModelProto or an onnx_ir.Model, not {type(source).__name__}")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    prefix = f"{path}: " if path else ""
    with entry_point(path):
        try:
            return _load(path or source, TensorTable(path))
        except InputError as error:
            raise InputError(f"{prefix}{error}") from error.__cause__
        except OSError as error:
            name = error.filename or path
            raise InputError(f"cannot read {name}: {error.strerror}; check the path and its permissions") from error
        except ir.serde.SerdeError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            raise InputError(f"{prefix}the model is invalid ({one_line(cause):.200}); export it again") from error


def _load(source: object, table: TensorTable) -> ir.Model:
    if isinstance(source, Path):
        proto = read_file(source, table)
    elif isinstance(source, ir.Model):
        proto = serialise(source, table.place)
    else:
        assert isinstance(source, onnx.ModelProto)
        proto = read_proto(source, table)

    _shorten_domains(proto)
    check_versions(proto)
    check_limits(proto)
    check_encoding(proto)
    for scope in protos.scopes(proto):
        _admit_tensors(scope, table)
    check_wiring(proto)
    check_nodes(proto)
    check_interface(proto)
    protos.hide_maps(proto)

    model = ir.serde.deserialize_model(proto)
    _attach_weights(model, table)
    model.graph.meta[_SOURCE] = _describe(source, proto, table)
    return model


def _shorten_domains(proto: onnx.ModelProto) -> None:
    imports = [each for owner in (proto, *proto.functions) for each in owner.opset_import]
    for each in (*imports, *proto.functions, *(node for scope in protos.scopes(proto) for node in scope.node)):
        if each.domain == "ai.onnx":
            each.domain = ""


def _admit_tensors(scope: protos.Scope, table: TensorTable) -> None:
    """Check the scope's tensors, and make the sparse ones dense: onnx-ir would drop them."""
    for attribute in protos.attributes(scope):
        if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
            attribute.CopyFrom(onnx.helper.make_attribute("value", table.densify(attribute.sparse_tensor)))
    for tensor in protos.tensors(scope):
        table.admit(tensor)
    if isinstance(scope, onnx.GraphProto):
        scope.initializer.extend(table.densify(each) for each in scope.sparse_initializer)
        scope.ClearField("sparse_initializer")


def _attach_weights(model: ir.Model, table: TensorTable) -> None:
    pending: list[ir.Graph | ir.Function] = [model.graph, *model.functions.values()]
    while pending:
        scope = pending.pop()
        for value in scope.initializers.values() if isinstance(scope, ir.Graph) else ():
            assert value.const_value is not None
            value.const_value = tensor = table.lazy(value.const_value)
            if not (value.is_graph_input() or value.is_graph_output()):  # A stale value_info must not win.
                value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
        for owner in (scope, *scope) if isinstance(scope, ir.Function) else scope:
            for name, each in list(owner.attributes.items()):
                if each.value is None:
                    continue
                if each.type == ir.AttributeType.TENSOR:
                    owner.attributes[name] = ir.AttrTensor(name, table.lazy(each.value), each.doc_string)
                elif each.type == ir.AttributeType.TENSORS:
                    owner.attributes[name] = ir.AttrTensors(name, list(map(table.lazy, each.value)), each.doc_string)
                elif each.type == ir.AttributeType.GRAPH:
                    pending.append(each.value)
                elif each.type == ir.AttributeType.GRAPHS:
                    pending += each.value


def _describe(source: object, proto: onnx.ModelProto, table: TensorTable) -> Source:
    files, external = tuple(table.data_files), bool(table.data_files)
    if isinstance(source, Path):
        sizes = {file.path: file.size for file in table.data_files.values()}
        return Source((source.absolute(), *files), external, source.stat().st_size + sum(sizes.values()))
    if isinstance(source, ir.Model) and (earlier := source.graph.meta.get(_SOURCE)):  # Its weights still read them.
        files, external = (*earlier.files, *files), external or earlier.external
    return Source(files, external, proto.ByteSize() + table.held_bytes)
