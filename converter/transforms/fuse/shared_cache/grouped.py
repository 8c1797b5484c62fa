"""Attention on a growing cache, as com.microsoft.GroupQueryAttention, which appends to the cache itself."""

from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ....analysis.caches import caches_of
from ....analysis.shapes.grids import Grids
from ....graph.nodes import FLOAT, attribute, operands, producer
from ....targets import AttentionForm
from ...driver import NearMiss, Rewrite
from ..attention.call import Call
from ..attention.match import Attention, match_attention
from ..attention.projections import packing
from ..attention.scores import feeds_product
from ..base import Fusion, FusionBuilder, source
from ..layout import Axis, View, arrange, extent, leaves, trace_back, whole
from ..rotary import CONTRIB, STANDARD
from .rope_cache import RopeCache, rope_cache_of
from .steps import LONGEST, Step, Steps
from .window import window_of

GROUPED = "com.microsoft.GroupQueryAttention"
_HEAD_SIZES = range(8, 257, 8)
# Below sm80, K and V are repeated for their groups. Past this width, that kernel has the tokens on a short axis.
_WIDE = 4096
# From sm90 on, attention with no window goes to cuDNN, which builds a plan for each new length of a prompt or a cache.
# A window that no text reaches changes no result, and picks the flash and XQA kernels, which need none.
NO_WINDOW = 64 * LONGEST
INT32 = ir.DataType.INT32


class _Grouped(Call):
    op = GROUPED


@dataclass(frozen=True)
class _Layer:
    call: Call
    heads: Axis
    """Those of a group are side by side."""
    views: list[list[View]]
    """The new tokens' Q, K and V."""
    pasts: list[ir.Value]
    presents: list[ir.Value]
    window: int | None
    turns: RopeCache | None
    nodes: list[ir.Node]


