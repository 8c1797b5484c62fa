"""CUDA graphs: a run is recorded once for a set of input shapes, and then replayed with a single launch.

The graphs share the weights, but each has an InferenceSession and a thread of its own:
- A replay reuses the addresses of the recorded run's scratch memory. Another run in the same session could be given
  those addresses for its results, or free them. And closing the session is the only way to release a graph.
- ONNX Runtime keeps a graph with the thread that recorded it.

ONNX Runtime captures in CUDA's global mode, in which no other thread of the process may allocate or synchronise. Only
our own calls can be made to wait, so a capture needs the caller's consent, or a process with no other thread.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

import numpy as np
import onnx_ir as ir

from ..errors import one_line
from ..runtime.device import GPU
from ..runtime.distance import agree
from ..runtime.tensors import Copier, allocate, bind, run_bound, to_array, to_value
from .loaded import Loaded
from .validation import log

DEFAULT_GRAPHS = 32
PRIVATE_BYTES = 2 << 30  # For "auto", the most that the graphs together hold of weights that cannot be shared.
# Each graph keeps the scratch memory of a run. Past this many, there is another only while so much of the GPU is free.
SURE_GRAPHS, FREE_SHARE = 4, 0.5
# A capture loads the model again, which a shape that comes back only by chance would never repay.
CALLS_BEFORE_CAPTURE, RECENT_CALLS = 3, 100
STEADY_CALLS = 10  # Of the recent ones. For such shapes, nothing takes less on the host than a graph of their own.
CALLS_BEFORE_EVICTION = 100
SHAPES_COUNTED = 1024
AGREEMENT = 0.05  # Relative L2. Two sessions may pick different bf16 kernels; a broken replay is much further off.
_ARRAY_BYTES = 1 << 20
_THREAD_NAME = "amp-convert-cuda-graph"

T = TypeVar("T")
Values = Mapping[str, Any]
MostGraphs = int | Literal["auto"] | None  # As `Session` takes it.


class Graph:
    """One recorded run: its session, its thread, and fixed buffers that callers never see.

    Replay it under `GPU.shared()`, and close it under `GPU.alone()`.
    """

    def __init__(
        self, loaded: Loaded, inputs: Values, outputs: Values, in_place: tuple[Values, Values] = ({}, {})
    ) -> None:
        """Capture it. `in_place` are further inputs and outputs, which are on the GPU for good and are not copied."""
        self._in_place, self._device = in_place, loaded.device
        with self._device.in_use():
            self._session = loaded.open_for_capture()
            self._thread = ThreadPoolExecutor(1, _THREAD_NAME, initializer=self._device.select)
            self._inputs, self._outputs = allocate(inputs, self._device), allocate(outputs, self._device)
            self._to_inputs = Copier(inputs, self._device)
            self._binding = self._bind(self._session, self._inputs)
        self._takes_arrays = _is_small_and_plain(inputs)
        with GPU.alone():
            try:
                self._record(loaded.plain, inputs)
            except Exception:
                self.close()
                raise

    def _bind(self, session: Any, inputs: Values) -> Any:
        return bind(session, {**inputs, **self._in_place[0]}, {**self._outputs, **self._in_place[1]})

    def run(self, inputs: Values, device: int | None, names: Sequence[str] = ()) -> dict[str, Any]:
        outputs = {name: self._outputs[name] for name in names} or self._outputs
        from_outputs = Copier(outputs, self._device)
        return self.replay(inputs, lambda _: from_outputs.copy(outputs, device, waits=False))

    def replay(self, inputs: Values, read: Callable[[Values], T]) -> T:
        """What `read` makes of the outputs. It must not keep them, since the next replay overwrites them."""

        def on_its_thread() -> T:
            self._overwrite_inputs(inputs)
            self._session.run_with_iobinding(self._binding)
            return read(self._outputs)

        return self._thread.submit(on_its_thread).result()  # Calls queue there, so none sees another's data.

    def _overwrite_inputs(self, inputs: Values) -> None:
        if self._takes_arrays and all(isinstance(each, np.ndarray) for each in inputs.values()):
            for name, buffer in self._inputs.items():
                buffer.update_inplace(np.asarray(inputs[name], order="C"))
        else:
            self._to_inputs.overwrite(self._inputs, as_values(inputs))

    def _record(self, plain: Any, inputs: Values) -> None:
        """Raise unless a replay then agrees with a run of `plain`. Each starts from cleared outputs."""
        buffers, copier = self._outputs, Copier(self._outputs, self._device)
        types = {name: ir.DataType(each.element_type()).numpy() for name, each in buffers.items()}
        zeros = {name: to_value(name, np.zeros(each.shape(), types[name])) for name, each in buffers.items()}
        copier.overwrite(buffers, zeros)
        plain.run_with_iobinding(self._bind(plain, inputs))
        expected = copier.copy(buffers, None)
        self.run(inputs, None)
        copier.overwrite(buffers, zeros)
        replayed = self.run(inputs, None)
        if not all(_is_same_result(to_array(value), to_array(replayed[name])) for name, value in expected.items()):
            raise RuntimeError("a replay did not give the results of an ordinary run")

    def close(self) -> None:
        """Free the GPU's memory now, rather than whenever the last reference goes. The session goes last."""
        thread, _session = self._thread, self._session
        vars(self).clear()
        thread.shutdown()


