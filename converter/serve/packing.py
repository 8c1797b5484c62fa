"""Running a padded batch on its real tokens alone, where that is right and pays. See `patterns/pack`."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..errors import AmpConvertError, InputError, one_line
from ..files.load import load
from ..files.save import Scratch
from ..graph.nodes import op
from ..ops import BIAS_INPUT
from ..runtime import traits
from ..samples.synthetic import axis_names
from ..transforms.driver import NearMiss
from ..transforms.pack import Packed, pack
from .buckets import Feed
from .cuda_graphs import RECENT_CALLS
from .loaded import log
from .runner import Runner
from .token_layout import TokenLayout

# The packed model's attention does more for each token, and a call has some work on the host.
MOST_KEPT, FEWEST_SAVED = 0.8, 256
# Up to so many tokens, a run takes as long as its launches. Then it pays to have a shape that has a CUDA graph.
LAUNCH_BOUND = 2048
# But if so many of the recent calls have one such shape, a CUDA graph of the model as it is takes less on the host.
STEADY_CALLS = 10
PAUSE = 15  # Calls. After one that had to run twice, others may well be like it.


def packed_form(model: ir.Model, skip_padding: bool | None) -> Packed | None:
    """None if padding is to be computed."""
    if skip_padding is False:
        return None
    try:
        if not any(op(node) in BIAS_INPUT for node in model.graph):
            raise NearMiss("it has no fused attention")
        if traits.caches(model):
            raise NearMiss("it has a cache")
        return pack(traits.analysed(model))
    except Exception as error:  # The runtime takes models that the converter does not, and they must still be served.
        if skip_padding:
            cause = one_line(error)
            raise InputError(
                f"this model's padding cannot be skipped, since {cause}: leave out skip_padding"
            ) from error
        log.debug("padding is computed, since %s", one_line(error))
        return None


class Runners(NamedTuple):
    layers: Runner
    head: Runner | None


class Packing:
    def __init__(
        self, form: Packed, model: ir.Model, plain: Runner, cuda_graphs: int | None, *, may_zero: bool
    ) -> None:
        """With `may_zero`, padded tokens get zeros. Without, the packed model is opened only at its first use."""
        self._form, self._plain, self._cuda_graphs = form, plain.loaded, cuda_graphs
        self._recent: deque[tuple[int, ...]] = deque(maxlen=RECENT_CALLS if plain.graphs else 0)
        self._pinned: set[tuple[int, ...]] = set()
        self._changed = {name for name in form.outputs if not may_zero and not form.is_exact(name)}
        self._axes = {str(each.name): axis_names(each) for each in model.graph.inputs if not each.is_initializer()}
        self._inputs = [
            [
                str(each.name)
                for each in part.graph.inputs
                if not each.is_initializer() and each.name not in form.carried
            ]
            for part in filter(None, (form.layers, form.head))
        ]
        self._has_few_shapes = not any(
            each in self._axes or form.indices.get(each) == "slots" for each in self._inputs[0]
        )
        self._lock, self._has_failed, self._pause = threading.Lock(), False, 0
        self._runners = self._load() if may_zero else None

    def open(self) -> Runners | None:
        with self._lock:
            try:
                if self._runners is None and not self._has_failed:
                    self._runners = self._load()
            except AmpConvertError as error:
                self._has_failed = True
                log.info("padding is computed: %s", error)
            return self._runners

    def close(self) -> None:
        if self._runners:
            self._runners.layers.close()

    def _load(self) -> Runners:
        """Their files stay, since each CUDA graph loads the layers again."""
        self._plain.require_unchanged()
        files, form = ExitStack(), self._form
        weakref.finalize(self, files.close)
        scratch = files.enter_context(Scratch())
        layers, head = scratch.write(form.layers), scratch.write(form.head) if form.head else None

        def runner(path: Path, cuda_graphs: int | None) -> Runner:
            model = load(path)
            return Runner(self._plain.variant(path, model), model, cuda_graphs)

        return Runners(runner(layers, self._cuda_graphs), runner(head, 0) if head else None)

    def run(self, feed: Feed, names: Sequence[str], *, pins: bool = False) -> Feed | None:
        """None if the call must run as it is. With `pins`, its CUDA graph is captured for good."""
        if self._pause > 0:
            self._pause -= 1
            return None
        is_wanted = self._changed.isdisjoint(names) and not self._is_steady(np.shape(feed[self._form.mask]), pins=pins)
        layout = self._layout(feed) if is_wanted else None
        if layout is None or (runners := self._runners or self.open()) is None:
            return None
        try:
            results = self._run(runners, feed, layout, names, pins=pins)
        except Exception as error:  # If the request itself is at fault, a plain run gives the error in its own sizes.
            return self._give_up(one_line(error))
        # Texts share a row, so an overflow in one could spread to another.
        if not all(np.isfinite(each).all() for each in results.values() if each.dtype.kind in "fV"):
            return self._give_up("the model picked a padded token, or a result is not finite")
        sizes = dict(zip(("batch", "length"), layout.is_real.shape, strict=True))
        for name in self._form.outputs.keys() & names:
            _, dims, fill = self._form.outputs[name]
            shape = [sizes[dim] if isinstance(dim, str) else dim for dim in dims]
            results[name] = layout.unpacked(results[name], fill).reshape(shape)
        return {name: results[name] for name in names}

    def _is_steady(self, shape: tuple[int, ...], *, pins: bool) -> bool:
        if not self._recent.maxlen or math.prod(shape) > LAUNCH_BOUND:
            return False
        if pins:
            self._pinned.add(shape)
        self._recent.append(shape)
        return shape in self._pinned or self._recent.copy().count(shape) >= STEADY_CALLS  # Other threads append.

    def _give_up(self, why: str) -> Feed | None:
        log.info("padding is computed for this call and the next %d: %s", PAUSE, why)
        self._pause = PAUSE
        return None

    def _run(self, runners: Runners, feed: Feed, layout: TokenLayout, names: Sequence[str], *, pins: bool) -> Feed:
        """Per-token outputs are still packed."""
        form, device = self._form, self._plain.device

        def given(name: str) -> Any:
            if name in form.indices:
                return layout.index(form.indices[name])
            return layout.packed(feed[form.inputs[name]]) if name in form.inputs else feed[name]

        sources = {name: form.outputs[name].source for name in names if name in form.outputs}
        pooled = [name for name in names if name not in sources]
        wanted = dict.fromkeys([*sources.values(), *(form.carried.values() if pooled else ())])
        stays = bool(pooled) and device.provider.takes_gpu_tensors
        packed = {name: given(name) for name in self._inputs[0]}
        tokens = runners.layers.run(packed, list(wanted), device.number if stays else None, uses_gpu_tensors=stays)
        if pins:
            runners.layers.pin(packed)
        results = {name: tokens[each].numpy() if stays else tokens[each] for name, each in sources.items()}
        if pooled and runners.head:
            rest = {name: given(name) for name in self._inputs[1]}
            rest |= {name: tokens[each] for name, each in form.carried.items()}
            results |= runners.head.run(rest, [*pooled, *form.picked], uses_gpu_tensors=stays)
        return results

    def _layout(self, feed: Feed) -> TokenLayout | None:
        """None if the proof does not cover the call, or if packing would not pay."""
        form, mask = self._form, feed[self._form.mask]
        if feed.keys() != self._axes.keys() or not mask.size or not self._has_sizes_as_named(feed):
            return None
        is_real, length = mask != form.padding, mask.shape[1]
        if (is_real != (mask == 1 - form.padding)).any() or not is_real.any(1).all():
            return None
        if length > (form.longest or length):
            return None
        layout = TokenLayout(is_real)
        saves_work = layout.size <= min(MOST_KEPT * mask.size, mask.size - FEWEST_SAVED)
        has_graphs = self._has_few_shapes and self._runners is not None and self._runners.layers.graphs is not None
        return layout if saves_work or (has_graphs and layout.size <= LAUNCH_BOUND) else None

    def _has_sizes_as_named(self, feed: Feed) -> bool:
        sizes: dict[str, int] = {}
        named = (pair for name, axes in self._axes.items() for pair in zip(axes, np.shape(feed[name]), strict=False))
        return all(axis is None or sizes.setdefault(axis, size) == size for axis, size in named)
