"""Generating with a decoder: each step takes the new tokens, and all else is kept from the steps before."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from ..analysis.decoder import Decoder
from ..errors import InputError
from ..runtime.tensors import GpuTensor

Tensors = dict[str, Any]


class Cache(Protocol):
    """Runs the steps of one text, or one batch of them."""

    def run(self, feed: Tensors, real: np.ndarray, *, on_gpu: bool) -> Tensors:
        """The outputs that are no cache. `real` says which of the past and the new tokens are no padding."""

    def clear(self) -> None: ...


class Decoding:
    """What `Session.decode` returns. It serves one thread at a time."""

    def __init__(self, decoder: Decoder, cache: Cache, max_length: int) -> None:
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
            mask = (
                mask.numpy()
                if isinstance(mask, GpuTensor)
                else np.asarray(mask.cpu() if hasattr(mask, "cpu") else mask)
            )
            real[:, -mask.shape[1] :] = mask != decoder.padding
        results = self._cache.run(feed, real, on_gpu=on_gpu)
        self._real = real
        return results

    def reset(self) -> None:
        """Start a new text. A shared cache keeps its buffers and its CUDA graph, if the batch stays as large."""
        self._real = None
        self._cache.clear()

    def _past(self, feed: Tensors, batch: int) -> np.ndarray:
        given = [feed[name] for value in self._decoder.growing if (name := str(value.name)) in feed]
        if self._real is None:
            return np.ones((batch, (0, 0, *_shape(given[0] if given else ()))[-2]), bool)
        if given:
            raise InputError("the cache is kept from step to step: leave it out, or call reset() first")
        if batch != len(self._real):
            raise InputError(f"the batch was {len(self._real)}, and is now {batch}: call reset() to start anew")
        return self._real


def _shape(tensor: Any) -> tuple[int, ...]:
    """Of ragged lists, that of their even part."""
    return tuple(tensor.shape if hasattr(tensor, "shape") else np.array(tensor, object).shape)
