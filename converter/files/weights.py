"""The tensors of a model that is being loaded: their sizes are checked, and the large ones are left where they are."""

import math
import os
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from ..errors import InputError
from .serialise import LARGE, inline, stub

LFS_POINTER = b"version https://git-lfs"
SNIFFED = 512  # Bytes that are enough to tell what kind of file it is.
MAX_DENSE_BYTES = 2 << 30
MAX_RANK = 64  # That of numpy.
DAMAGED = "the model is damaged, so export or download it again"


class TensorTable:
    """While the graph is a proto, a large tensor in it is a stub with an index into this table."""

    def __init__(self, model: Path | None = None) -> None:
        self.model = model
        self.data_files: dict[Path, WeightFile] = {}
        self.held_bytes = 0
        self._held: list[Callable[[], ir.TensorProtocol]] = []
        self._mark = secrets.token_hex(8)  # No file can forge a stub.
        self._dense_bytes = 0
        self._located: dict[tuple[Path, str], WeightFile] = {}

    def hold(self, tensor: onnx.TensorProto, read: Callable[[], ir.TensorProtocol]) -> onnx.TensorProto:
        """Make a stub of a tensor that has no contents. `read` gives them."""
        del tensor.external_data[:]
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=self._mark)
        tensor.external_data.add(key="offset", value=str(len(self._held)))
        self._held.append(read)
        self.held_bytes += declared_bytes(tensor)
        return tensor

    def lazy(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """The tensor that a stub stands for. Any other is returned as it is."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        read, shape = self._held[tensor.offset or 0], ir.Shape(tensor.shape.numpy(), frozen=True)
        notes, properties = tensor.doc_string, tensor.metadata_props
        return ir.LazyTensor(read, tensor.dtype, shape, name=tensor.name, doc_string=notes, metadata_props=properties)

    def place(self, tensor: ir.TensorProtocol, movable: bool) -> onnx.TensorProto:
        """What stands for a tensor of the caller's onnx-ir model."""
        if isinstance(tensor, ir.ExternalTensor):
            proto = stub(tensor, str(tensor.location), tensor.offset or 0)
            self._attach(proto, Path(tensor.base_dir))
            return proto
        if isinstance(tensor, ir.serde.TensorProtoTensor):
            check_contents(tensor.raw)
        return self.hold(stub(tensor, ""), lambda: tensor) if movable else inline(tensor)

    def admit(self, tensor: onnx.TensorProto) -> None:
        """Check a tensor, and find its data file if it has one."""
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            check_contents(tensor)
        elif not any(entry.value == self._mark for entry in tensor.external_data):
            if self.model is None:
                raise InputError(f"{tensor.name!r} is in a data file that was not loaded; pass the model's path")
            self._attach(tensor, self.model.parent)

    def densify(self, sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        """A stub for the dense form of a sparse tensor."""
        name, dims = sparse.values.name, list(sparse.dims)
        dense = onnx.TensorProto(name=name, data_type=sparse.values.data_type, dims=dims)
        self._dense_bytes += declared_bytes(dense)
        if self._dense_bytes > MAX_DENSE_BYTES:
            raise InputError(f"sparse tensors expand past the limit of {MAX_DENSE_BYTES >> 30} GiB; store them dense")
        values = self._array(sparse.values)
        indices = self._array(sparse.indices) if values.size else np.zeros(0, np.int64)
        try:
            # An index is either a position in the flattened tensor or a row of coordinates.
            flat = np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), dims if indices.ndim > 1 else math.prod(dims))
            values = values.reshape(flat.shape)
        except (TypeError, ValueError) as error:
            raise InputError(f"the indices of sparse tensor {name!r} do not fit it; {DAMAGED}") from error

        def read() -> ir.TensorProtocol:
            result = np.zeros(dims, values.dtype)
            result.flat[flat] = values
            return ir.Tensor(result)

        return self.hold(dense, read)

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        self.admit(tensor)
        return self.lazy(ir.serde.deserialize_tensor(tensor)).numpy()

    def _attach(self, tensor: onnx.TensorProto, folder: Path) -> None:
        entries = {entry.key: str(entry.value) for entry in tensor.external_data}
        location, needed = entries.get("location", ""), declared_bytes(tensor)
        offset, length = entries.get("offset", "0"), entries.get("length", "0")
        if not (offset.isdecimal() and len(offset) < 20 and length in ("0", str(needed))):
            raise InputError(f"the offset or length of tensor {tensor.name!r} does not fit its shape; {DAMAGED}")
        if (folder, location) not in self._located:
            path = locate(location, folder, self.model)
            self._located[folder, location] = self.data_files.setdefault(path.absolute(), WeightFile(path))
        file = self._located[folder, location]
        if file.size < SNIFFED and file.path.read_bytes().startswith(LFS_POINTER):
            raise InputError(f"the data file {location!r} is a Git LFS pointer; fetch it with `git lfs pull`")
        if (end := int(offset) + needed) > file.size:
            raise InputError(
                f"the data file {location!r} is too short ({file.size:,} bytes, and the model needs {end:,} or more); "
                "copy or download it again"
            )
        read = partial(file.read, int(offset), ir.DataType(tensor.data_type), list(tensor.dims))
        if needed > LARGE:
            self.hold(tensor, read)
        else:
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            tensor.raw_data = read().tobytes()


