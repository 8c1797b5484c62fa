"""A private ModelProto from a file or from the caller's proto, with stubs in place of its large tensors."""

import mmap
import re
from functools import partial
from pathlib import Path
from typing import Any, cast

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message

from ..errors import InputError
from . import wire
from .limits import TOO_DEEP
from .serialise import LARGE
from .text import TEXT_SUFFIX, parse_text
from .weights import LFS_POINTER, SNIFFED, TensorTable, WeightFile, check_contents, check_size, declared_bytes

_Tensor = onnx.TensorProto
_DATA_FIELDS = {field.number: field.name for field in _Tensor.DESCRIPTOR.fields if field.name.endswith("_data")}
# Packed floats have the same bytes as raw data.
_PACKED = {"float_data": _Tensor.FLOAT, "double_data": _Tensor.DOUBLE}

_EXPORT = "export the model to ONNX first, for example with torch.onnx.export"
# How other well-known kinds of file begin, and what to do about each.
_SIGNATURES = {
    re.escape(LFS_POINTER): "is a Git LFS pointer, not the model; fetch the model with `git lfs pull`",
    rb"PK\x03\x04.*\.pkl|\x80[\x02-\x05]": f"is a PyTorch checkpoint or another pickle; {_EXPORT}",
    rb"PK\x03\x04": "is a zip archive (PyTorch, Keras or .npz), not an ONNX model; unpack it or export it to ONNX",
    rb".{4}\0{4}\{": f"is a safetensors file, which has weights but no graph; {_EXPORT}",
    rb".{4}ORTM": "is in ONNX Runtime's .ort format; convert the .onnx file that it was made from",
    rb".{4}TFL3": "is a TensorFlow Lite model; export it to ONNX first",
    rb"GGUF": f"is a GGUF file; {_EXPORT}",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not a model; download the raw file",
    rb"\s*<\s*ir_version": f"is ONNX text; give it the suffix {TEXT_SUFFIX}",
}


def read_file(path: Path, table: TensorTable) -> onnx.ModelProto:
    if path.is_dir():
        raise InputError("this is a folder; name a model in it")
    if not path.is_file():
        raise InputError(
            "not a regular file; save the model to one" if path.exists() else "no such file; check the path"
        )
    file = WeightFile(path)
    if not file.size:
        raise InputError("the file is empty; export or download it again")
    with path.open("rb") as stream:
        head = stream.read(SNIFFED)
        try:
            if path.suffix.lower() == TEXT_SUFFIX:
                proto = parse_text(path.read_text("utf-8-sig"))
            else:
                with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
                    proto = _parse_binary(buffer, file, table)
            if not proto.HasField("graph"):
                raise DecodeError("there is no graph")
        except (DecodeError, UnicodeDecodeError, onnx.parser.ParseError) as error:
            raise InputError(f"the file {_problem(error, head, path)}") from error
    return proto


def _problem(error: Exception, head: bytes, path: Path) -> str:
    is_text = path.suffix.lower() == TEXT_SUFFIX
    known = next((text for pattern, text in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)
    if known and not (is_text and TEXT_SUFFIX in known):
        return known
    if isinstance(error, onnx.parser.ParseError):
        return f"is not valid ONNX text ({error}); correct it"
    if re.search("depth|nested", str(error), re.IGNORECASE):
        return f"cannot be read: {TOO_DEEP}"
    if is_text:
        return "is not ONNX text in UTF-8; if it is a binary model, give it the suffix .onnx"
    return "is truncated, damaged or not an ONNX model; export or download it again"


def _parse_binary(buffer: mmap.mmap, file: WeightFile, table: TensorTable) -> onnx.ModelProto:
    def cut(start: int, end: int) -> list[wire.Piece]:
        data = None
        for field in wire.fields(buffer, start, end):
            if field.number in _DATA_FIELDS:
                if data or field.kind != wire.DELIMITED:
                    return [buffer[start:end]]  # The contents are not in one piece.
                data = field
        if data is None or data.end - data.start <= LARGE:
            return [buffer[start:end]]
        tensor = _Tensor.FromString(buffer[start : data.tag] + buffer[data.end : end])
        name = _DATA_FIELDS[data.number]
        if name != "raw_data" and _PACKED.get(name) != tensor.data_type:
            return [buffer[start:end]]
        check_size(tensor, data.end - data.start, declared_bytes(tensor))
        read = partial(file.read, data.start, ir.DataType(tensor.data_type), list(tensor.dims))
        return [table.hold(tensor, read).SerializeToString()]

    pieces = wire.edit_tensors(buffer, lambda start, end: end - start > LARGE, cut)
    return onnx.ModelProto.FromString(b"".join(cast(list[bytes], pieces)))


def read_proto(model: onnx.ModelProto, table: TensorTable) -> onnx.ModelProto:
    """A copy of the caller's proto whose large tensors are still the caller's."""

    def copy(source: Any, target: Any, depth: int) -> None:
        if depth > wire.MAX_DEPTH:
            raise InputError(TOO_DEEP)
        large = isinstance(source, _Tensor) and _is_large(source)
        routes = wire.ROUTES.get(source.DESCRIPTOR.name, ())
        if not (routes or large) or (isinstance(source, onnx.NodeProto) and not source.attribute):
            target.CopyFrom(source)
            return
        target.SetInParent()
        for field, value in source.ListFields():
            if field.name in routes and isinstance(value, Message):
                copy(value, getattr(target, field.name), depth + 1)
            elif field.name in routes:
                for item in value:
                    copy(item, getattr(target, field.name).add(), depth + 1)
            elif not (large and field.number in _DATA_FIELDS):
                target.MergeFrom(type(source)(**{field.name: value}))
        if large:
            check_contents(source)
            table.hold(target, partial(ir.serde.TensorProtoTensor, source))

    result = onnx.ModelProto()
    copy(model, result, 0)
    return result


def _is_large(tensor: onnx.TensorProto) -> bool:
    embedded = tensor.data_location != _Tensor.EXTERNAL and tensor.data_type != _Tensor.STRING
    return embedded and declared_bytes(tensor) > LARGE
