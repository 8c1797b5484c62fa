"""Tensors into and out of ONNX Runtime: bf16, which `run` cannot handle, and GPU tensors through DLPack."""

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from ..errors import InputError, one_line
from .device import Device
from .providers import import_runtime

DLPACK_GPUS = {2, 10}  # kDLCUDA and kDLROCM. Pinned host memory has codes of its own.
# A direct copy holds the GIL, so it must be short. Beside a longer one, the cost of a run does not count.
_DIRECT_BYTES = 8 << 20
_DLTENSOR_BYTES = 48  # A DLPack capsule points to a DLTensor, which its owner's context and deleter follow.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class GpuTensor:
    """A result that stays on the GPU. Give it to `torch.from_dlpack`, `cupy.from_dlpack` or another `run`."""

    def __init__(self, value: Any, device: Device) -> None:
        self._value, self._device = value, device
        self.shape = tuple(value.shape())

    @property
    def dtype(self) -> np.dtype[Any]:
        return ir.DataType(self._value.element_type()).numpy()

    def numpy(self) -> np.ndarray:
        """A copy in host memory."""
        values = {"": self._value}
        with self._device.in_use():
            return to_array(Copier(values, self._device).copy(values, None)[""])

    def __dlpack__(self, **options: Any) -> Any:
        # The run has finished, so no stream has to wait. In old versions only the native value has these methods.
        capsule = self._value._get_c_value().__dlpack__()
        # A consumer drops a tensor as soon as its kernels are queued, and the runtime would reuse the memory at once.
        return _lent(capsule, self._device.returned.append)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._value._get_c_value().__dlpack_device__()


def _lent(capsule: Any, take_back: Callable[[Any], None]) -> Any:
    """Another DLPack capsule of the same tensor. When its consumer is done with it, `take_back` gets the first.

    It is an empty array's capsule, pointed at the tensor: numpy's deleter is safe on any thread and while Python exits,
    which one that is written in Python is not.
    """
    owner = np.empty(0)
    lent = owner.__dlpack__()
    ctypes.memmove(_capsule_pointer(lent, b"dltensor"), _capsule_pointer(capsule, b"dltensor"), _DLTENSOR_BYTES)
    weakref.finalize(owner, take_back, capsule).atexit = False
    return lent


def is_on_gpu(tensor: Any) -> bool:
    return hasattr(tensor, "__dlpack_device__") and tensor.__dlpack_device__()[0] in DLPACK_GPUS


def to_value(name: str, tensor: Any) -> Any:
    """An OrtValue over the tensor's own memory."""
    runtime = import_runtime()
    if isinstance(tensor, GpuTensor):
        return tensor._value
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind not in "OSU":
        element_type = onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)
        # The runtime ignores strides.
        return runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(np.asarray(tensor, order="C"), element_type)
    if not is_on_gpu(tensor):
        raise InputError(f"input {name!r} must be a numeric tensor, since the call has bf16 or GPU tensors")
    try:
        return runtime.OrtValue(runtime.capi._pybind_state.OrtValue.from_dlpack(tensor.__dlpack__()))
    except Exception as error:  # Each framework has its own errors.
        raise InputError(
            f"input {name!r} cannot be shared through DLPack ({one_line(error)}): pass a contiguous, detached tensor"
        ) from error


def allocate(like: Mapping[str, Any], device: Device) -> dict[str, Any]:
    """Buffers on the GPU with the types and shapes of these OrtValues."""
    new = import_runtime().OrtValue.ortvalue_from_shape_and_type
    return {name: new(each.shape(), each.element_type(), "cuda", device.number) for name, each in like.items()}


def borrowed(value: Any) -> Any:
    """An OrtValue that keeps this one's memory alive but does not own it, as a shared initializer must."""
    runtime = import_runtime()
    return runtime.OrtValue(runtime.capi._pybind_state.OrtValue.from_dlpack(value._get_c_value().__dlpack__()))


def to_array(value: Any) -> np.ndarray:
    """The contents of an OrtValue that is in host memory."""
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy()
    array = np.empty(value.shape(), ml_dtypes.bfloat16)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def bind(
    session: Any,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    device: int | None = None,
    *,
    waits: bool = True,
) -> Any:
    """An IOBinding. An output that is None is allocated by the run, on the GPU `device` or else on the host.

    It `waits` for all the GPU's work, every other call's included. Inputs that a finished run wrote do not need that.
    """
    binding = session.io_binding()
    if waits and any(value.device_name() != "cpu" for value in inputs.values()):
        # The tensors' producer may still be writing them, on a stream that the runtime does not know.
        binding.synchronize_inputs()  # On the thread's current GPU: see `Device.select`.
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    bind_outputs(binding, outputs, device)
    return binding


