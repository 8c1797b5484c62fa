"""Running a padded batch on its real tokens alone, where that is right and pays. See `transforms/pack`."""

import math
import threading
import weakref
from bisect import bisect_left, insort
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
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
from ..runtime.cpu import Feed
from ..runtime.distance import all_finite
from ..runtime.settings import Settings
from ..samples.sizes import axis_names
from ..targets import Provider
from ..transforms.driver import NearMiss
from ..transforms.normalise import normalised_copy
from ..transforms.pack import Packed, pack
from .cuda_graphs import MostGraphs, RecentShapes
from .dispatch import Dispatcher
from .validation import attention_faults, log

# The packed model's attention does more for each token, and a call has some work on the host.
MOST_KEPT, FEWEST_SAVED = 0.8, 256
# Up to so many tokens, a run takes as long as its launches. Then it pays to have a shape that has a CUDA graph.
LAUNCH_BOUND = 2048
# But if so many of the recent calls have one such shape, a CUDA graph of the model as it is takes less on the host.
STEADY_CALLS = 10
PAUSE = 15  # Calls. After one that had to run twice, others may well be like it.
# Few widths make for few shapes, and so for CUDA graphs that are used again.
_NARROWEST, _LAST_DOUBLED, _STEP = 32, 512, 256


def packed_form(
    model: ir.Model, skip_padding: bool | None, provider: Provider, settings: Settings, *, has_buckets: bool
) -> Packed | None:
    """None if padding is to be computed."""
    if not isinstance(skip_padding, bool | None):
        raise InputError(f"skip_padding is {skip_padding!r}: give True, False or None")
    is_saved = settings.given is not None and settings.given.optimized_model_filepath
    if skip_padding and is_saved:
        raise InputError("with skip_padding, two models would go to optimized_model_filepath: leave one out")
    if skip_padding is False or is_saved or (has_buckets and not skip_padding):  # Buckets ask for just their shapes.
        return None
    try:
        if not any(op(node) in BIAS_INPUT for node in model.graph):
            raise NearMiss("it has no fused attention")
        if attention_faults(provider):
            raise NearMiss(f"it takes fused attention, which {provider.full_name} gets wrong")
        if traits.caches(model):
            raise NearMiss("it has a cache")
        form = pack(normalised_copy(model))
    except Exception as error:  # The runtime takes models that the converter does not, and they must still be served.
        why = one_line(error)
        if skip_padding:
            raise InputError(f"this model's padding cannot be skipped, since {why}: leave out skip_padding") from error
        log.debug("padding is computed, since %s", why)
        return None
    return form if skip_padding or any(form.is_exact(str(each.name)) for each in model.graph.outputs) else None


