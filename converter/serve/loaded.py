"""A model that is open on a provider, and can be opened again on the same copy of its weights on the GPU."""

import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import AmpConvertError, CannotRunError, one_line
from ..files.load import load, source_of
from ..files.save import Scratch
from ..graph.metadata import WEIGHTS_ONLY
from ..graph.nodes import bodies, op, sole_reader, weight
from ..ops import FUSED, HEAVY, RECURRENT
from ..runtime import traits
from ..runtime.device import GPU, Device
from ..runtime.emulation import emulate, lacks_only_activations, with_plain_activations
from ..runtime.nhwc import prefers_nhwc
from ..runtime.providers import import_runtime, open_session
from ..runtime.settings import Settings, small_model
from ..runtime.tensors import Copier, borrowed, run_bound, to_value
from ..spelling import warn
from ..targets import CPU
from .offsets import KERNEL, KERNEL_OPTION, LARGEST_COPY, WITHOUT_CUDNN, can_replace_offsets, without_offsets
from .provider_options import added_copies, is_on, precision_options, with_engine_cache
from .validation import log

_SMALLEST = 4096  # Bytes.
_TYPES = tuple(ir.DataType[name] for name in ("BFLOAT16", "FLOAT", "FLOAT16", "INT8", "UINT8"))
_CONVOLUTIONS = ("Conv", "ConvTranspose")
_LEFT_ALONE = (HEAVY | FUSED.keys()) - set(RECURRENT)  # cuDNN's recurrences keep a packed copy.


class Loaded:
    def __init__(
        self,
        path: Path,
        graph: ir.Model,
        device: Device,
        settings: Settings,
        options: Mapping[str, Any],
        tuned: Mapping[str, str],
        *,
        shares: bool,
    ) -> None:
        """`options` are the caller's provider options, and win over the `tuned` ones. `shares` is for the weights."""
        self.device, self.is_emulated = device, False
        self.private_bytes = traits.weight_bytes(graph)
        """The weights that each further session holds for itself."""
        self.load_bytes: int | None = None
        """What the first of them took of the GPU's memory. Only this shows the weights that the runtime folds."""
        self._path, self._settings = path, settings
        self._opened, self._files = path, ExitStack()  # What the runtime loads, which may be a temporary copy.
        weakref.finalize(self, self._files.close)
        self._options = {**precision_options(graph, device), **tuned, **options}
        self._stamps = {file: file.stat().st_mtime_ns for file in source_of(graph).files}
        if device.provider is CPU:
            self.plain = self._open_on_cpu(graph)
            """The InferenceSession for ordinary runs."""
            return
        self._options = with_engine_cache(self._options, device.provider, source_of(graph).files)
        if (
            can_replace_offsets(graph, device.provider)
            and str(self._options.setdefault(KERNEL_OPTION, KERNEL)) in WITHOUT_CUDNN
        ):
            self._leave_out_offsets(graph)
        with GPU.shared():
            self.plain = self._open_on_gpu(graph, options, shares=shares and not settings.is_fixed)

    def _leave_out_offsets(self, graph: ir.Model) -> None:
        if self._settings.is_fixed or traits.weight_bytes(graph) > LARGEST_COPY:
            return
        try:
            self._opened = self._files.enter_context(Scratch()).write(without_offsets(graph))
        except AmpConvertError as error:
            self._files.close()
            log.info("attention keeps its offsets: %s", error)

    def open_for_capture(self) -> Any:
        """Another InferenceSession, to record a CUDA graph in its first run. The caller holds the capture lock."""
        self.require_unchanged()
        options, settings = self._options | {"enable_cuda_graph": 1}, replace(self._settings, has_threads=False)
        before = self.device.memory()[0]
        session = open_session(self._opened, self.device.provider, options, settings=settings)
        if self.load_bytes is None:
            self.load_bytes = before - self.device.memory()[0]
        return session

    def variant(self, path: Path, graph: ir.Model) -> "Loaded":
        """Another form of the model, opened in the same way. A weight of the same name must be the same."""
        return Loaded(path, graph, self.device, self._settings, self._options, {}, shares=bool(self._settings.weights))

    def read_again(self) -> ir.Model:
        self.require_unchanged()
        return load(self._path)

    def require_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if not path.is_file() or path.stat().st_mtime_ns != stamp:
                remedy = "leave a model's files in place while it is served, or make a new Session"
                raise CannotRunError(f"{path} has changed or gone since the session began: {remedy}")

    def _open_on_cpu(self, graph: ir.Model) -> Any:
        cause = "has too few bf16 kernels"
        if WEIGHTS_ONLY.of(graph) or not traits.uses(graph, ir.DataType.BFLOAT16):
            try:
                if lacks_only_activations(graph):
                    with Scratch() as scratch:
                        path = scratch.write(with_plain_activations(graph))
                        return open_session(path, CPU, self._options, settings=self._settings)
                return open_session(self._path, CPU, self._options, settings=self._settings)
            except CannotRunError:
                if not traits.uses(graph, ir.DataType.FLOAT16):
                    raise
                cause = "lacks an fp16 kernel that the model needs"
        with Scratch() as scratch:
            path = scratch.write(emulate(graph))
            session = open_session(path, CPU, self._options, optimise=False, settings=self._settings)
        self.is_emulated = True
        warn(f"the CPU provider {cause}, so the model is emulated in fp32 with 16-bit rounding, which is slow")
        return session

    def _open_on_gpu(self, graph: ir.Model, given: Mapping[str, Any], *, shares: bool) -> Any:
        provider, nhwc = self.device.provider, dict(self.device.provider.channels_last)
        is_nhwc = any(is_on(self._options.get(name, 0)) for name in nhwc)
        is_wanted = is_nhwc or (self._options.keys().isdisjoint(nhwc) and prefers_nhwc(graph))
        if nhwc and is_wanted and given.keys().isdisjoint(nhwc):
            plain = {name: each for name, each in self._options.items() if name not in nhwc}
            try:
                if count := added_copies(graph, provider, plain, self._settings.libraries):
                    raise CannotRunError(f"it would add {count} copies to or from the host")
                return self._open(graph, plain | nhwc, shares=shares, is_nhwc=True)
            except AmpConvertError as error:
                log.info("no NHWC layout: %s", error)
            return self._open(graph, plain, shares=shares, is_nhwc=False)
        return self._open(graph, self._options, shares=shares, is_nhwc=is_nhwc)

    def _open(self, graph: ir.Model, options: dict[str, Any], *, shares: bool, is_nhwc: bool) -> Any:
        settings, tensors = self._settings, shareable(graph, is_nhwc=is_nhwc) if shares else {}
        there = {name: each for name, each in settings.weights.items() if name in tensors}
        try:
            if tensors:
                missing = {name: each for name, each in tensors.items() if name not in there}
                settings = replace(settings, weights=there | upload_weights(missing, self.device))
                settings.make(import_runtime(), optimise=True)  # The caller may have given one of them already.
        except Exception as error:  # ONNX Runtime's errors have no narrower common base.
            log.info("no shared weights: %s", one_line(error))
            settings, tensors = replace(self._settings, weights={}), {}
        session = open_session(self._opened, self.device.provider, options, settings=settings)
        self._settings, self._options = settings, options
        self.private_bytes -= sum(each.nbytes for each in tensors.values())
        return session