def declared_bytes(tensor: onnx.TensorProto) -> int:
    """The size that a numeric tensor's type and shape call for."""
    try:
        return byte_count(ir.DataType(tensor.data_type), _dims(tensor))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"tensor {tensor.name!r} has an element type that cannot be read here; {DAMAGED}") from error


def check_contents(tensor: onnx.TensorProto) -> None:
    """Refuse a tensor that holds more or less than it declares. onnx-ir would fill an empty one with zeros."""
    if tensor.data_type == onnx.TensorProto.STRING:
        check_size(tensor, len(tensor.string_data), math.prod(_dims(tensor)))
        return
    nbytes, dtype = declared_bytes(tensor), ir.DataType(tensor.data_type)
    if tensor.HasField("raw_data"):
        check_size(tensor, len(tensor.raw_data), nbytes)
    else:
        numbers = math.prod(tensor.dims) * (2 if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128) else 1)
        stored = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))
        check_size(tensor, stored, nbytes if dtype.bitwidth in (2, 4) else numbers)


def check_size(tensor: onnx.TensorProto, stored: int, declared: int) -> None:
    if stored != declared:
        amount = "less" if stored < declared else "more"
        raise InputError(f"tensor {tensor.name!r} holds {amount} data than its shape {list(tensor.dims)}; {DAMAGED}")


def _dims(tensor: onnx.TensorProto) -> list[int]:
    dims = list(tensor.dims)
    if len(dims) > MAX_RANK or min(dims, default=0) < 0 or math.prod(filter(None, dims)) >= 1 << 58:
        raise InputError(f"tensor {tensor.name!r} has an impossible shape; {DAMAGED}")
    return dims


def byte_count(dtype: ir.DataType, dims: list[int]) -> int:
    return -(-math.prod(dims) * dtype.bitwidth // 8)


class WeightFile:
    """A file with weights in it. It is opened for each read, since a model may have thousands."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        status = self.path.stat()
        self.size = status.st_size
        self._version = (status.st_size, status.st_mtime_ns)

    def read(self, offset: int, dtype: ir.DataType, dims: list[int]) -> ir.TensorProtocol:
        # A copy, not a mapping: embedded weights are unaligned, and a mapped file that shrinks kills the process.
        raw = np.empty(byte_count(dtype, dims), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                count = file.readinto(raw.data)
                status = os.fstat(file.fileno())
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}; keep it until the model is saved") from error
        if count != raw.size or (status.st_size, status.st_mtime_ns) != self._version:
            raise InputError(f"{self.path} changed after the model was loaded; convert it again")
        if dtype.bitwidth < 8:
            return ir.serde.TensorProtoTensor(onnx.TensorProto(data_type=dtype, dims=dims, raw_data=raw.tobytes()))
        return ir.Tensor(raw.view(dtype.numpy()).reshape(dims), dtype)


def locate(location: str, folder: Path, model: Path | None) -> Path:
    """The data file that a model in `folder` names. A model must not be able to copy any other file into the output."""
    path = folder / location
    escapes = "\0" in location or Path(location).anchor or Path(os.path.normpath(location)).parts[:1] == ("..",)
    if escapes or not is_inside(path, folder, model):
        raise InputError(f"the data file {location!r} is outside the model's folder; put it beside the model")
    if not path.is_file():
        raise InputError(f"the data file {location!r} is missing; copy or download it into {folder.absolute()}")
    return path


def is_inside(path: Path, folder: Path, model: Path | None) -> bool:
    """Whether a file, once links are followed, is in the folder or where the model itself really is."""
    real, home = Path(os.path.realpath(path)), folder.resolve()
    # In a Hugging Face cache, every file in <repository>/snapshots/ is a link into <repository>/blobs/.
    # That may be a link too, into a subfolder of the blobs/ that all the repositories share.
    repos = [each.parent for each in home.parents if each.name == "snapshots"]
    is_cached = any(real.parent == each / "blobs" or real.parent.parent == each.parent / "blobs" for each in repos)
    return real.is_relative_to(home) or is_cached or bool(model and real.parent == model.resolve().parent)