def bind_outputs(binding: Any, outputs: Mapping[str, Any], device: int | None) -> None:
    for name, value in outputs.items():
        if value is not None:
            binding.bind_ortvalue_output(name, value)
        elif device is None:
            binding.bind_output(name, "cpu")
        else:
            binding.bind_output(name, "cuda", device)  # The ROCm build calls its GPUs "cuda" too.


def run_bound(
    session: Any, inputs: Mapping[str, Any], device: int | None = None, names: Sequence[str] = (), *, waits: bool = True
) -> dict[str, Any]:
    """Run on OrtValues. The results are newly allocated, on the GPU `device` or else on the host."""
    names = names or [output.name for output in session.get_outputs()]
    binding = bind(session, inputs, dict.fromkeys(names), device, waits=waits)
    session.run_with_iobinding(binding)
    return dict(zip(names, binding.get_outputs(), strict=True))


class Copier:
    """Copies OrtValues between the host and a GPU, or within it, by running Identity nodes.

    Unlike OrtValue's own methods, that takes every type in every version, allocates from a pool, and waits for a copy
    within the GPU. Where none of that is needed, it saves the run and copies directly.
    """

    def __init__(self, like: Mapping[str, Any], device: Device) -> None:
        self._names = list(like)
        types = tuple(value.element_type() for value in like.values())
        if types not in device.copiers:
            device.copiers.setdefault(types, device.open(_identities(types)))
        self._session = device.copiers[types]

    def _numbered(self, prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{prefix}{index}": values[name] for index, name in enumerate(self._names)}

    def copy(self, values: Mapping[str, Any], device: int | None, *, waits: bool = True) -> dict[str, Any]:
        """New copies, on the GPU `device` or else on the host."""
        if device is None and not waits and _is_direct(values):
            return {name: _download(values[name]) for name in self._names}
        copies = run_bound(self._session, self._numbered("from", values), device, waits=waits)
        return dict(zip(self._names, copies.values(), strict=True))

    def overwrite(self, targets: Mapping[str, Any], values: Mapping[str, Any]) -> None:
        """The targets are on the thread's current GPU, and no run is using them."""
        if all(each.device_name() == "cpu" for each in values.values()) and _is_direct(values):
            for name in self._names:
                targets[name].update_inplace(values[name])
        else:
            binding = bind(self._session, self._numbered("from", values), self._numbered("to", targets))
            self._session.run_with_iobinding(binding)


def _download(value: Any) -> Any:
    copy = import_runtime().OrtValue.ortvalue_from_shape_and_type(value.shape(), value.element_type())
    copy.update_inplace(value)
    return copy


@cache
def _updates_from_values() -> bool:
    """Whether OrtValue.update_inplace takes another OrtValue. Older releases take only numpy's own types."""
    value = to_value("", np.zeros(1, np.float32))
    try:
        value.update_inplace(to_value("", np.ones(1, np.float32)))
    except (TypeError, AttributeError):
        return False
    return True


def _is_direct(values: Mapping[str, Any]) -> bool:
    """Whether to copy them between the host and a GPU by the runtime's own call, which returns when it is done."""
    return _updates_from_values() and sum(each.tensor_size_in_bytes() for each in values.values()) <= _DIRECT_BYTES


def _identities(types: Sequence[int]) -> bytes:
    graph = onnx.GraphProto(name="copy")
    for index, element_type in enumerate(types):
        graph.input.append(onnx.helper.make_tensor_value_info(f"from{index}", element_type, None))
        graph.output.append(onnx.helper.make_tensor_value_info(f"to{index}", element_type, None))
        graph.node.append(onnx.helper.make_node("Identity", [f"from{index}"], [f"to{index}"]))
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 16)])
    return model.SerializeToString()


def upload(feed: Mapping[str, np.ndarray], device: Device) -> dict[str, GpuTensor]:
    values = {name: to_value(name, array) for name, array in feed.items()}
    return {
        name: GpuTensor(value, device) for name, value in Copier(values, device).copy(values, device.number).items()
    }
