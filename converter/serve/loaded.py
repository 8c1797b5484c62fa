"""A model that is open on a provider, and can be opened again on the same weights."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..errors import AmpConvertError, CannotRunError, one_line
from ..files.load import source_of
from ..files.save import Scratch
from ..runtime import traits
from ..runtime.capture_lock import GPU
from ..runtime.device import Device
from ..runtime.emulation import emulate
from ..runtime.plain import lacks_only_activations, with_plain_activations
from ..runtime.providers import import_runtime, open_session
from ..runtime.settings import Settings
from ..spelling import warn
from ..targets import CPU
from .engine_cache import with_cache
from .layout import added_copies
from .weights import shareable, upload_weights

log = logging.getLogger("amp_convert")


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
        """What the first of them took of the card's memory. Only this shows the weights that the runtime folds."""
        self._path, self._settings, self._options = path, settings, {**tuned, **options}
        self._stamps = _stamps(source_of(graph).files)
        if device.provider is CPU:
            self.plain = self._open_on_cpu(graph)
            """The InferenceSession for ordinary runs."""
            return
        self._options = with_cache(self._options, device.provider, source_of(graph).files, import_runtime().__version__)
        with GPU.shared():
            self.plain = self._open_on_gpu(graph, options, shares=shares and not settings.is_fixed)

    def open_for_capture(self) -> Any:
        """Another InferenceSession, which records a CUDA graph in its first run. The caller holds the gate."""
        self.require_unchanged()
        options, settings = self._options | {"enable_cuda_graph": 1}, replace(self._settings, has_threads=False)
        before = self.device.memory()[0]
        session = open_session(self._path, self.device.provider, options, settings=settings)
        if self.load_bytes is None:
            self.load_bytes = before - self.device.memory()[0]
        return session

    def variant(self, path: Path, graph: ir.Model) -> "Loaded":
        """Another form of the model, opened in the same way. A weight of the same name must be the same."""
        return Loaded(path, graph, self.device, self._settings, self._options, {}, shares=bool(self._settings.weights))

    def require_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            if not path.is_file() or path.stat().st_mtime_ns != stamp:
                remedy = "leave a model's files in place while it is served, or make a new Session"
                raise CannotRunError(f"{path} has changed or gone since the session began: {remedy}")

    def _open_on_cpu(self, graph: ir.Model) -> Any:
        cause = "has too few bf16 kernels"
        if not traits.uses(graph, ir.DataType.BFLOAT16):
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
        notify(f"the CPU provider {cause}, so the model is emulated in fp32 with 16-bit rounding, which is slow")
        return session

    def _open_on_gpu(self, graph: ir.Model, given: Mapping[str, Any], *, shares: bool) -> Any:
        provider, layout = self.device.provider, dict(self.device.provider.channels_last)
        is_nhwc = any(str(self._options.get(name, 0)).lower() not in ("0", "false") for name in layout)
        is_wanted = is_nhwc or (self._options.keys().isdisjoint(layout) and traits.prefers_nhwc(graph))
        if layout and is_wanted and given.keys().isdisjoint(layout):
            plain = {name: each for name, each in self._options.items() if name not in layout}
            try:
                if count := added_copies(graph, provider, plain, layout, self._settings.libraries):
                    raise CannotRunError(f"it would add {count} copies to or from the host")
                return self._open(graph, plain | layout, shares=shares, is_nhwc=True)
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
        session = open_session(self._path, self.device.provider, options, settings=settings)
        self._settings, self._options = settings, options
        self.private_bytes -= sum(each.nbytes for each in tensors.values())
        return session


def _stamps(files: tuple[Path, ...]) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in files}


def notify(message: str) -> None:
    warn(message, stacklevel=3)
