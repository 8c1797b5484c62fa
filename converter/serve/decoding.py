"""Generating with a decoder: each step takes the new tokens, and all else is kept from the steps before."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..analysis.decoder import Decoder
from ..errors import InputError, one_line
from ..graph.metadata import SharedCache
from ..graph.nodes import rank
from ..runtime.cpu import Feed
from ..runtime.device import GPU, Device
from ..runtime.distance import all_finite
from ..runtime.tensors import Copier, GpuTensor, bind, is_on_gpu, to_array, to_value, upload
from .cuda_graphs import Graph, MostGraphs, has_other_threads
from .dispatch import Dispatcher
from .validation import log

Refusals = Callable[[], AbstractContextManager[None]]  # Turns the runtime's errors into ours.


class Decoding:
    """What `Session.decode` returns. It serves one thread at a time."""

    def __init__(self, decoder: Decoder, cache: "GrowingCache | SharedBuffers", max_length: int) -> None:
        self._decoder, self._cache, self._max_length = decoder, cache, max_length
        self._real: np.ndarray | None = None

    @property
    def length(self) -> int:
        """The tokens so far, padding included."""
        return 0 if self._real is None else self._real.shape[1]

    def step(self, feed: Mapping[str, Any], *, on_gpu: bool = False) -> dict[str, Any]:
        """The outputs that are no cache, for these new tokens. A step that raises changes nothing.

        Args:
            feed: The new tokens. With padding, also their mask. An encoder's states and mask are given in the
                first step alone, and any other input in each.
            on_gpu: Leave the outputs on the GPU.
        """
        decoder, feed = self._decoder, dict(feed) if isinstance(feed, Mapping) else {}
        name = str(decoder.tokens[0].name)
        shape = _shape(feed.get(name, ()))
        if len(shape) < 2 or 0 in shape:
            raise InputError(f"a step needs its new tokens: give {name!r}, of shape [batch, tokens]")
        past = self._past(feed, shape[0])
        if past.shape[1] + shape[1] > self._max_length:
            raise InputError(
                f"{shape[1]} more on {past.shape[1]} tokens would pass max_length, {self._max_length}:"
                " stop here, or decode with a larger one"
            )
        real = np.pad(past, ((0, 0), (0, shape[1])), constant_values=True)
        if decoder.mask is not None and (mask := feed.pop(str(decoder.mask.name), None)) is not None:
            if _shape(mask) not in (shape[:2], real.shape):
                raise InputError(f"{decoder.mask.name!r} has shape {[*_shape(mask)]}: give one of {[*shape[:2]]}")
            if isinstance(mask, GpuTensor):
                mask = mask.numpy()
            mask = np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
            real[:, -mask.shape[1] :] = mask != decoder.padding
        if self._cache.drops_padding and (real[:, : past.shape[1]] != past).any():
            raise InputError("a shared cache cannot change the mask of earlier tokens: convert with --cache low")
        results = self._cache.run(feed, real, on_gpu=on_gpu)
        self._real = real
        return results

    def reset(self) -> None:
        """Start a new text. A shared cache keeps its buffers and its CUDA graph, if the batch stays as large."""
        self._real = None
        self._cache.clear()

    def _past(self, feed: Feed, batch: int) -> np.ndarray:
        given = [_shape(feed[str(value.name)]) for value in self._decoder.growing if value.name in feed]
        if self._real is None:
            length = given[0][-2] if given and len(given[0]) > 1 else 0
            return np.ones((batch, length), bool)
        if given:
            raise InputError("the cache is kept from step to step: leave it out, or call reset() first")
        if batch != len(self._real):
            raise InputError(f"the batch was {len(self._real)}, and is now {batch}: call reset() to start anew")
        return self._real


def _shape(tensor: Any) -> tuple[int, ...]:
    """The shape of a tensor or of nested lists. Of ragged lists, only the leading axes that are regular."""
    return tuple(tensor.shape if hasattr(tensor, "shape") else np.array(tensor, object).shape)


class GrowingCache:
    """A cache that the model returns anew at each step, a little longer. It stays on the GPU in between."""

    drops_padding = False

    def __init__(self, decoder: Decoder, device: Device, fit: Callable[[Feed], Feed], run: Callable[..., Feed]) -> None:
        """`fit` checks a feed, and `run` is the session's."""
        self._decoder, self._device, self._fit, self._run = decoder, device, fit, run
        self._kept: Feed = {}

    def clear(self) -> None:
        self._kept = {}

    def run(self, feed: Feed, real: np.ndarray, *, on_gpu: bool) -> Feed:
        """The outputs that are no cache. `real` says which of the past and the new tokens are no padding."""
        decoder, has_gpu = self._decoder, self._device.provider.takes_gpu_tensors
        new = np.shape(feed[str(decoder.tokens[0].name)])[1]
        derived = decoder.derived(real, new)
        whole = self._fit((self._kept or decoder.empty(len(real))) | derived | feed)
        lasting = {str(value.name): whole[str(value.name)] for value in (*decoder.caches, *decoder.context)}
        if has_gpu and (arrays := {name: each for name, each in lasting.items() if not is_on_gpu(each) and each.size}):
            with GPU.shared():
                lasting |= upload(arrays, self._device)
        results = self._run(whole | lasting, on_gpu=has_gpu or on_gpu)
        self._kept = lasting | decoder.fed_back(results, is_first=real.shape[1] == new)
        presents = {role.present for role in decoder.caches.values()}
        wanted = {name: each for name, each in results.items() if name not in presents}
        return {
            name: each.numpy() if isinstance(each, GpuTensor) and not on_gpu else each for name, each in wanted.items()
        }


