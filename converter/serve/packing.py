"""Running a padded batch on its real tokens alone, where that is right and pays. See `transforms/pack`."""

import math
import threading
import weakref
from bisect import bisect_left, insort
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate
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
from ..targets import Provider
from ..transforms.normalise import normalised_copy
from ..transforms.pack import INDICES, Packed, pack
from .buckets import named_axes
from .cuda_graphs import MostGraphs, Values, shapes_of
from .dispatch import Dispatcher
from .validation import attention_faults, log

# The packed model's attention does more for each token, and a call has some work on the host.
MOST_KEPT, FEWEST_SAVED = 0.8, 256
# Up to so many tokens, a run takes as long as its launches. Then it pays to have a shape that has a CUDA graph.
LAUNCH_BOUND = 2048
PAUSE = 15  # Calls. After one that had to run twice, others may well be like it.
# Few widths make for few shapes, and so for CUDA graphs that are used again.
_NARROWEST, _LAST_DOUBLED, _STEP = 32, 512, 256


def may_pack(
    model: ir.Model, skip_padding: bool | None, provider: Provider, settings: Settings, *, has_buckets: bool
) -> bool:
    """False if it is plain that padding is to be computed. The analysis that settles it can wait for a padded call."""
    if not isinstance(skip_padding, bool | None):
        raise InputError(f"skip_padding is {skip_padding!r}: give True, False or None")
    is_saved = settings.given is not None and settings.given.optimized_model_filepath
    if skip_padding and is_saved:
        raise InputError("with skip_padding, two models would go to optimized_model_filepath: leave one out")
    if skip_padding is False or is_saved or (has_buckets and not skip_padding):  # Buckets ask for just their shapes.
        return False
    if not any(op(node) in BIAS_INPUT for node in model.graph):
        why = "it has no fused attention"
    elif attention_faults(provider):
        why = f"it takes fused attention, which {provider.full_name} gets wrong"
    elif traits.caches(model):
        why = "it has a cache"
    else:
        return True
    _decline(why, is_required=bool(skip_padding))
    return False


def _decline(why: str, *, is_required: bool) -> None:
    if is_required:
        raise InputError(f"this model's padding cannot be skipped, since {why}: leave out skip_padding")
    log.debug("padding is computed, since %s", why)


class TokenLayout:
    """Gives each real token of a padded batch a place in a few rows of one width. It is on every packed call's path."""

    def __init__(self, is_real: np.ndarray, *, has_graphs: bool = False) -> None:
        """`is_real` is [batch, length]. With `has_graphs`, few shapes are worth more than narrow rows."""
        self.is_real, self.lengths = is_real, is_real.sum(1).tolist()
        self.width = _width(max(*self.lengths, min(sum(self.lengths), _STEP) if has_graphs else 0))
        self._shifts, self.rows = _best_fit(self.lengths, self.width)
        self.size = self.rows * self.width

    def indices(self) -> dict[str, np.ndarray]:
        """The INDICES of `transforms/pack`."""
        real, length = self.is_real.ravel().nonzero()[0], self.is_real.shape[1]
        places = np.array(self._shifts).repeat(self.lengths) + np.arange(len(real))
        tokens, slots = np.full((self.rows, self.width), -1, np.int64), np.full(self.is_real.shape, self.size, np.int64)
        tokens.ravel()[places], slots.ravel()[real] = real, places
        texts, is_spare = tokens // length, tokens < 0
        positions = tokens - texts * length
        # A spare place gets a copy of the first real token, so that it brings no value that the model did not have.
        tokens[is_spare] = positions[is_spare] = real[0]
        return {"texts": texts.astype(np.int32), "tokens": tokens, "positions": positions, "slots": slots}


def _width(longest: int) -> int:
    if longest > _LAST_DOUBLED:
        return longest + -longest % _STEP
    return max(_NARROWEST, 1 << (longest - 1).bit_length())


def _small_layouts(longest: int) -> list[tuple[int, int]]:
    """The rows and the width of each, for texts up to this length. Tokens that fit a narrower row need only one."""
    layouts, width = list[tuple[int, int]](), _NARROWEST
    while width <= _width(max(min(longest, _LAST_DOUBLED), _STEP)):
        most_rows = LAUNCH_BOUND // width if width >= _STEP else 1
        layouts += [(rows, width) for rows in range(1, most_rows + 1)]
        width *= 2
    return sorted(layouts, key=math.prod)


