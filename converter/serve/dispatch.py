"""Sending each call of an open model down its path: a CUDA graph, an IOBinding, or plain arrays."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

import onnx_ir as ir

from ..runtime import traits
from ..runtime.device import GPU
from ..runtime.feeds import Interface
from ..runtime.tensors import GpuTensor, run_bound, to_array
from ..targets import CPU
from .cuda_graphs import Graph, GraphCache, MostGraphs, Values, as_values, placement_obstacle, shapes_of
from .loaded import Loaded
from .validation import log

T = TypeVar("T")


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
        if uses_gpu_tensors:
            with GPU.shared():
                loaded.device.select()
        if loaded.is_emulated:
            return interface.narrow(self._run_arrays(interface.widen(feed), names))
        has_arrays = not uses_gpu_tensors and not interface.has_bf16
        inputs = feed if has_arrays else interface.values(feed)

        def wrapped(results: Values) -> dict[str, Any]:
            if device is None:
                return {name: to_array(value) for name, value in results.items()}
            return {name: GpuTensor(value, loaded.device) for name, value in results.items()}

        def run(graph: Graph | None) -> dict[str, Any]:
            if graph:
                return wrapped(graph.run(inputs, device, names))
            if has_arrays:
                return self._run_arrays(feed, names)
            return wrapped(run_bound(loaded.plain, inputs, device, names))

        return self._with_graph(inputs, run)

    def run_into(self, feed: dict[str, Any], read: Callable[[Values], T]) -> T:
        """What `read` makes of all the outputs while they are on the GPU. It is called under `GPU.shared()`."""
        plain, device = self.loaded.plain, self.loaded.device.number

        def run(graph: Graph | None) -> T:
            return graph.replay(feed, read) if graph else read(run_bound(plain, as_values(feed), device))

        return self._with_graph(feed, run)

    def run_within(self, inputs: Values, names: Sequence[str]) -> dict[str, Any]:
        """For the `read` of another model's `run_into`: an ordinary run on arrays and on that model's outputs."""
        if not self.interface.has_bf16:
            return self._run_arrays(inputs, names)
        results = run_bound(self.loaded.plain, as_values(inputs), None, names, waits=False)
        return {name: to_array(value) for name, value in results.items()}

    def _with_graph(self, inputs: Values, run: Callable[[Graph | None], T]) -> T:
        """`run` gets the graph for these shapes, if there is one."""
        self.loaded.device.reclaim()
        if self.graphs is None:
            with nullcontext() if self.loaded.device.provider is CPU else GPU.shared():
                return run(None)
        shapes = shapes_of(inputs)
        with GPU.shared():
            results = run(self.graphs.get(shapes))
        self.graphs.count(shapes, inputs)
        return results

    def pin(self, feed: dict[str, Any]) -> None:
        """Capture a CUDA graph for these shapes now, and keep it."""
        if self.graphs:
            self.graphs.pin(self.interface.values(feed))

    def close(self) -> None:
        if self.graphs:
            self.graphs.close()

    def _run_arrays(self, feed: Values, names: Sequence[str]) -> dict[str, Any]:
        """The only path for strings, sequences and maps. It binds and copies just as an IOBinding would."""
        return dict(zip(names, self.loaded.plain.run(names, feed), strict=True))