def shareable(model: ir.Model, *, is_nhwc: bool) -> dict[str, ir.TensorProtocol]:
    """The weights that the runtime is known to leave alone.

    It puts a shared value in an initializer's place by its name, after it has optimised the graph. And its optimiser
    transposes some initializers and keeps their names.
    """

    def is_read_as_it_is(node: ir.Node, index: int) -> bool:
        if op(node) in _CONVOLUTIONS and (is_nhwc or _absorbs_its_reader(node)):
            return False  # Each session makes new weights of them.
        return op(node) in _LEFT_ALONE or (op(node), index) == ("Gather", 0)

    def is_left_alone(value: ir.Value) -> bool:
        # A Transpose of it is folded into a new weight, as when a table is also the output matrix.
        uses = [use for use in value.uses() if op(use.node) != "Transpose"]
        return bool(uses) and not value.is_graph_output() and all(is_read_as_it_is(*use) for use in uses)

    if any(any(bodies(node)) for node in model.graph):  # It has no graphs, and a body may reuse a name.
        return {}
    return {
        name: tensor
        for name, value in model.graph.initializers.items()
        if (tensor := weight(value)) is not None and tensor.dtype in _TYPES and tensor.nbytes >= _SMALLEST
        if is_left_alone(value)
    }


def _absorbs_its_reader(convolution: ir.Node) -> bool:
    reader = sole_reader(convolution.outputs[0])
    return reader is not None and op(reader) in ("BatchNormalization", "Mul") and weight(reader.inputs[1]) is not None


def upload_weights(tensors: dict[str, ir.TensorProtocol], device: Device) -> dict[str, Any]:
    """One is in host memory at a time. They pass through sessions of their own, whose pools are freed with them."""
    staging, values = Device(device.provider, device.number), {}
    staging.select()
    pools = {dtype: _pool(dtype, device) for dtype in {each.dtype for each in tensors.values()}}
    for name, tensor in tensors.items():
        like = {"x": np.zeros((), tensor.dtype.numpy()), "shape": np.array(tensor.shape.numpy(), np.int64)}
        target = run_bound(pools[tensor.dtype], {key: to_value(key, each) for key, each in like.items()}, device.number)
        source = {"y": to_value(name, tensor.numpy())}
        Copier(source, staging).overwrite(target, source)
        values[name] = borrowed(target["y"])
    return values


def _pool(dtype: ir.DataType, device: Device) -> Any:
    """A session that makes a tensor of any shape. OrtValue's own pool doubles as it grows, and is never freed."""
    text = f"g ({dtype.name.lower()} x, int64[N] shape) => ({dtype.name.lower()}[] y) {{ y = Expand(x, shape) }}"
    return device.open(small_model(text), arena_extend_strategy="kSameAsRequested")
