"""Checking a call's inputs, and bringing them to the model's types. This is on every call's path."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..graph.nodes import is_tensor
from ..options import LOW_TYPES
from .tensors import is_on_gpu, to_value


class Interface:
    """A model's input and output types, without the model."""

    def __init__(self, model: ir.Model) -> None:
        inputs, outputs = model.graph.inputs, model.graph.outputs
        self._inputs = {each.name: each.dtype if isinstance(each.type, ir.TensorType) else None for each in inputs}
        self._axes = {
            each.name: [axis if isinstance(axis, int) and axis >= 0 else "?" for axis in each.shape]
            for each in inputs
            if isinstance(each.type, ir.TensorType) and each.shape is not None
        }
        self._required = [
            each.name for each in inputs if not each.is_initializer() and not isinstance(each.type, ir.OptionalType)
        ]
        self._outputs = dict.fromkeys(str(each.name) for each in outputs)
        self._low = {each.name: each.dtype for each in (*inputs, *outputs) if each.dtype in LOW_TYPES.values()}
        self.has_bf16 = any(is_tensor(each, ir.DataType.BFLOAT16) for each in (*inputs, *outputs))

    def fit(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Host tensors become arrays of the declared types. GPU tensors are never copied, so they stay as they are."""
        if not isinstance(feed, Mapping):
            names = ", ".join(map(str, self._required)) or "none"
            raise InputError(f"the feed is a {type(feed).__name__}: give a dict of the inputs by name ({names})")
        wrong = [f"input {name!r} is missing" for name in self._required if name not in feed]
        wrong += [f"there is no input {name!r}" for name in feed if name not in self._inputs]
        if wrong:
            raise InputError(f"{wrong[0]}: the model takes {', '.join(map(str, self._required)) or 'none'}")
        fitted = {name: _fitted(name, tensor, self._inputs[name]) for name, tensor in feed.items()}
        for name, tensor in fitted.items():
            if isinstance(tensor, np.ndarray):
                self._check_shape(name, list(tensor.shape))
        return fitted

    def select(self, outputs: str | Iterable[str] | None) -> list[str]:
        """The names of the outputs to return."""
        if outputs is None:
            return list(self._outputs)
        names = list(outputs) if isinstance(outputs, Iterable) and not isinstance(outputs, str) else [outputs]
        wrong = [f"there is no output {n!r}" for n in names if not isinstance(n, str) or n not in self._outputs]
        if wrong or not names:
            raise InputError(f"{wrong[0] if wrong else 'outputs is empty'}: choose from {', '.join(self._outputs)}")
        return list(dict.fromkeys(names))

    def values(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """A fitted feed as OrtValues. Only now can a GPU tensor's type and shape be read, whoever made it."""
        values = {name: to_value(name, tensor) for name, tensor in feed.items()}
        for name, value in values.items():
            if not isinstance(feed[name], np.ndarray):
                if (wanted := self._inputs[name]) != value.element_type():
                    raise InputError(f"input {name!r} is {value.data_type()}, not {wanted}: cast it on the GPU")
                self._check_shape(name, value.shape())
        return values

    def _check_shape(self, name: str, shape: list[int]) -> None:
        # The runtime takes any shape where the model declares a scalar.
        axes = self._axes.get(name) or shape
        if len(axes) != len(shape) or any(axis not in ("?", size) for axis, size in zip(axes, shape, strict=True)):
            raise InputError(f"input {name!r} has shape {shape}: give one of shape [{', '.join(map(str, axes))}]")

    def widen(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs of the model's emulation, which has float32 in place of each 16-bit type."""
        return {name: _cast(each, ir.DataType.FLOAT) if name in self._low else each for name, each in feed.items()}

    def narrow(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """An emulation's results in the model's own types. They are rounded already, so this is exact."""
        return {name: _cast(each, self._low.get(name)) for name, each in results.items()}


def _cast(value: Any, dtype: ir.DataType | None) -> Any:
    if value is None or dtype is None:
        return value
    return [_cast(each, dtype) for each in value] if isinstance(value, list) else np.asarray(value, dtype.numpy())


def _fitted(name: str, tensor: Any, dtype: ir.DataType | None) -> Any:
    if dtype is None or is_on_gpu(tensor):
        return tensor
    if hasattr(tensor, "detach"):  # numpy takes no torch tensor that is bf16 or needs a gradient.
        tensor = tensor.detach().float() if str(tensor.dtype) == "torch.bfloat16" else tensor.detach()
    try:
        given = np.asarray(tensor)
        if given.dtype == dtype.numpy() or dtype == ir.DataType.STRING:
            return given
        with np.errstate(all="ignore"):
            array = given.astype(dtype.numpy())
        kept = np.isfinite(array) == np.isfinite(given) if dtype.is_floating_point() else array == given
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"input {name!r} is not an array of numbers: give one of type {dtype.numpy()}") from error
    if not np.all(kept):
        raise InputError(f"input {name!r} has values that {dtype.numpy()} cannot hold: give an array of that type")
    return array