def _best_fit(lengths: list[int], width: int) -> tuple[list[int], int]:
    """From the longest on, each text goes where least room is left.

    Returns how far each is from where it would be if all were end to end, and the number of rows.
    """
    shifts, rooms = [*accumulate(lengths)], list[tuple[int, int]]()  # The room that is left in a row, and its end.
    for text in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[text]
        found = bisect_left(rooms, (length,))
        room, end = rooms.pop(found) if found < len(rooms) else (width, (len(rooms) + 1) * width)
        shifts[text] = end - room + length - shifts[text]
        insort(rooms, (room - length, end))
    return shifts, len(rooms)


class Part(NamedTuple):
    model: Dispatcher
    inputs: list[str]
    """Those that come from the request, and not from the part before."""


class Packing:
    def __init__(self, model: ir.Model, plain: Dispatcher, cuda_graphs: MostGraphs, *, may_zero: bool) -> None:
        """With `may_zero`, padded tokens get zeros. Without, the model is analysed and opened only when that pays."""
        self._plain, self._cuda_graphs, self._may_zero = plain, cuda_graphs, may_zero
        self._inputs = {str(each.name) for each in model.graph.inputs if not each.is_initializer()}
        self._places = named_axes(model)
        self._lock, self._is_off, self._pause = threading.Lock(), False, 0
        self._form: Packed | None = None
        self._parts: tuple[Part, Part] | None = None
        """The layers and the head."""
        self._captures = False
        """Whether the layers have or will get CUDA graphs, which batches of other shapes can replay too."""
        if may_zero:
            self.open()

    def _analyse(self) -> Packed | None:
        with self._lock:
            if self._form is None and not self._is_off:
                try:
                    form = pack(normalised_copy(self._plain.loaded.read_again()))
                except Exception as error:  # The runtime takes models that the converter does not.
                    self._is_off = True
                    _decline(one_line(error), is_required=self._may_zero)
                else:
                    self._is_off = not self._may_zero and form.zeroed.issuperset(self._plain.interface.select(None))
                    self._form = None if self._is_off else form
            return self._form

    def open(self) -> tuple[Part, Part] | None:
        form = self._analyse()
        with self._lock:
            try:
                if form is not None and self._parts is None and not self._is_off:
                    self._parts = self._load(form)
            except AmpConvertError as error:
                if self._may_zero:
                    raise
                self._is_off = True
                log.info("padding is computed: %s", error)
            return self._parts

    def close(self) -> None:
        for part in self._parts or ():
            part.model.close()

    def _load(self, form: Packed) -> tuple[Part, Part]:
        """Their files stay, since each CUDA graph loads the layers again."""
        self._plain.loaded.require_unchanged()
        files = ExitStack()
        weakref.finalize(self, files.close)
        scratch = files.enter_context(Scratch())

        def opened(path: Path, cuda_graphs: MostGraphs) -> Part:
            model = load(path)
            names = (str(each.name) for each in model.graph.inputs if not each.is_initializer())
            dispatcher = Dispatcher(self._plain.loaded.variant(path, model), model, cuda_graphs)
            return Part(dispatcher, [name for name in names if name not in form.carried])

        paths = scratch.write(form.layers), scratch.write(form.head)
        layers, head = opened(paths[0], self._cuda_graphs), opened(paths[1], 0)
        self._captures = self._cuda_graphs is not None and self._shares_graphs(form, layers)
        return layers, head

    def _shares_graphs(self, form: Packed, layers: Part) -> bool:
        has_batch_shape = any(each in self._inputs or form.indices.get(each) == "slots" for each in layers.inputs)
        return layers.model.graphs is not None and not has_batch_shape

    def capture_small_layouts(self, feed: Feed) -> None:
        """A CUDA graph for each layout that would wait for its launches. Its tokens are copies of the feed's first."""
        form, parts = self._form, self._parts
        if form is None or parts is None or self._is_off or not self._shares_graphs(form, layers := parts[0]):
            return
        if isinstance(self._cuda_graphs, int) or feed.keys() != self._inputs or not feed[form.mask].size:
            return
        assert layers.model.graphs is not None
        for shape in _small_layouts(form.longest or _LAST_DOUBLED):
            indices = {name: np.zeros(shape, dtype.numpy()) for name, dtype in INDICES.items()}
            layers.model.graphs.prepare({name: _packed(name, form, feed, indices) for name in layers.inputs})
        self._captures = self._captures or not layers.model.graphs.failure

    def run(self, feed: Feed, names: Sequence[str], *, pins: bool = False) -> Feed | None:
        """None if the call must run as it is. With `pins`, its CUDA graph is captured for good."""
        if self._is_off or self._pause > 0:
            self._pause = max(self._pause - 1, 0)
            return None
        form = self._form or (self._analyse() if _may_have_padding(feed) else None)
        if form is None or not (self._may_zero or form.zeroed.isdisjoint(names)):
            return None
        # If one small shape keeps coming, a CUDA graph of the model as it is takes less on the host.
        graphs = self._plain.graphs if feed[form.mask].size <= LAUNCH_BOUND else None
        if graphs and (pins or graphs.is_steady(shapes_of(feed))):
            return None
        if (layout := self._layout(form, feed)) is None or (parts := self._parts or self.open()) is None:
            return None
        try:
            results = self._run(form, *parts, feed, layout.indices(), [*names, *form.checks], pins=pins)
        except Exception as error:  # If the request itself is at fault, a plain run gives the error in its own sizes.
            return self._give_up(one_line(error))
        # Texts share a row, so an overflow in one could spread to another.
        if not all_finite(each for name, each in results.items() if name not in form.per_token):
            return self._give_up("the model picked a padded token, or a result is not finite")
        if graphs:
            graphs.count_as_recent(shapes_of(feed))
        return {name: results[name] for name in names}

    def _give_up(self, why: str) -> Feed | None:
        log.info("padding is computed for this call and the next %d: %s", PAUSE, why)
        self._pause = PAUSE
        return None

    @staticmethod
    def _run(
        form: Packed, layers: Part, head: Part, feed: Feed, indices: Feed, names: Sequence[str], *, pins: bool
    ) -> Feed:
        def carried(tokens: Values) -> dict[str, Any]:
            return {name: tokens[each] for name, each in form.carried.items()}

        packed, rest = ({name: _packed(name, form, feed, indices) for name in part.inputs} for part in (layers, head))
        if layers.model.loaded.device.provider.takes_gpu_tensors:
            results = layers.model.run_into(packed, lambda tokens: head.model.run_within(rest | carried(tokens), names))
        else:
            results = head.model.run(rest | carried(layers.model.run(packed, [*form.carried.values()])), names)
        if pins:
            layers.model.pin(packed)
        return results

    def _layout(self, form: Packed, feed: Feed) -> TokenLayout | None:
        """None if the proof does not cover the call, or if packing would not pay."""
        mask = feed[form.mask]
        if feed.keys() != self._inputs or not mask.size or not self._has_sizes_as_named(feed):
            return None
        if mask.shape[1] > (form.longest or mask.shape[1]):
            return None
        layout = TokenLayout(mask == 1 - form.padding, has_graphs=self._captures)
        saves_work = layout.size <= min(MOST_KEPT * mask.size, mask.size - FEWEST_SAVED)
        will_replay = self._captures and layout.size <= LAUNCH_BOUND
        if not (saves_work or will_replay) or not all(layout.lengths):
            return None
        return layout if np.count_nonzero(mask != form.padding) == sum(layout.lengths) else None

    def _has_sizes_as_named(self, feed: Feed) -> bool:
        return all(len({feed[name].shape[axis] for name, axis in places}) == 1 for places in self._places.values())


def _packed(name: str, form: Packed, feed: Feed, indices: Feed) -> np.ndarray:
    """An input of the layers or the head."""
    if name in form.indices:
        return indices[form.indices[name]]
    if name not in form.inputs:
        return feed[name]
    padded = feed[form.inputs[name]]
    return padded.reshape(-1, *padded.shape[2:]).take(indices["tokens"], 0)


def _may_have_padding(feed: Feed) -> bool:
    """Whether an input could be a mask that hides enough tokens, before it is known which one is the mask."""
    tables = (each for each in feed.values() if isinstance(each, np.ndarray) and each.ndim == 2)
    return any(each.size > FEWEST_SAVED and 0 < np.count_nonzero(each) < each.size for each in tables)
