"""Attention on a growing cache, as com.microsoft.GroupQueryAttention, which appends to the cache itself."""

from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ....analysis.caches import caches_of
from ....analysis.shapes.grids import Grids
from ....graph.nodes import FLOAT, INT32, attribute, operands, producer
from ....ops.attention import GROUP_QUERY_ATTENTION, ROTARY
from ....targets import AttentionForm
from ...driver import Context, NearMiss, Rewrite
from ..attention.call import Call
from ..attention.match import feeds_product, match_attention
from ..attention.projections import packing
from ..base import Fusion, FusionBuilder, Phase, source
from ..layout import Axis, View, arrange, extent, leaves, trace_back, whole
from ..rotary import STANDARD_ROTARY, Rotary
from .rope_cache import RopeCache, rope_cache_of
from .steps import LONGEST, Steps, window_of

_HEAD_SIZES = range(8, 257, 8)
# Below sm80, K and V are repeated for their groups. Past this width, that kernel has the tokens on a short axis.
_WIDE = 4096
# From sm90 on, attention with no window goes to cuDNN, which builds a plan for each new length of a prompt or a cache.
# A window that no text reaches changes no result, and picks the flash and XQA kernels, which need none.
NO_WINDOW = 64 * LONGEST


class SharedAttention(Fusion):
    kind, roots, absorbs = "shared cache", ("Softmax",), Rotary.kind
    phase, needs_shared_cache = Phase.SHARED_CACHE, True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        builder = self.builder
        self.steps, self.caches = Steps(builder.editor.model, builder.shapes), caches_of(builder.editor.model)
        self.longest = [self.steps.longest()]
        self.takes_positions = self.is_wide = False
        self.totals: set[ir.Value] = set()  # The mask's length, as the new nodes read it.
        self._windows: dict[object, tuple[int | None, int]] = {}
        self._ropes: dict[object, RopeCache | None] = {}
        self._tables: dict[RopeCache, list[ir.Value]] = {}

    def rewrite(self, node: ir.Node) -> Rewrite | None:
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
        call = Call(attention, AttentionForm(GROUP_QUERY_ATTENTION), Grids(builder.shapes), builder.at(attention.last))
        steps = self.steps
        sizes = [steps.size(extent(axis)) for axis in (call.batch, attention.rows, attention.core.keys)]
        if sizes != [steps.batch, steps.new, steps.past + steps.new]:
            raise NearMiss("its sizes do not follow from those of the tokens and the cache")
        (k, past_k, present_k), (v, past_v, present_v) = (
            self._appended(views, depth, call)
            for views, depth in ((attention.k, attention.depth), (attention.v, attention.value_depth))
        )
        views, rope = self._before_rope([whole(attention.q), k, v], call)
        masks = tuple((mask.value, mask.scale, mask.keeps) for mask in attention.core.masks)
        if masks not in self._windows:
            self._windows[masks] = window_of(attention, call.batch, steps)
        window, longest = self._windows[masks]
        self.longest += [longest, *([rope.longest] if rope else [])]
        builder = call.builder
        heads = [*call.kv_heads, *(factor for factor in call.heads if factor not in call.kv_heads)]  # By group.
        inputs, chosen, covers = _new_tokens(call, heads, views)
        covers += [
            *filter(None, joins),
            *whole(attention.k)[-1].nodes,
            *whole(attention.v)[-1].nodes,
            *attention.core.nodes,
        ]
        inputs += [past_k, past_v, *self._lengths(builder, rope)]
        settings: dict[str, Any] = {"num_heads": extent(heads), "kv_num_heads": extent(call.kv_heads)}
        settings |= {"scale": call.scale(chosen[0], whole(attention.k)[-1]), "local_window_size": window or NO_WINDOW}
        if rope is not None:
            settings |= {"do_rotary": 1, "rotary_interleaved": rope.interleaved}
        axes = call.layout(heads, attention.rows, attention.value_depth)
        dims = [extent(axis) for axis in axes]
        result = builder.fused(GROUP_QUERY_ATTENTION, inputs, dims, covers, outputs=3, **settings)
        self.is_wide |= heads != call.kv_heads and isinstance(dims[2], int) and dims[2] > _WIDE
        self.takes_positions |= rope is not None
        presents = dict(zip((present_k, present_v), producer(result).outputs[1:], strict=True))
        return Rewrite({**call.placed(result, axes, covers).results, **presents}, GROUP_QUERY_ATTENTION, covers)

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

    def _before_rope(self, views: list[list[View]], call: Call) -> tuple[list[list[View]], RopeCache | None]:
        """Q and K from before their rotary embedding, if the op can do that too."""
        attention, ends = call.attention, [each[-1] for each in views[:2]]
        nodes = [*filter(None, (source(end.value, attention.last, ROTARY, STANDARD_ROTARY) for end in ends))]
        if len(nodes) != 2:
            return views, None
        keys = [(*node.inputs[1:], attribute(node, "interleaved"), self.shapes[node.inputs[0]]) for node in nodes]
        for key, end in zip(keys, ends, strict=True):
            if key not in self._ropes:
                self._ropes[key] = rope_cache_of(end, call.batch, attention.rows, attention.depth, self.steps)
        if (rope := self._ropes[keys[0]]) is None or rope != self._ropes[keys[1]]:
            return views, None
        earlier = (
            replace(end, value=operands(node)[0], nodes=(*end.nodes, node))
            for end, node in zip(ends, nodes, strict=True)
        )
        return [*(trace_back(each, attention.last, self.shapes) for each in earlier), views[2]], rope

    def _lengths(self, builder: FusionBuilder, rope: RopeCache | None) -> list[ir.Value]:
        """Each row's tokens less one, the longest row's, and the rotary tables."""
        flags = builder.add("Cast", self.steps.mask, to=FLOAT)  # Integers are summed in three kernels.
        last = builder.add("Sub", builder.add("ReduceSum", flags, axes=[1], keepdims=0), 1)
        last = builder.add("Relu", last)  # The guard fails on a row with no token. Until then, it must be in range.
        total = builder.size(self.steps.mask, 1)
        lengths = [builder.cast(each, INT32) for each in (last, total)]
        self.totals |= {total, lengths[1]}
        if rope is not None and rope not in self._tables:
            self._tables[rope] = rope.write(min(self.longest), builder)
        return [*lengths, *(self._tables[rope] if rope else ())]


def _new_tokens(call: Call, heads: Axis, views: list[list[View]]) -> tuple[list[Any], list[View], list[ir.Node]]:
    """The op's first three inputs, where Q, K and V were made from, and the nodes that are left behind."""
    builder, attention = call.builder, call.attention
    parts = ((heads, attention.depth), (call.kv_heads, attention.depth), (call.kv_heads, attention.value_depth))
    layouts = [call.layout(each, attention.rows, depth) for each, depth in parts]
    chosen = [each[-1] for each in views]
    inputs: list[ir.Value | None]
    if (packed := packing(chosen, [each[2] for each in layouts], attention.last, builder)) is not None:
        data = arrange(packed.source, [*layouts[0][:2], packed.source.axes[-1]], builder)
        inputs = [packed.product(data, builder), None, None]
    else:
        chosen = [call.cheapest(whole(each), axes) for each, axes in zip(views, layouts, strict=True)]
        inputs = [arrange(view, axes, builder) for view, axes in zip(chosen, layouts, strict=True)]
    return inputs, chosen, [*(packed.nodes if packed else ()), *(node for view in chosen for node in view.nodes)]