def _is_small_and_plain(values: Values) -> bool:
    """Whether the runtime can fill such buffers straight from arrays. It holds the GIL meanwhile."""
    has_bf16 = any(each.element_type() == ir.DataType.BFLOAT16 for each in values.values())
    return not has_bf16 and sum(each.tensor_size_in_bytes() for each in values.values()) <= _ARRAY_BYTES


def _is_same_result(expected: np.ndarray, actual: np.ndarray) -> bool:
    # As floats, since two sessions may differ in a few indices too.
    return expected.tobytes() == actual.tobytes() or agree(expected.astype(np.float64), actual, AGREEMENT)


def has_other_threads() -> bool:
    """Whether there is a Python thread that a capture could disturb. The graphs' own work only for calls that wait."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    return any(not thread.name.startswith(_THREAD_NAME) for thread in others)


def placement_obstacle(session: Any, unread: Container[str] = ()) -> str | None:
    """A replay does not read or write host memory, so every input and output has to live on the GPU."""
    if not hasattr(session, "get_input_memory_infos"):
        return "this ONNX Runtime does not say where it keeps a model's inputs"
    inputs = zip(session.get_inputs(), session.get_input_memory_infos(), strict=False)
    places = [*(place for each, place in inputs if each.name not in unread), *session.get_output_memory_infos()]
    if any(place.name != "Cuda" for place in places):
        return "ONNX Runtime keeps an input or an output on the CPU"
    return None


class GraphCache:
    """Graphs for the input shapes that are used most. Its methods take inputs as arrays or OrtValues."""

    def __init__(self, loaded: Loaded, most: MostGraphs, caches: Mapping[str, str]) -> None:
        """`caches` are the outputs that are fed back, by input."""
        self._loaded, self._caches, self._is_limited = loaded, caches, most not in (None, "auto")
        self._is_automatic = most is not None  # Whether `count` captures too, and not only `pin`.
        if most is None or most == "auto":
            most = min(DEFAULT_GRAPHS, PRIVATE_BYTES // max(loaded.private_bytes, 1))
        self._capacity = most
        self._graphs: dict[Hashable, Graph] = {}
        self._pinned: set[Hashable] = set()
        self._calls: Counter[Hashable] = Counter()
        self._recent: deque[Hashable] = deque(maxlen=RECENT_CALLS)
        self._counting, self._capturing = threading.Lock(), threading.Lock()
        self._input_count = len(loaded.plain.get_inputs())
        self.failure = ""
        """Why no further graph is captured."""

    def get(self, shapes: Hashable) -> Graph | None:
        """Call it, and replay the graph, under one `GPU.shared()`."""
        return self._graphs.get(shapes)

    def count(self, shapes: Hashable, inputs: Values) -> None:
        """After a call that has succeeded, so that bad input never reaches a capture. It may capture a graph."""
        # A call that overrides an initializer does not count, since that may be one that the host reads.
        counts = self._is_automatic and len(inputs) == self._input_count
        if counts and self._earns_graph(shapes) and self._capturing.acquire(blocking=False):
            try:
                self._try_capture(shapes, inputs, self._make_room)
            finally:
                self._capturing.release()

    def count_as_recent(self, shapes: Hashable) -> None:
        """For a call that was served by another form of the model."""
        if self._is_automatic:
            with self._counting:
                self._recent.append(shapes)

    def is_steady(self, shapes: Hashable) -> bool:
        """Whether they were warmed up, or are common with one more call."""
        with self._counting:
            return shapes in self._pinned or self._recent.count(shapes) + 1 >= STEADY_CALLS

    def pin(self, inputs: Values) -> None:
        """Capture a graph now, and never evict it. Only a number of graphs that the caller set is a limit."""

        def make_room() -> bool:
            if not self._is_limited:
                self._capacity = max(self._capacity, len(self._graphs) + 1)
            return len(self._graphs) < self._capacity or self._evict()

        shapes = shapes_of(inputs)
        with self._capturing:
            if len(inputs) == self._input_count:
                self._try_capture(shapes, inputs, make_room)
            with self._counting:
                self._pinned |= {shapes} & self._graphs.keys()

    def prepare(self, inputs: Values) -> None:
        """Capture a graph now for shapes that are likely to come, if there is room. Busier shapes may evict it."""

        def has_room() -> bool:
            return len(self._graphs) < self._capacity and self._make_room()

        with self._capturing:
            self._try_capture(shapes_of(inputs), inputs, has_room)

    def close(self) -> None:
        """Release the graphs now. Left to their threads, that could spoil another session's capture."""
        with self._capturing, GPU.alone(), self._counting:
            while self._graphs:
                self._graphs.popitem()[1].close()

    def _earns_graph(self, shapes: Hashable) -> bool:
        """Count a call, and say whether its shapes have now earned a graph."""
        with self._counting:
            if len(self._calls) >= SHAPES_COUNTED:
                self._calls = Counter(dict(self._calls.most_common(SHAPES_COUNTED // 2)))
            self._calls[shapes] += 1
            self._recent.append(shapes)
            if shapes in self._graphs:
                return False
            if len(self._graphs) < self._capacity:
                return self._recent.count(shapes) >= CALLS_BEFORE_CAPTURE
            # A capture loads the model again, so shapes that take turns must not keep evicting each other.
            least = self._least_used()
            return least is not None and self._calls[shapes] >= CALLS_BEFORE_EVICTION + 2 * self._calls[least]

    def _least_used(self) -> Hashable | None:
        return min(
            (each for each in self._graphs if each not in self._pinned), key=self._calls.__getitem__, default=None
        )

    def _make_room(self) -> bool:
        if len(self._graphs) >= self._capacity:
            return self._evict()
        if not self._is_limited and len(self._graphs) >= SURE_GRAPHS:
            with GPU.shared():
                free, total = self._loaded.device.memory()
            if free / max(total, 1) < FREE_SHARE:  # A driver that does not say gives zeros.
                self._capacity = len(self._graphs)
        return len(self._graphs) < self._capacity

    def _evict(self) -> bool:
        with GPU.alone(), self._counting:
            if (least := self._least_used()) is not None:
                self._graphs.pop(least).close()
        return least is not None

    def _try_capture(self, shapes: Hashable, inputs: Values, make_room: Callable[[], bool]) -> None:
        try:
            if shapes not in self._graphs and not self.failure and make_room():
                self._capture(shapes, as_values(inputs))
        except Exception as error:  # ONNX Runtime's errors have no narrower common base.
            self.failure = one_line(error) or type(error).__name__
            log.info("no further CUDA graphs: %s", self.failure)

    def _capture(self, shapes: Hashable, inputs: Values) -> None:
        with self._loaded.device.in_use():
            results = run_bound(self._loaded.plain, inputs, self._loaded.device.number)
        steady = {new for old, new in self._caches.items() if results[new].shape() == inputs[old].shape()}
        if growing := set(self._caches.values()) - steady:
            raise RuntimeError(f"the cache {min(growing)!r} grows with each call, so a graph would serve one step")
        graph = Graph(self._loaded, inputs, results)
        with self._counting:
            self._graphs[shapes] = graph
            if not self._is_limited:
                room = PRIVATE_BYTES // max(self._loaded.load_bytes or 0, 1)
                self._capacity = max(min(self._capacity, room), len(self._graphs))
        log.info("captured a CUDA graph for %s", {name: value.shape() for name, value in inputs.items()})


def shapes_of(inputs: Values) -> Hashable:
    """Of arrays or OrtValues, which have the model's types."""
    shapes = ((name, each.shape if isinstance(each, np.ndarray) else each.shape()) for name, each in inputs.items())
    return frozenset((name, *shape) for name, shape in shapes)


def as_values(inputs: Values) -> Values:
    return {name: to_value(name, each) if isinstance(each, np.ndarray) else each for name, each in inputs.items()}
