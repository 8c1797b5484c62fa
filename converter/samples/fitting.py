"""Bringing the user's arrays to the model's inputs: their names, their types, and their batch axis."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from ..analysis.decoder import decoder_of
from ..analysis.roles import roles_of
from ..errors import InputError
from ..files.blame import blaming
from ..graph.nodes import rank
from ..runtime.cpu import Feed
from ..runtime.feeds import Interface
from .feeder import as_first_step
from .sizes import fixed_size, is_batch

_COMPLEX = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
# A batch past the first is a whole data set, and is run in parts of the second.
_LARGE_BYTES, _PART_BYTES = 256 << 20, 4 << 20


class Fitter:
    def __init__(self, model: ir.Model) -> None:
        with blaming(model):
            self._roles = roles_of(model)
            self._decoder = decoder_of(model, self._roles)
        self._inputs, self._interface = {str(value.name): value for value in model.graph.inputs}, Interface(model)

    def fit(self, feed: Any) -> Iterator[Feed]:
        """Host arrays of the model's input types: one feed, or one for each of the samples that are stacked in it."""
        for each in self._unstacked(self._taken(feed)):
            yield self._interface.fit(each if self._decoder is None else as_first_step(each, self._decoder))

    def rows(self, feed: Feed) -> int:
        """How many samples a batch holds. A first axis of a fixed size may be anything, unless it counts media."""
        for value, role in self._roles.items():
            is_counted = fixed_size(value, 0) is None or role.kind in ("audio", "ids", "image")
            if is_counted and (rank(value) or 0) > 1 and is_batch(value, role, 0) and value.name in feed:
                return max(len(feed[str(value.name)]), 1)
        return 1

    def _taken(self, feed: Any) -> Feed:
        """Arrays that the model does not take, such as labels, are dropped."""
        if not isinstance(feed, Mapping):
            raise InputError(f"a sample is a {type(feed).__name__}; give a dict from input names to arrays")
        by_lower = {str(name).casefold(): each for name, each in feed.items() if name not in self._inputs}
        taken: Feed = {}
        for name, value in self._inputs.items():
            tensor: Any = feed[name] if name in feed else by_lower.get(name.casefold())
            is_complex = "complex" in str(getattr(tensor, "dtype", ""))  # As numpy and torch both name it.
            if is_complex and value.dtype not in _COMPLEX:
                raise InputError(f"input {name!r} is complex, and the model takes real numbers; give those")
            if tensor is not None or name in feed:
                taken[name] = tensor.cpu() if hasattr(tensor, "cpu") else tensor
        return taken

    def _unstacked(self, feed: Feed) -> Iterator[Feed]:
        """An input that is not stacked, such as a setting, goes with each sample."""
        arrays: dict[str, Any] = {}
        for name, tensor in feed.items():
            value = self._inputs[name]
            if isinstance(value.type, ir.TensorType) and value.shape and (array := _sliceable(tensor)) is not None:
                arrays[name] = array[None] if _fits((1, *array.shape), value) else array
        stacks = {name: _as_stack(array, self._inputs[name]) for name, array in arrays.items()}
        stacks = {name: stack for name, stack in stacks.items() if stack is not None}
        if len(counts := {len(stack) for stack in stacks.values()}) > 1:
            sizes = ", ".join(f"{len(stack)} for {name!r}" for name, stack in stacks.items())
            raise InputError(f"the inputs hold different numbers of samples ({sizes}); give as many for each")
        if stacks:
            (count,) = counts
            if any(stack.ndim > arrays[name].ndim for name, stack in stacks.items()):  # So a free batch is cut alike.
                stacks |= {name: each[:, None] for name, each in self._batched(arrays, count).items()}
            scalars = (name for name in feed if rank(self._inputs[name]) == 0 and np.shape(feed[name]) == (count,))
            stacks |= {name: feed[name] for name in scalars}
            yield from (feed | arrays | {name: each[index] for name, each in stacks.items()} for index in range(count))
            return
        feed = feed | arrays
        size = sum(each.nbytes for each in arrays.values())
        count = self.rows(arrays) if size > _LARGE_BYTES else 1
        batched = self._batched(arrays, count)
        if count == 1 or any(each.ndim > 1 for name, each in arrays.items() if name not in batched):
            yield feed
            return
        step = max(count * _PART_BYTES // size, 1)
        for start in range(0, count, step):
            yield feed | {name: each[start : start + step] for name, each in batched.items()}

    def _batched(self, arrays: Feed, count: int) -> Feed:
        """Those that fit as they are, with a batch of any size that holds this many rows."""
        return {
            str(value.name): arrays[str(value.name)]
            for value, role in self._roles.items()
            if value.name in arrays and fixed_size(value, 0) is None and is_batch(value, role, 0)
            if _fits(arrays[str(value.name)].shape, value) and len(arrays[str(value.name)]) == count
        }


def _sliceable(tensor: Any) -> Any:
    """A numpy array or a torch tensor. What is neither, nor can be made one, is left for `Interface` to refuse."""
    try:
        return tensor if hasattr(tensor, "detach") else np.asarray(tensor)
    except (TypeError, ValueError, RuntimeError):
        return None


def _fits(shape: tuple[int, ...], value: ir.Value) -> bool:
    declared = list(value.shape or ())
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(a == b or not isinstance(a, int) or a < 0 for a, b in pairs)


def _as_stack(array: Any, value: ir.Value) -> Any:
    """With a first axis that counts samples, if it holds several: on an axis of their own, or on a fixed batch's."""
    if not array.ndim or not len(array) or _fits(array.shape, value):
        return None
    if _fits(array.shape[1:], value):
        return array
    batch = fixed_size(value, 0)
    if batch and len(array) % batch == 0 and _fits((batch, *array.shape[1:]), value) and (batch == 1 or array.ndim > 1):
        return array.reshape(len(array) // batch, batch, *array.shape[1:])
    return None
