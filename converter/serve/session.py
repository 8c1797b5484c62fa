"""Running a model on the best provider, with the settings that suit it."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ..analysis.decoder import Decoder, decoder_of
from ..analysis.roles import roles_of
from ..errors import AmpConvertError, CannotRunError, InputError, one_line
from ..files.load import load
from ..files.save import remove_temporary, save
from ..graph.metadata import (
    GEMM_TUNING,
    GRAPHS,
    SharedCache,
    describe,
    marked_limits,
    marked_shared_cache,
)
from ..graph.nodes import readers
from ..runtime import traits
from ..runtime.cpu import WorkerSession
from ..runtime.device import GPU, Device
from ..runtime.providers import choose, import_runtime
from ..runtime.settings import Libraries, library_paths, settings_from
from ..runtime.tensors import GpuTensor, is_on_gpu
from ..runtime.worker import CrashError
from ..samples.generate import synthetic_request
from ..spelling import warn
from ..targets import CPU
from ..transforms.normalise import normalised_copy
from .buckets import Buckets
from .cuda_graphs import MostGraphs, placement_obstacle
from .decoding import Decoding, GrowingCache, SharedBuffers
from .dispatch import Dispatcher
from .loaded import Loaded
from .packing import Packing, may_pack
from .padding_proof import prove
from .provider_options import require_safe, tuned_settings
from .validation import device_id, faults_met, idle_provider, log, mismatches, provider_options_of

_LIFT = "Split the batch, or convert the model with --no-fuse"


class Session:
    """Runs a model with ONNX Runtime. Any number of threads may call `run`.

    Args:
        model: A path, a ModelProto, an onnx-ir model, or the result of `convert_model`.
        provider: `cuda`, `migraphx`, `rocm` or `cpu`. By default, the first of these that works here.
            `tensorrt`, `tensorrt-rtx` and `webgpu` are used only when they are named.
        provider_options: ONNX Runtime's options for the provider, such as `device_id`. They win over the defaults.
        cuda_graphs: By default, only `warm_up` captures CUDA graphs, and `decode` in a process with one thread. With a
            number, any call may, for that many sets of input shapes; `"auto"` is up to 32, as memory allows. 0 is none.
            During a capture, other threads of the process must not use CUDA except through a `Session`.
        buckets: For a dynamic axis, by its name, the sizes that inputs are padded up to. Outputs are cut back.
        skip_padding: Whether to compute only the real tokens of a padded batch. By default, where no result changes.
            With True, results for the tokens that the mask hides may be zeros.
        session_options: An `onnxruntime.SessionOptions`. It is not changed.
        custom_ops: The path of a library of custom ops, or several. Loading one runs its code.
    """

    def __init__(
        self,
        model: Any,
        provider: str | None = None,
        *,
        provider_options: Mapping[str, Any] | None = None,
        cuda_graphs: MostGraphs = None,
        buckets: Mapping[str, Iterable[int]] | None = None,
        skip_padding: bool | None = None,
        session_options: Any = None,
        custom_ops: Libraries | None = (),
    ) -> None:
        options, libraries = provider_options_of(provider_options, cuda_graphs), library_paths(custom_ops)
        number = device_id(options)
        with GPU.shared():
            self._provider, notices = choose(provider, number)
        self._device = Device(self._provider, number)
        self._path = self._as_file(model)
        graph = load(self._path)
        for notice in (*notices, *mismatches(graph, self._provider)):
            warn(notice)

        self._limits = marked_limits(graph, self._provider)
        is_custom = traits.has_custom_ops(graph)
        settings = settings_from(session_options, libraries, import_runtime(), has_custom_ops=is_custom)
        self._settings, self._padding = settings, None
        if buckets is not None and (padded := Buckets(graph, buckets)).sizes:
            prove(padded, graph)
            self._padding = padded

        require_safe(options, settings, graph, self._device)
        tuned = tuned_settings(graph, self._device)
        if GEMM_TUNING in tuned:
            settings = replace(settings, entries={GEMM_TUNING: tuned.pop(GEMM_TUNING)})
        if tuned.pop(GRAPHS, None) and cuda_graphs in (None, "auto"):
            cuda_graphs = 0
        if self._provider.has_graphs and settings.given_entry("session.use_env_allocators") == "1":
            log.info("no CUDA graphs: with session.use_env_allocators, other runs would be given their scratch memory")
            cuda_graphs = 0
        self._most_graphs = cuda_graphs if self._provider.has_graphs else 0
        packs = may_pack(graph, skip_padding, self._provider, settings, has_buckets=self._padding is not None)
        shares = self._provider.has_graphs and (cuda_graphs != 0 or packs)
        with settings.lost_ops_explained():
            loaded = Loaded(self._path, graph, self._device, settings, options, tuned, shares=shares)
        self._shared = marked_shared_cache(graph)
        if self._shared and self._provider.has_graphs and self._device.capability < 80:
            self._shared = replace(self._shared, longest=self._shared.longest_below_sm80)
        if self._provider is not CPU and (idle := idle_provider(loaded.plain, self._provider, graph)):
            if provider is not None:
                raise CannotRunError(idle)
            warn(idle)
        for fault in faults_met(loaded.plain, self._provider):
            warn(fault)
        self._model = Dispatcher(loaded, graph, self._most_graphs)
        self._packing = Packing(graph, self._model, self._most_graphs, may_zero=bool(skip_padding)) if packs else None

    @property
    def provider(self) -> str:
        """ONNX Runtime's name for the provider in use, such as `CUDAExecutionProvider`."""
        return self._provider.full_name

    def run(
        self, feed: Mapping[str, Any], outputs: str | Iterable[str] | None = None, *, on_gpu: bool | None = None
    ) -> dict[str, Any]:
        """The outputs by name: all of them, or those that `outputs` names.

        They are DLPack tensors on the GPU if `on_gpu` is set, and else numpy arrays. By default, it is set if any input
        is on the GPU.
        """
        names, feed = self._model.interface.select(outputs), self._model.interface.fit(feed)
        has_gpu_inputs = self._has_gpu_inputs(feed)
        if on_gpu and not self._provider.takes_gpu_tensors:
            raise InputError(f"{self.provider} returns host arrays: leave out on_gpu")
        device = self._device.number if (has_gpu_inputs if on_gpu is None else on_gpu) else None
        uses_gpu_tensors = has_gpu_inputs or device is not None
        if self._shared:
            self._require_shareable(feed, self._shared)

        def run(feed: dict[str, Any]) -> dict[str, Any]:
            self._require_sizes(feed)
            with self._refusals():
                return self._model.run(feed, names, device, uses_gpu_tensors=uses_gpu_tensors)

        if uses_gpu_tensors:
            return run(feed)
        if self._packing and (results := self._packing.run(feed, names)) is not None:
            return results
        return self._padding.run(feed, run) if self._padding else run(feed)

    def warm_up(self, feed: Mapping[str, Any] | None = None) -> None:
        """Run each combination of buckets once, and capture its CUDA graph for good.

        A model whose padding is skipped also gets graphs for all small batches, whatever their lengths.

        Meanwhile, other threads of the process must not use CUDA except through a `Session`.

        Args:
            feed: A request, whose sizes the axes with no buckets get.
        """
        if feed is None or self._model.graphs:
            self._model.loaded.require_unchanged()
        if self._packing:
            self._packing.open()
        if feed is not None:
            fitted = self._model.interface.fit(feed)
            if self._has_gpu_inputs(fitted):
                fitted = {name: self._on_host(name, each) for name, each in fitted.items()}
            self._warm_up(fitted)
            return
        sizes = self._padding.smallest if self._padding else {}
        synthetic = synthetic_request(roles_of(normalised_copy(load(self._path))), sizes)
        try:
            _require_no_crash(self._path, self._settings.libraries, synthetic)
            self._warm_up(synthetic)
        except AmpConvertError as error:
            raise InputError(f"the warm-up's own inputs do not fit ({error}): give warm_up a request") from error

    def _warm_up(self, feed: dict[str, Any]) -> None:
        for each in self._padding.every_size(feed) if self._padding else [feed]:
            if not (self._packing and self._packing.run(each, self._model.interface.select(None), pins=True)):
                self.run(each)
                self._model.pin(each)
        if self._packing and not self._padding:
            self._packing.capture_small_layouts(feed)
        if (graphs := self._model.graphs) and graphs.failure:
            warn(f"the warm-up could not capture a CUDA graph, so calls run the ordinary way: {graphs.failure}")

    def decode(self, max_length: int) -> Decoding:
        """For a decoder with a cache: an object whose `step` takes only the new tokens, and keeps all else.

        With a shared cache, steps of one token replay a CUDA graph. Unless `cuda_graphs` is given, it is captured only
        while the process has no other Python thread.

        Args:
            max_length: The most tokens in all, the prompt's included. A shared cache is allocated at this length.
        """
        if not isinstance(max_length, Integral) or max_length < 1:
            raise InputError(f"max_length is {max_length!r}: give a whole number of tokens, 1 or more")
        (decoder, can_replay), form, max_length = self._decoder, self._shared, int(max_length)
        longest = (form and form.longest) or decoder.longest
        if longest and max_length > longest:
            raise InputError(f"max_length is {max_length}, and the model takes at most {longest} tokens")
        if form is None:
            growing = GrowingCache(decoder, self._device, self._model.interface.fit, self.run)
            return Decoding(decoder, growing, max_length)
        graphs = self._most_graphs if can_replay else 0
        shared = SharedBuffers(decoder, form, max_length, self._model, self._refusals, graphs)
        return Decoding(decoder, shared, max_length)

    @cached_property
    def _decoder(self) -> tuple[Decoder, bool]:
        """And whether a CUDA graph can stand for its steps."""
        model = normalised_copy(load(self._path))
        if (decoder := decoder_of(model, roles_of(model))) is None:
            raise InputError(
                "the model has no past that it returns with the new tokens behind it: export it with its cache."
                " Of an encoder-decoder, open the merged decoder"
            )
        if self._shared is None or self._most_graphs == 0:
            return decoder, False
        unread = {str(value.name) for value in model.graph.inputs if not readers(value)}
        if obstacle := traits.replay_obstacle(model) or placement_obstacle(self._model.loaded.plain, unread):
            log.info("no CUDA graph for decoding: %s", obstacle)
        return decoder, not obstacle

    def _require_shareable(self, feed: Mapping[str, Any], form: SharedCache) -> None:
        read = {name: self._on_host(name, feed[name]) for name in (form.mask, *form.positions)}
        if refusal := form.refusal({**feed, **read}):
            raise InputError(f"a shared cache cannot take this call: {refusal}. Convert the model with --cache low")

    def _close(self) -> None:
        """Free the GPU's memory now. No call may follow."""
        self._model.close()
        if self._packing:
            self._packing.close()
        del self._model, self._packing

    def _on_host(self, name: str, tensor: Any) -> Any:
        if not is_on_gpu(tensor):
            return tensor
        return GpuTensor(self._model.interface.values({name: tensor})[name], self._device).numpy()

    def _has_gpu_inputs(self, feed: Mapping[str, Any]) -> bool:
        on_gpu = [name for name, tensor in feed.items() if not isinstance(tensor, np.ndarray) and is_on_gpu(tensor)]
        if on_gpu and not self._provider.takes_gpu_tensors:
            raise InputError(f"input {on_gpu[0]!r} is on a GPU, but {self.provider} takes host arrays: copy it first")
        for name in on_gpu:
            if (device := feed[name].__dlpack_device__()[1]) != self._device.number:
                raise InputError(
                    f"input {name!r} is on GPU {device}, but the session's device_id is {self._device.number}"
                )
        return bool(on_gpu)

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except AmpConvertError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no narrower common base.
            kind = InputError if type(error).__name__ == "InvalidArgument" else CannotRunError
            untested = [limit for limit in self._limits if not limit.terms and kind is CannotRunError]
            hint = f". If the input is large: {describe(*untested)}. {_LIFT}" if untested else ""
            raise kind(f"{self.provider} cannot run the model on these inputs: {one_line(error)}{hint}") from error

    def _require_sizes(self, feed: Mapping[str, Any]) -> None:
        for limit in self._limits:
            size = limit.size({name: getattr(each, "shape", ()) for name, each in feed.items()})
            if size > limit.most and (not limit.below_sm or self._device.capability < limit.below_sm):
                raise InputError(f"on {self.provider}, {describe(limit)}, and it is {size}. {_LIFT}")

    def _as_file(self, model: Any) -> Path:
        """A file has no 2 GB limit, and can be loaded again for each CUDA graph."""
        if isinstance(model, str | os.PathLike) and Path(model).suffix == ".onnx":
            return Path(model).absolute()
        path = Path(tempfile.mkdtemp(prefix="amp-convert-")) / "model.onnx"
        weakref.finalize(self, remove_temporary, path.parent)
        if hasattr(model, "save"):
            model.save(path)
        else:
            save(load(model), path)
        return path


def _require_no_crash(path: Path, libraries: tuple[str, ...], feed: dict[str, Any]) -> None:
    """A trial run in the worker. Any other failure may be the CPU provider's alone, and is safe to meet again."""
    try:
        with WorkerSession(path, libraries) as session:
            session.run(feed)
    except CannotRunError as error:
        if isinstance(error, CrashError):
            raise
