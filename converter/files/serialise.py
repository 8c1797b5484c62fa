"""An onnx-ir model as a ModelProto or as bytes, with its weights inside it or in a data file."""

import secrets
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

from . import wire
from .protos import restore_maps

LARGE = 1024
# Shape inference reads integers (the sizes of a Split, say), and cannot read external data.
LARGE_INTEGERS = 64 * 1024
# A runtime can map a tensor that starts on a multiple of 64 KiB, on Windows too. Small ones are not worth the padding.
MAPPED_SIZE, MAPPED_ALIGNMENT, ALIGNMENT = 1 << 20, 1 << 16, 64

# Gets a tensor, and whether a runtime would accept it as external data.
Place = Callable[[ir.TensorProtocol, bool], onnx.TensorProto]

_TYPES = ir.AttributeType
_HOLDERS = frozenset({_TYPES.TENSOR, _TYPES.TENSORS, _TYPES.GRAPH, _TYPES.GRAPHS})


def serialise(model: ir.Model, place: Place) -> onnx.ModelProto:
    """`place` decides what is written for each tensor. onnx-ir would read and rename them all, so it gets a view."""

    def tensor(original: ir.TensorProtocol, is_weight: bool) -> ir.TensorProtocol:
        limit = LARGE_INTEGERS if original.dtype in (ir.DataType.INT32, ir.DataType.INT64) else LARGE
        movable = is_weight and original.dtype != ir.DataType.STRING and original.nbytes > limit
        result = ir.serde.TensorProtoTensor(place(original, movable))
        result.metadata_props.clear()  # They are in the proto, and would be written twice.
        return result

    def attribute(original: ir.Attr, is_weight: bool) -> Any:
        if original.type not in _HOLDERS or original.value is None:
            return original
        many = original.type in (_TYPES.TENSORS, _TYPES.GRAPHS)
        items = original.value if many else [original.value]
        views = [graph(item) if isinstance(item, ir.Graph) else tensor(item, is_weight) for item in items]
        return _View(original, value=views if many else views[0])

    def attributes(owner: ir.Node | ir.Function, is_weight: bool = False) -> dict[str, Any]:
        return {name: attribute(each, is_weight) for name, each in owner.attributes.items()}

    def nodes(scope: ir.Graph | ir.Function) -> list[Any]:
        return [
            _View(node, attributes=attributes(node, (node.domain, node.op_type) == ("", "Constant")))
            if any(each.type in _HOLDERS for each in node.attributes.values())
            else node
            for node in scope
        ]

    def graph(original: ir.Graph) -> Any:
        initializers = {
            name: _View(value, const_value=tensor(value.const_value, True))
            for name, value in original.initializers.items()
            if value.const_value is not None
        }
        return _View(original, initializers=initializers, nodes=nodes(original))

    main = graph(model.graph)
    functions = {key: _View(f, attributes=attributes(f), nodes=nodes(f)) for key, f in model.functions.items()}
    proto = ir.serde.serialize_model(_View(model, graph=main, functions=functions))
    restore_maps(proto)
    return proto


def inline(tensor: ir.TensorProtocol) -> onnx.TensorProto:
    """The tensor with its contents."""
    proto = _header(tensor)
    if tensor.dtype == ir.DataType.STRING:
        proto.string_data.extend(ir.serde.serialize_tensor(tensor).string_data)
    else:
        proto.raw_data = tensor.tobytes()
    return proto


def stub(tensor: ir.TensorProtocol, location: str, offset: int = 0) -> onnx.TensorProto:
    """The tensor as a reference to external data."""
    proto = _header(tensor)
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": tensor.nbytes}.items():
        proto.external_data.add(key=key, value=str(value))
    return proto


def _header(tensor: ir.TensorProtocol) -> onnx.TensorProto:
    """All but the contents and the name. An initializer is named after its value, and other tensors need no name."""
    proto = onnx.TensorProto(data_type=tensor.dtype, dims=tensor.shape.numpy(), doc_string=tensor.doc_string or None)
    for key, value in sorted(tensor.metadata_props.items()):
        proto.metadata_props.add(key=key, value=value)
    return proto


class _View:
    """An object of onnx-ir with some attributes replaced."""

    def __init__(self, original: object, **replaced: Any) -> None:
        self.__dict__.update(replaced, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __iter__(self) -> Iterator[ir.Node]:
        return iter(self.nodes)

    def __len__(self) -> int:
        return len(self.nodes)


def write_piece(file: BinaryIO, piece: wire.Piece) -> None:
    if isinstance(piece, bytes):
        file.write(piece)
        return
    # Going through numpy saves a copy, but it unpacks the types of less than a byte.
    packed = piece.dtype.bitwidth < 8
    array = np.frombuffer(piece.tobytes(), np.uint8) if packed else np.ascontiguousarray(piece.numpy())
    if array.nbytes != piece.nbytes:
        raise ValueError(f"tensor {piece.name!r} gave {array.nbytes} bytes, and declares {piece.nbytes}")
    file.write(array.reshape(-1).view(np.uint8).data)


def single_file(model: ir.Model) -> list[wire.Piece]:
    """The bytes of the model with its weights inside. The large ones have not been read yet."""
    mark = secrets.token_hex(16)
    tensors: list[ir.TensorProtocol] = []

    def place(tensor: ir.TensorProtocol, movable: bool) -> onnx.TensorProto:
        if not movable:
            return inline(tensor)
        tensors.append(tensor)
        return stub(tensor, mark, len(tensors) - 1)

    def splice(start: int, end: int) -> list[wire.Piece]:
        proto = onnx.TensorProto.FromString(buffer[start:end])
        tensor = tensors[next(int(entry.value) for entry in proto.external_data if entry.key == "offset")]
        proto.ClearField("external_data")
        proto.ClearField("data_location")
        proto.raw_data = b""
        empty = proto.SerializeToString(deterministic=True)
        data = next(field for field in wire.fields(empty, 0, len(empty)) if field.number == wire.RAW_DATA)
        return [empty[: data.tag], *wire.delimited(wire.RAW_DATA, [tensor]), empty[data.end :]]

    buffer = serialise(model, place).SerializeToString(deterministic=True)
    return wire.edit_tensors(buffer, lambda start, end: buffer.find(mark.encode(), start, end) >= 0, splice)


class DataFile:
    """The layout of a data file that only grows. Each tensor object gets one place in it."""

    def __init__(self) -> None:
        self.size = 0
        self._offsets: dict[int, int] = {}
        self._tensors: list[ir.TensorProtocol] = []  # Also keeps each id from being used again.
        self._written = 0

    def model_bytes(self, model: ir.Model, location: str) -> bytes:
        """The model's own file, for a data file of this name. New tensors get a place, but are not read."""

        def place(tensor: ir.TensorProtocol, movable: bool) -> onnx.TensorProto:
            return stub(tensor, location, self._offset(tensor)) if movable else inline(tensor)

        return serialise(model, place).SerializeToString(deterministic=True)

    def write(self, file: BinaryIO) -> None:
        """Write the tensors that have not been written yet."""
        for tensor in self._tensors[self._written :]:
            file.seek(self._offsets[id(tensor)])
            write_piece(file, tensor)
            file.flush()
            self._written += 1

    def _offset(self, tensor: ir.TensorProtocol) -> int:
        if id(tensor) not in self._offsets:
            offset = self.size + -self.size % (MAPPED_ALIGNMENT if tensor.nbytes >= MAPPED_SIZE else ALIGNMENT)
            self._offsets[id(tensor)], self.size = offset, offset + tensor.nbytes
            self._tensors.append(tensor)
        return self._offsets[id(tensor)]
