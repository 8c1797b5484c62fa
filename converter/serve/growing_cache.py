"""A cache that the model returns anew at each step, a little longer. It stays on the GPU in between."""

from collections.abc import Callable

import numpy as np

from ..analysis.decoder import Decoder
from ..runtime.capture_lock import GPU
from ..runtime.device import Device
from ..runtime.tensors import GpuTensor, is_on_gpu, upload
from .decoding import Tensors


class GrowingCache:
    def __init__(
        self, decoder: Decoder, device: Device, fit: Callable[[Tensors], Tensors], run: Callable[..., Tensors]
    ) -> None:
        """`fit` checks a feed, and `run` is the session's."""
        self._decoder, self._device, self._fit, self._run = decoder, device, fit, run
        self._kept: Tensors = {}

    def clear(self) -> None:
        self._kept = {}

    def run(self, feed: Tensors, real: np.ndarray, *, on_gpu: bool) -> Tensors:
        decoder, has_gpu = self._decoder, self._device.provider.takes_gpu_tensors
        new = np.shape(feed[str(decoder.tokens[0].name)])[1]
        derived = decoder.derived(real, new)
        whole = self._fit((self._kept or decoder.empty(len(real))) | derived | feed)
        lasting = {name: whole[name] for value in (*decoder.caches, *decoder.context) if (name := str(value.name))}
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
