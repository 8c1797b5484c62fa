"""Sending each call of an open model down its path: a CUDA graph, an IOBinding, or plain arrays."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import onnx_ir as ir

from ..runtime import traits
from ..runtime.device import GPU
from ..runtime.feeds import Interface
from ..runtime.tensors import GpuTensor, run_bound, to_array
from ..targets import CPU
from .cuda_graphs import GraphCache, MostGraphs, placement_obstacle
from .loaded import Loaded
from .validation import log


class Dispatcher:
    def __init__(self, loaded: Loaded, model: ir.Model, cuda_graphs: MostGraphs) -> None:
        self.loaded, self.interface = loaded, Interface(model)
        self.graphs: GraphCache | None = None
        if cuda_graphs == 0:
            return
        if obstacle := traits.replay_obstacle(model) or placement_obstacle(loaded.plain):
            log.info("no CUDA graphs: %s", obstacle)
        else:
            self.graphs = GraphCache(loaded, cuda_graphs, traits.caches(model))

    def run(
        self, feed: dict[str, Any], names: Sequence[str], device: int | None = None, *, uses_gpu_tensors: bool = False
    ) -> dict[str, Any]:
        """The results stay on the GPU `device`, if there is one."""
        loaded, interface = self.loaded, self.interface
        loaded.device.reclaim()
        if uses_gpu_tensors:
            with GPU.shared():
                loaded.device.select()
        if loaded.is_emulated:
            return interface.narrow(self._run_arrays(interface.widen(feed), names))
        if self.graphs:
            results = self.graphs.run(interface.values(feed), device, names)
        else:
            with nullcontext() if loaded.device.provider is CPU else GPU.shared():
                if not uses_gpu_tensors and not interface.has_bf16:
                    return self._run_arrays(feed, names)
                results = run_bound(loaded.plain, interface.values(feed), device, names)
        if device is None:
            return {name: to_array(value) for name, value in results.items()}
        return {name: GpuTensor(value, loaded.device) for name, value in results.items()}

    def pin(self, feed: dict[str, Any]) -> None:
        """Capture a CUDA graph for these shapes now, and keep it."""
        if self.graphs:
            self.graphs.pin(self.interface.values(feed))

    def close(self) -> None:
        if self.graphs:
            self.graphs.close()

    def _run_arrays(self, feed: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
        """The only path for strings, sequences and maps. It binds and copies just as an IOBinding would."""
        return dict(zip(names, self.loaded.plain.run(names, feed), strict=True))