class TokenLayout:
    """Gives each real token of a padded batch a place in a few rows of one width. It is on every packed call's path."""

    def __init__(self, is_real: np.ndarray) -> None:
        """`is_real` is [batch, length], with a token in each row."""
        self.is_real, self._lengths = is_real, is_real.sum(1)
        self.width = _width(int(self._lengths.max()))
        self._starts, self.rows = _best_fit(self._lengths.tolist(), self.width)
        self.size = self.rows * self.width

    # A call that is not worth packing needs only `size`, so the indices are worked out when they are read.
    @cached_property
    def _real(self) -> np.ndarray:
        return np.flatnonzero(self.is_real)

    @cached_property
    def _places(self) -> np.ndarray:
        lengths = self._lengths
        return np.repeat(np.array(self._starts) - (lengths.cumsum() - lengths), lengths) + np.arange(len(self._real))

    @cached_property
    def _tokens(self) -> np.ndarray:
        """A spare place gets a copy of a real token, so that it brings no value that the model would not have had."""
        return self._filled(self._real, self._real[0])

    def _filled(self, entries: np.ndarray, spare: int) -> np.ndarray:
        places = np.full(self.size, spare, np.int64)
        places[self._places] = entries
        return places.reshape(self.rows, self.width)

    def index(self, name: str) -> np.ndarray:
        """One of the INDICES of `transforms/pack`."""
        length = self.is_real.shape[1]
        match name:
            case "texts":
                return self._filled(self._real // length, -1).astype(np.int32)
            case "tokens":
                return self._tokens
            case "positions":
                return self._tokens % length
            case "slots":
                slots = np.full(self.is_real.shape, self.size, np.int64)
                slots[self.is_real] = self._places
                return slots
        bounds = range(0, self.size + 1, self.width)
        return np.array([*[self.width] * self.rows, *bounds, *bounds], np.int32)

    def packed(self, array: np.ndarray) -> np.ndarray:
        """From [batch, length, ...] to [rows, width, ...]."""
        return array.reshape(self.is_real.size, *array.shape[2:])[self._tokens]

    def unpacked(self, tokens: np.ndarray, fill: float | None) -> np.ndarray:
        """From [places, ...] to [batch * length, ...]."""
        shape = (self.is_real.size, *tokens.shape[1:])
        result = np.full(shape, fill, tokens.dtype) if fill else np.zeros(shape, tokens.dtype)
        first = 0
        for start, length in zip(self._starts, self._lengths.tolist(), strict=True):
            result[self._real[first : first + length]] = tokens[start : start + length]
            first += length
        return result


def _width(longest: int) -> int:
    if longest > _LAST_DOUBLED:
        return longest + -longest % _STEP
    return max(_NARROWEST, 1 << (longest - 1).bit_length())


def _best_fit(lengths: list[int], width: int) -> tuple[list[int], int]:
    """Each text's first place, and the number of rows. From the longest on, each goes where least room is left."""
    starts, rooms = [0] * len(lengths), list[tuple[int, int]]()  # The room that is left in a row, and its number.
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        found = bisect_left(rooms, (lengths[text], 0))
        room, row = rooms.pop(found) if found < len(rooms) else (width, len(rooms))
        starts[text] = (row + 1) * width - room
        insort(rooms, (room - lengths[text], row))
    return starts, len(rooms)


def _own_inputs(part: ir.Model, form: Packed) -> list[str]:
    """Those that come from the request, and not from the part before."""
    names = (str(each.name) for each in part.graph.inputs if not each.is_initializer())
    return [name for name in names if name not in form.carried]


class Parts(NamedTuple):
    layers: Dispatcher
    head: Dispatcher | None


class Packing:
    def __init__(
        self, form: Packed, model: ir.Model, plain: Dispatcher, cuda_graphs: MostGraphs, *, may_zero: bool
    ) -> None:
        """With `may_zero`, padded tokens get zeros. Without, the packed model is opened only at its first use."""
        self._form, self._plain, self._cuda_graphs = form, plain.loaded, cuda_graphs
        self._recent = RecentShapes() if plain.graphs else None
        self._pinned: set[tuple[int, ...]] = set()
        self._changed = {name for name in form.outputs if not may_zero and not form.is_exact(name)}
        self._axes = {str(each.name): axis_names(each) for each in model.graph.inputs if not each.is_initializer()}
        self._inputs = [_own_inputs(part, form) for part in (form.layers, form.head) if part]
        self._has_few_shapes = not any(
            each in self._axes or form.indices.get(each) == "slots" for each in self._inputs[0]
        )
        self._lock, self._has_failed, self._pause = threading.Lock(), False, 0
        self._parts = self._load() if may_zero else None

    def open(self) -> Parts | None:
        with self._lock:
            try:
                if self._parts is None and not self._has_failed:
                    self._parts = self._load()
            except AmpConvertError as error:
                self._has_failed = True
                log.info("padding is computed: %s", error)
            return self._parts

    def close(self) -> None:
        if self._parts:
            self._parts.layers.close()

    def _load(self) -> Parts:
        """Their files stay, since each CUDA graph loads the layers again."""
        self._plain.require_unchanged()
        files, form = ExitStack(), self._form
        weakref.finalize(self, files.close)
        scratch = files.enter_context(Scratch())
        layers, head = scratch.write(form.layers), scratch.write(form.head) if form.head else None

        def opened(path: Path, cuda_graphs: MostGraphs) -> Dispatcher:
            model = load(path)
            return Dispatcher(self._plain.variant(path, model), model, cuda_graphs)

        return Parts(opened(layers, self._cuda_graphs), opened(head, 0) if head else None)

    def run(self, feed: Feed, names: Sequence[str], *, pins: bool = False) -> Feed | None:
        """None if the call must run as it is. With `pins`, its CUDA graph is captured for good."""
        if self._pause > 0:
            self._pause -= 1
            return None
        is_wanted = self._changed.isdisjoint(names) and not self._is_steady(np.shape(feed[self._form.mask]), pins=pins)
        layout = self._layout(feed) if is_wanted else None
        if layout is None or (parts := self._parts or self.open()) is None:
            return None
        try:
            results = self._run(parts, feed, layout, names, pins=pins)
        except Exception as error:  # If the request itself is at fault, a plain run gives the error in its own sizes.
            return self._give_up(one_line(error))
        # Texts share a row, so an overflow in one could spread to another.
        if not all_finite(results.values()):
            return self._give_up("the model picked a padded token, or a result is not finite")
        sizes = dict(zip(("batch", "length"), layout.is_real.shape, strict=True))
        for name in self._form.outputs.keys() & names:
            _, dims, fill = self._form.outputs[name]
            shape = [sizes[dim] if isinstance(dim, str) else dim for dim in dims]
            results[name] = layout.unpacked(results[name], fill).reshape(shape)
        return {name: results[name] for name in names}

    def _is_steady(self, shape: tuple[int, ...], *, pins: bool) -> bool:
        if self._recent is None or math.prod(shape) > LAUNCH_BOUND:
            return False
        if pins:
            self._pinned.add(shape)
        return shape in self._pinned or (self._cuda_graphs is not None and self._recent.add(shape) >= STEADY_CALLS)

    def _give_up(self, why: str) -> Feed | None:
        log.info("padding is computed for this call and the next %d: %s", PAUSE, why)
        self._pause = PAUSE
        return None

    def _run(self, parts: Parts, feed: Feed, layout: TokenLayout, names: Sequence[str], *, pins: bool) -> Feed:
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
        tokens = parts.layers.run(packed, list(wanted), device.number if stays else None, uses_gpu_tensors=stays)
        if pins:
            parts.layers.pin(packed)
        results = {name: tokens[each].numpy() if stays else tokens[each] for name, each in sources.items()}
        if pooled and parts.head:
            rest = {name: given(name) for name in self._inputs[1]}
            rest |= {name: tokens[each] for name, each in form.carried.items()}
            results |= parts.head.run(rest, [*pooled, *form.picked], uses_gpu_tensors=stays)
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
        has_graphs = self._has_few_shapes and self._parts is not None and self._parts.layers.graphs is not None
        will_replay = has_graphs and self._cuda_graphs is not None and layout.size <= LAUNCH_BOUND
        return layout if saves_work or will_replay else None

    def _has_sizes_as_named(self, feed: Feed) -> bool:
        sizes: dict[str, int] = {}
        named = (pair for name, axes in self._axes.items() for pair in zip(axes, np.shape(feed[name]), strict=False))
        return all(axis is None or sizes.setdefault(axis, size) == size for axis, size in named)