class SharedAttention(Fusion[_Layer]):
    kind, roots = "shared cache", ("Softmax",)

    def __init__(self, builder: FusionBuilder) -> None:
        super().__init__(builder)
        self.steps, self.caches = Steps(builder.editor.model, builder.shapes), caches_of(builder.editor.model)
        self.longest = [self.steps.longest()]
        self.takes_positions = self.is_wide = False
        self.totals: set[ir.Value] = set()  # The mask's length, as the new nodes read it.
        self._windows: dict[object, tuple[int | None, int]] = {}
        self._turns: dict[object, RopeCache | None] = {}
        self._tables: dict[RopeCache, list[ir.Value]] = {}

    def match(self, node: ir.Node) -> _Layer | None:
        if not feeds_product(node):
            return None
        builder = self.builder
        attention = match_attention(node, builder)
        joins = [source(whole(views)[-1].value, node, "Concat") for views in (attention.k, attention.v)]
        if not any(join and join.inputs[0] in self.caches.growing for join in joins):
            return None
        if node.graph is not builder.editor.model.graph:
            raise NearMiss("it is inside a branch, which no CUDA graph can hold")
        if extent(attention.depth) != extent(attention.value_depth) or extent(attention.depth) not in _HEAD_SIZES:
            raise NearMiss(f"its head size is not one multiple of 8, up to {_HEAD_SIZES[-1]}, for both K and V")
        call = _Grouped(attention, AttentionForm(GROUPED), Grids(builder.shapes), builder)
        step = self.steps.fitted(Step(2, 3, 5))
        sizes = [self.steps.size(extent(axis), step) for axis in (call.batch, attention.rows, attention.core.keys)]
        if sizes != [step.batch, step.new, step.past + step.new]:
            raise NearMiss("its sizes do not follow from those of the tokens and the cache")
        (k, past_k, present_k), (v, past_v, present_v) = (
            self._appended(views, depth, call)
            for views, depth in ((attention.k, attention.depth), (attention.v, attention.value_depth))
        )
        views, turns = self._before_rope([whole(attention.q), k, v], attention)
        masks = tuple((mask.value, mask.scale, mask.keeps) for mask in attention.core.masks)
        if masks not in self._windows:
            self._windows[masks] = window_of(attention, self.steps)
        window, longest = self._windows[masks]
        self.longest += [longest, *([turns.longest] if turns else [])]
        heads = [*call.kv_heads, *(factor for factor in call.heads if factor not in call.kv_heads)]
        nodes = [*filter(None, joins), *whole(attention.k)[-1].nodes, *whole(attention.v)[-1].nodes]
        return _Layer(call, heads, views, [past_k, past_v], [present_k, present_v], window, turns, nodes)

    def _appended(self, views: list[View], depth: Axis, call: Call) -> tuple[list[View], ir.Value, ir.Value]:
        """The new tokens, the past that they are put behind, and the output that this gives."""
        attention, view = call.attention, whole(views)[-1]
        join = source(view.value, attention.last, "Concat")
        layout = call.layout(call.kv_heads, attention.core.keys, depth, head_major=True)
        if join is None or len(join.inputs) != 2 or (present := self.caches.pasts.get(operands(join)[0])) is None:
            raise NearMiss("its keys and values are not both a past with the new tokens behind it")
        if list(map(leaves, view.axes)) != list(map(leaves, layout)) or attribute(join, "axis") % 4 != 2:
            raise NearMiss("its cache is not laid out as [batch, heads, tokens, head size]")
        copy = source(present, join, "Identity")
        if view.value not in (present, copy and copy.inputs[0]):
            raise NearMiss(f"{present.name!r} is not just its past with the new tokens behind it")
        self.builder.require_type([join])
        new = View(operands(join)[1], call.layout(call.kv_heads, attention.rows, depth, head_major=True))
        return trace_back(new, join, self.shapes), operands(join)[0], present

    def _before_rope(self, views: list[list[View]], attention: Attention) -> tuple[list[list[View]], RopeCache | None]:
        """Q and K from before their rotary embedding, if the op can do that too."""
        ends = [each[-1] for each in views[:2]]
        nodes = [node for end in ends if (node := source(end.value, attention.last, CONTRIB, STANDARD)) is not None]
        if len(nodes) != 2:
            return views, None
        keys = [(*node.inputs[1:], attribute(node, "interleaved"), self.shapes[node.inputs[0]]) for node in nodes]
        for key, end in zip(keys, ends, strict=True):
            if key not in self._turns:
                self._turns[key] = rope_cache_of(end, attention.rows, attention.depth, self.steps)
        if (turns := self._turns[keys[0]]) is None or turns != self._turns[keys[1]]:
            return views, None
        earlier = (
            replace(end, value=operands(node)[0], nodes=(*end.nodes, node))
            for end, node in zip(ends, nodes, strict=True)
        )
        return [*(trace_back(each, attention.last, self.shapes) for each in earlier), views[2]], turns

    def rewrite(self, match: _Layer) -> Rewrite:
        builder, call, attention = self.builder, match.call, match.call.attention
        heads, depths = (
            (match.heads, call.kv_heads, call.kv_heads),
            (attention.depth, attention.depth, attention.value_depth),
        )
        layouts = [call.layout(each, attention.rows, depth) for each, depth in zip(heads, depths, strict=True)]
        packed = packing([each[-1] for each in match.views], [each[2] for each in layouts], attention.last, builder)
        if packed is not None:
            data = packed.data(layouts[0][:2], builder, attention.last)
            chosen = [each[-1] for each in match.views]
            inputs = [packed.product(data, builder, attention.last), None, None]
        else:
            chosen = [call.cheapest(whole(views), axes) for views, axes in zip(match.views, layouts, strict=True)]
            inputs = [arrange(*each, builder, attention.last) for each in zip(chosen, layouts, strict=True)]
            if inputs[0] is not None and source(inputs[0], attention.last, CONTRIB, STANDARD):
                # The runtime would move that rotary embedding inside, and take its tables to be by position.
                inputs[0] = builder.add(attention.last, "Reshape", inputs[0], builder.constant([0, 0, -1]))
        inputs += [*match.pasts, *self._lengths(attention.last, match.turns)]
        settings: dict[str, Any] = {"local_window_size": match.window or NO_WINDOW}
        if match.turns is not None:
            settings |= {"do_rotary": 1, "rotary_interleaved": match.turns.interleaved}
        axes = call.layout(match.heads, attention.rows, attention.value_depth)
        covers = [
            *(packed.nodes if packed else ()),
            *(node for view in chosen for node in view.nodes),
            *match.nodes,
            *attention.core.nodes,
        ]
        result = builder.fused(
            attention.last,
            GROUPED,
            inputs,
            [extent(axis) for axis in axes],
            covers,
            outputs=3,
            num_heads=extent(match.heads),
            kv_num_heads=extent(call.kv_heads),
            scale=call.scale(chosen[0], whole(attention.k)[-1]),
            **settings,
        )
        self.is_wide |= match.heads != call.kv_heads and isinstance(width := extent(axes[2]), int) and width > _WIDE
        self.takes_positions |= match.turns is not None
        presents = dict(zip(match.presents, producer(result).outputs[1:], strict=True))
        return Rewrite({**call.placed(result, axes, covers).results, **presents}, GROUPED, covers)

    def _lengths(self, before: ir.Node, turns: RopeCache | None) -> list[ir.Value]:
        """Each row's tokens less one, the longest row's, and the rotary tables."""
        builder, mask = self.builder, self.steps.mask
        flags = builder.add(before, "Cast", mask, dtype=FLOAT, to=FLOAT)  # Integers are summed in three kernels.
        if builder.editor.opset >= 13:
            counts = builder.add(before, "ReduceSum", flags, builder.constant([1]), keepdims=0)
        else:
            counts = builder.add(before, "ReduceSum", flags, axes=[1], keepdims=0)
        last = builder.add(before, "Sub", counts, builder.constant(1, FLOAT))
        total = builder.add(
            before, "Gather", builder.add(before, "Shape", mask, dtype=ir.DataType.INT64), builder.constant(1)
        )
        lengths = [builder.add(before, "Cast", each, dtype=INT32, to=INT32) for each in (last, total)]
        self.totals |= {total, lengths[1]}
        if turns is not None and turns not in self._tables:
            self._tables[turns] = turns.write(min(self.longest), builder, before)
        return [*lengths, *(self._tables[turns] if turns else ())]
