"""A cache whose past and present are one buffer, of the greatest length.

The model reads from its mask how full that is. A step of one token gets a mask of the greatest length too, so every
such step has the same shapes and addresses, and one CUDA graph serves them all.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..analysis.decoder import Decoder
from ..errors import InputError, one_line
from ..graph.metadata import SharedCache
from ..runtime.capture_lock import GPU
from ..runtime.feeds import Interface
from ..runtime.tensors import Copier, GpuTensor, bind, to_array, to_value
from .cuda_graphs import Graph
from .decoding import Tensors
from .loaded import Loaded, log


class SharedBuffers:
    def __init__(
        self,
        decoder: Decoder,
        form: SharedCache,
        length: int,
        loaded: Loaded,
        interface: Interface,
        refusals: Callable[[], AbstractContextManager[None]],
        *,
        captures: bool,
    ) -> None:
        self._decoder, self._form, self._length = decoder, form, length
        self._loaded, self._interface, self._refusals, self._captures = loaded, interface, refusals, captures
        self._has_gpu = loaded.device.provider.takes_gpu_tensors
        self._presents = {str(value.name): decoder.caches[value].present for value in decoder.growing}
        self._outputs = [name for name in interface.select(None) if name not in self._presents.values()]
        self._buffers: Tensors = {}
        self._is_spoilt = False  # Whether the buffers may hold a NaN, which could reach the next text.
        self._graphs: dict[object, Graph] = {}  # One at most, by the shapes of its inputs.

    def clear(self) -> None:
        """The buffers are simply written over."""

    def run(self, feed: Tensors, real: np.ndarray, *, on_gpu: bool) -> Tensors:
        if on_gpu and not self._has_gpu:
            raise InputError(f"{self._loaded.device.provider.full_name} returns host arrays: leave out on_gpu")
        new = np.shape(feed[self._form.tokens])[1]
        derived, empty = self._derived(feed, real, new), self._decoder.empty(len(real))
        whole = self._interface.fit(feed | empty | derived)
        given = {name: each for name, each in whole.items() if name not in self._presents}
        inputs = self._values(given)
        with self._refusals():
            if not self._buffers or self._buffers[self._form.past].shape()[0] != len(real):
                self._allocate(empty)
            elif self._is_spoilt and real.shape[1] == new:
                self._wipe(empty)
            device = self._loaded.device.number if on_gpu else None
            results = self._replayed(inputs, device) if new == 1 < real.shape[1] else self._plain(inputs, device)
        if on_gpu:
            self._is_spoilt = True
            return {name: GpuTensor(each, self._loaded.device) for name, each in results.items()}
        arrays = {name: to_array(each) for name, each in results.items()}
        self._is_spoilt = self._is_spoilt or not all(np.isfinite(each).all() for each in arrays.values())
        return self._interface.narrow(arrays)

    def _derived(self, feed: Tensors, real: np.ndarray, new: int) -> Tensors:
        """Each row's tokens lie side by side in the buffers, with its padding left out."""
        decoder, form, past = self._decoder, self._form, real.shape[1] - new
        for name in (each for each in (*self._presents, *(value.name for value in decoder.positions)) if each in feed):
            raise InputError(f"a shared cache keeps {name!r} itself: leave it out, or convert with --cache low")
        # What the first step padded is gone by now.
        step = np.pad(real[:, past:], ((0, 0), (past, 0)), constant_values=True)
        sizes = {form.tokens: SimpleNamespace(shape=(0, new)), form.past: SimpleNamespace(shape=(0, 0, past))}
        if refusal := form.refusal(decoder.derived(step, new) | sizes):
            raise InputError(f"a shared cache cannot take this step: {refusal}. Convert the model with --cache low")
        counts = real.sum(1)
        width = new if not past else self._length if new == 1 else counts.max()
        return decoder.derived(real, new) | {form.mask: np.arange(width) < counts[:, None]}

    def _values(self, feed: Tensors) -> Tensors:
        if self._loaded.is_emulated:
            return {name: to_value(name, each) for name, each in self._interface.widen(feed).items()}
        return self._interface.values(feed)

    @contextmanager
    def _gate(self) -> Iterator[None]:
        with GPU.shared() if self._has_gpu else nullcontext():
            if self._has_gpu:
                self._loaded.device.select()
            yield

    def _zeros(self, name: str, empty: Tensors) -> Tensors:
        """A kernel may read past a row's end before it masks that."""
        batch, heads, _, size = empty[name].shape
        return self._values({name: np.zeros((batch, heads, self._length, size), empty[name].dtype)})

    def _allocate(self, empty: Tensors) -> None:
        _close(self._graphs)
        self._buffers, device = {}, self._loaded.device
        buffers: Tensors = {}
        for zeros in (self._zeros(name, empty) for name in self._presents):
            with self._gate():
                buffers |= Copier(zeros, device).copy(zeros, device.number) if self._has_gpu else zeros
        self._buffers, self._is_spoilt = buffers, False

    def _wipe(self, empty: Tensors) -> None:
        """In place, so that the graph holds."""
        for zeros in (self._zeros(name, empty) for name in self._presents):
            with self._gate():
                Copier(zeros, self._loaded.device).overwrite(self._buffers, zeros)
        self._is_spoilt = False

    @property
    def _in_place(self) -> tuple[Tensors, Tensors]:
        return self._buffers, {self._presents[name]: each for name, each in self._buffers.items()}

    def _plain(self, inputs: Tensors, device: int | None) -> Tensors:
        (pasts, presents), session = self._in_place, self._loaded.plain
        with self._gate():
            binding = bind(session, inputs | pasts, dict.fromkeys(self._outputs) | presents, device)
            session.run_with_iobinding(binding)
            return dict(zip(self._outputs, binding.get_outputs(), strict=False))

    def _replayed(self, inputs: Tensors, device: int | None) -> Tensors:
        """A step may be run again: it writes the same token to the same place."""
        shapes = tuple((name, *value.shape()) for name, value in inputs.items())
        if shapes in self._graphs:
            with GPU.shared():
                return self._graphs[shapes].run(inputs, device)
        results = self._plain(inputs, device)
        if self._captures:
            _close(self._graphs)
            try:
                with GPU.shared():
                    self._graphs[shapes] = graph = Graph(self._loaded, inputs, results, self._in_place)
                with GPU.alone():
                    graph.record(self._loaded.plain, inputs)
            except Exception as error:  # ONNX Runtime's errors have no narrower common base.
                self._captures = False
                _close(self._graphs)
                log.info("no CUDA graph for decoding: %s", one_line(error))
        return results


def _close(graphs: dict[Any, Graph]) -> None:
    while graphs:
        with GPU.alone():
            graphs.popitem()[1].close()
