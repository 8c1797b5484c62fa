"""Writing a model: one weight in memory at a time, and the output whole or not at all. The model is never changed."""

import atexit
import os
import shutil
import tempfile
import weakref
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, Self

import onnx
import onnx_ir as ir

from ..errors import InputError
from ..spelling import warn
from . import wire
from .atomic import check_target, write_file, write_pair, write_single, writing
from .load import Source, source_of
from .ownership import data_path
from .serialise import DataFile, inline, serialise, single_file, stub, write_piece
from .text import TEXT_SUFFIX, print_text

MAX_FILE_BYTES = 2**31 - 1  # The most that protobuf can parse.
STUB_LOCATION = "#weights"  # onnx.checker looks for no file behind a name that starts with #.
_WRITE_BACK_BYTES = 16 << 20

AnyPath = str | os.PathLike[str]


def save(model: ir.Model, path: AnyPath, source: Source | None = None) -> int:
    """Write the model, and return the number of bytes, those of its data file included."""
    path, source = Path(path), source or source_of(model)
    check_destination(path, source)
    if _is_text(path):
        text = print_text(to_proto(model)).encode()
        write_whole(path, text)
        return len(text)
    with writing(path):
        if not source.external:
            pieces = single_file(model)
            if (size := wire.length(pieces)) <= MAX_FILE_BYTES:
                write_single(path, source.files, partial(_write_pieces, pieces))
                return size
        _check_data_name(path)
        data = DataFile()
        model_bytes = cache(partial(data.model_bytes, model))
        graph = model_bytes(data_path(path).name)
        if not data.size:
            write_single(path, source.files, lambda file: file.write(graph))
            return len(graph)
        check_target(data_path(path), source.files)
        name = write_pair(path, source.files, model_bytes, data.write).name
    if name != data_path(path).name:
        warn(f"the weights of {path.name!r} are in {name!r}, since another model may need {data_path(path).name!r}")
    return len(model_bytes(name)) + data.size


def check_destination(path: AnyPath, source: Source | None = None) -> None:
    """Raise now what `save` would refuse after the conversion."""
    path = Path(path)
    check_target(path, source.files if source else ())
    if source and source.external and not _is_text(path):
        _check_data_name(path)
        check_target(data_path(path), source.files)


def _check_data_name(path: Path) -> None:
    try:
        path.name.encode()
    except UnicodeEncodeError:
        raise InputError(
            f"{path} is not a UTF-8 name, so a model cannot refer to its data file; choose another"
        ) from None


def write_whole(path: AnyPath, data: bytes) -> None:
    """Write a small file whole or not at all."""
    path = Path(path)
    check_target(path)
    with writing(path):
        write_file(path, lambda file: file.write(data))


def saved_size(model: ir.Model) -> int:
    """The bytes that `save` would write, but for a data file's padding. No large weight is read."""
    return wire.length(single_file(model))


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with its weights inside."""
    return serialise(model, lambda tensor, _: inline(tensor))


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The graph, with external-data stubs for its large weights: enough for shape inference and the checker."""
    proto = serialise(model, lambda tensor, movable: stub(tensor, STUB_LOCATION) if movable else inline(tensor))
    proto.ir_version = max(proto.ir_version, 4)  # Below 4, inference ignores initializers that are not inputs.
    return proto


def remove_temporary(folder: Path) -> None:
    """Windows keeps a file whose weights a session has mapped, so what stays is tried again when Python exits."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        atexit.register(shutil.rmtree, folder, ignore_errors=True)


class Scratch:
    """A temporary folder for models that share weights. Each tensor object is written once, to one data file."""

    def __enter__(self) -> Self:
        with writing(Path(tempfile.gettempdir())):
            self.folder = Path(tempfile.mkdtemp(prefix="amp-convert-"))
        self._remove = weakref.finalize(self, remove_temporary, self.folder)
        self._data, self._count = DataFile(), 0
        return self

    def __exit__(self, *_: object) -> None:
        self._remove()

    def write(self, model: ir.Model) -> Path:
        """A new model file. Earlier ones stay valid."""
        self._count += 1
        path, data = self.folder / f"model{self._count}.onnx", self.folder / "weights.data"
        try:
            path.write_bytes(self._data.model_bytes(model, data.name))
            data.touch()
            with data.open("r+b") as file:
                self._data.write(file)
        except OSError as error:
            raise InputError(f"cannot write to {self.folder}: {error.strerror}; set TMPDIR to a larger disk") from error
        return path


def _write_pieces(pieces: list[wire.Piece], file: BinaryIO) -> None:
    started = 0
    for piece in pieces:
        write_piece(file, piece)
        if file.tell() - started >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This sets the disk going while the next weights are rounded, so the final fsync has little to wait for.
            os.posix_fadvise(file.fileno(), started, 0, os.POSIX_FADV_DONTNEED)
            started = file.tell()


def _is_text(path: Path) -> bool:
    return path.suffix.lower() == TEXT_SUFFIX