class SharedBuffers:
    """A cache whose past and present are one buffer, of the greatest length.

    The model reads from its mask how full that is. A step of one token gets a mask of the greatest length too, so every
    such step has the same shapes and addresses, and one CUDA graph serves them all.
    """

    drops_padding = True

    def __init__(
        self,
        decoder: Decoder,
        form: SharedCache,
        length: int,
        model: Dispatcher,
        refusals: Refusals,
        graphs: MostGraphs,
    ) -> None:
        self._decoder, self._form, self._length = decoder, form, length
        self._loaded, self._interface, self._device = model.loaded, model.interface, model.loaded.device
        self._refusals, self._captures = refusals, graphs != 0
        self._has_consent = graphs is not None  # To a capture while other threads run.
        self._has_gpu = self._device.provider.takes_gpu_tensors
        self._presents = {str(value.name): decoder.caches[value].present for value in decoder.growing}
        self._outputs = [name for name in model.interface.select(None) if name not in self._presents.values()]
        self._buffers: Feed = {}
        self._is_spoilt = False  # Whether the buffers may hold a NaN, which could reach the next text.
        self._graphs: dict[object, Graph] = {}  # One at most, by the shapes of its inputs.

    def clear(self) -> None:
        """The buffers are simply written over."""

    def run(self, feed: Feed, real: np.ndarray, *, on_gpu: bool) -> Feed:
        if on_gpu and not self._has_gpu:
            raise InputError(f"{self._device.provider.full_name} returns host arrays: leave out on_gpu")
        new = np.shape(feed[self._form.tokens])[1]
        derived, empty = self._derived(feed, real, new), self._decoder.empty(len(real))
        whole = self._interface.fit(feed | empty | derived)
        given = {name: each for name, each in whole.items() if name not in self._presents}
        inputs = self._values(given)
        with self._refusals():
            self._device.reclaim()
            if not self._buffers or self._buffers[self._form.past].shape()[0] != len(real):
                self._allocate(empty)
            elif self._is_spoilt and real.shape[1] == new:
                self._wipe(empty)
            device = self._device.number if on_gpu else None
            results = self._replayed(inputs, device) if new == 1 < real.shape[1] else self._plain(inputs, device)
        if on_gpu:
            self._is_spoilt = True
            return {name: GpuTensor(each, self._device) for name, each in results.items()}
        arrays = {name: to_array(each) for name, each in results.items()}
        self._is_spoilt = self._is_spoilt or not all_finite(arrays.values())
        return self._interface.narrow(arrays)

    def _derived(self, feed: Feed, real: np.ndarray, new: int) -> Feed:
        """Each row's tokens lie side by side in the buffers, with its padding left out."""
        decoder, form, past = self._decoder, self._form, real.shape[1] - new
        if given := [name for name in (*self._presents, *(value.name for value in decoder.positions)) if name in feed]:
            raise InputError(f"a shared cache keeps {given[0]!r} itself: leave it out, or convert with --cache low")
        # What the first step padded is gone by now.
        step = np.pad(real[:, past:], ((0, 0), (past, 0)), constant_values=True)
        sizes = {form.tokens: SimpleNamespace(shape=(0, new)), form.past: SimpleNamespace(shape=(0, 0, past))}
        if refusal := form.refusal(decoder.derived(step, new) | sizes):
            raise InputError(f"a shared cache cannot take this step: {refusal}. Convert the model with --cache low")
        counts = real.sum(1)
        later_width = self._length if new == 1 else counts.max()
        width = later_width if past else new
        if past and (counts == counts[0]).all():
            real = np.ones((len(real), counts[0]), bool)
        elif past and (flat := [value.name for value in decoder.positions if rank(value) == 1]):
            raise InputError(
                f"{flat[0]!r} is one row for all texts, so with a shared cache they must be equally long:"
                " convert with --cache low, and pad on the left"
            )
        return decoder.derived(real, new) | {form.mask: np.arange(width) < counts[:, None]}

    def _values(self, feed: Feed) -> Feed:
        if self._loaded.is_emulated:
            return {name: to_value(name, each) for name, each in self._interface.widen(feed).items()}
        return self._interface.values(feed)

    def _zeros(self, name: str, empty: Feed) -> Feed:
        """A kernel may read past a row's end before it masks that."""
        batch, heads, _, size = empty[name].shape
        return self._values({name: np.zeros((batch, heads, self._length, size), empty[name].dtype)})

    def _allocate(self, empty: Feed) -> None:
        self._close_graph()
        self._buffers, device = {}, self._device
        buffers: Feed = {}
        for zeros in (self._zeros(name, empty) for name in self._presents):
            with self._device.in_use():
                buffers |= Copier(zeros, device).copy(zeros, device.number) if self._has_gpu else zeros
        self._buffers, self._is_spoilt = buffers, False

    def _wipe(self, empty: Feed) -> None:
        """In place, so that the graph holds."""
        for zeros in (self._zeros(name, empty) for name in self._presents):
            with self._device.in_use():
                Copier(zeros, self._device).overwrite(self._buffers, zeros)
        self._is_spoilt = False

    @property
    def _in_place(self) -> tuple[Feed, Feed]:
        return self._buffers, {self._presents[name]: each for name, each in self._buffers.items()}

    def _plain(self, inputs: Feed, device: int | None) -> Feed:
        (pasts, presents), session = self._in_place, self._loaded.plain
        with self._device.in_use():
            binding = bind(session, inputs | pasts, dict.fromkeys(self._outputs) | presents, device)
            session.run_with_iobinding(binding)
            return dict(zip(self._outputs, binding.get_outputs(), strict=False))

    def _replayed(self, inputs: Feed, device: int | None) -> Feed:
        """A step may be run again: it writes the same token to the same place."""
        shapes = tuple((name, *value.shape()) for name, value in inputs.items())
        if shapes in self._graphs:
            with GPU.shared():
                return self._graphs[shapes].run(inputs, device)
        results = self._plain(inputs, device)
        if self._captures and (self._has_consent or not has_other_threads()):
            self._close_graph()
            try:
                self._graphs[shapes] = Graph(self._loaded, inputs, results, self._in_place)
            except Exception as error:  # ONNX Runtime's errors have no narrower common base.
                self._captures = False
                log.info("no CUDA graph for decoding: %s", one_line(error))
        return results

    def _close_graph(self) -> None:
        if self._graphs:
            with GPU.alone():
                self._graphs.popitem()[1].close()
