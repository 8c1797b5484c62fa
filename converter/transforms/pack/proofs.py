"""Showing that no real token's result depends on a padded one.

1. Every attention gives padded keys no weight, and gives a real query at least its own key.
2. All else between the attentions works on each token by itself.
3. Where tokens leave that region, the padded ones are a constant, or a result of their own, or only picked
   from. For that last case they become NaN, and the host sees to it that nothing picked is NaN.
"""

from itertools import product as pairs
from typing import NamedTuple

import onnx_ir as ir

from ...analysis.attention import AttentionSite, attention_site
from ...analysis.mask_bounds import BATCH, KEY, QUERY, SCORES, ZERO, Interval, Labels, MaskBounds
from ...analysis.shapes import Dims, Shapes, Symbolic, product
from ...analysis.shapes.dims import unknowns
from ...analysis.shapes.grids import Grids
from ...analysis.shapes.rules import slice_bounds
from ...analysis.token_region import TokenAxes, TokenRegion
from ...graph.nodes import SHAPE_READERS, label, op, operands, producer, weight
from ...ops import BIAS_INPUT, RANDOM
from ..driver import NearMiss

_PICKS = ("Gather", "GatherElements", "GatherND", "Slice")


class Exit(NamedTuple):
    dims: Dims
    fill: float | None
    """What its padded tokens hold, if that is one number."""
    picked: tuple[ir.Value, ...]
    """Otherwise: the tensors of a few tokens that are taken from it, as a classifier takes the first or the last."""


class Encoder:
    """A model's attentions, and the input that masks padding in all of them."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.grids, self.sites = shapes, Grids(shapes), list[AttentionSite]()
        for node in shapes.nodes():
            self.grids.learn(node)
            if op(node) in RANDOM:
                raise NearMiss(f"it has a node of type {op(node)}")
            if op(node) in BIAS_INPUT:
                self.sites.append(self._site(node))
        if not self.sites:
            raise NearMiss("it has no fused attention")
        self.batch, self.length = self.sites[0].batch, self.sites[0].rows
        self.mask, self.padding = self._find_mask()

    def _site(self, node: ir.Node) -> AttentionSite:
        site, first = attention_site(node, self.shapes), next(iter(self.sites), None)
        if node.graph is not self.shapes.model.graph:
            raise NearMiss(f"{label(node)} is in a branch or a loop")
        if site is None or site.rows != site.keys or {site.row_axis, *site.key_axes.values()} != {1}:
            raise NearMiss(f"{label(node)} has a sliding window, or keys other than its own tokens")
        if first is not None and (site.batch, site.rows) != (first.batch, first.rows):
            raise NearMiss(f"{label(node)} has a sliding window, or reads other texts than the first attention")
        dims = self.shapes[site.bias] or ()
        if site.bias is None or site.bias.dtype == ir.DataType.BOOL or not site.has_only_offsets:
            raise NearMiss(f"{label(node)} has no mask in the form of a bias")
        if len(dims) != 4 or dims[0] != site.batch or not isinstance(dims[1], int):
            raise NearMiss(f"{label(node)} has no mask for each text")
        return site

    def _find_mask(self) -> tuple[ir.Value, int]:
        dims = (self.batch, self.length)
        if self.batch == self.length or not all(isinstance(dim, Symbolic) and dim.unknown is not None for dim in dims):
            raise NearMiss("its batch and its length are not both dynamic")
        candidates = (value for value in self.shapes.model.graph.inputs if self.shapes[value] == dims)
        for mask, padding in pairs(candidates, (0, 1)):
            hidden = MaskBounds(self.grids, given=_given(mask, padding, KEY))
            own = MaskBounds(self.grids, ZERO, _given(mask, 1 - padding, KEY, QUERY))
            biases = [site.bias for site in self.sites if site.bias is not None]
            if all(hidden.of(each, SCORES).is_masked and own.of(each, SCORES).is_kept for each in biases):
                return mask, padding
        raise NearMiss("no input can be shown to hide padding, and only padding, from every attention")

    def masks_only_padding(self, site: AttentionSite) -> bool:
        real = MaskBounds(self.grids, given=_given(self.mask, 1 - self.padding, KEY, QUERY))
        return site.bias is not None and real.of(site.bias, SCORES) == ZERO

    def constant_at(self, value: ir.Value, *, is_real: bool) -> float | None:
        """What it holds for each real token, or for each padded one, if that is one number."""
        labels = tuple({self.batch: BATCH, self.length: KEY}.get(dim) for dim in self.shapes[value] or ())
        found = MaskBounds(self.grids, given=_given(self.mask, self.padding ^ is_real, KEY)).of(value, labels)
        return found.low if found.low == found.high else None

    def sliced_table(self, value: ir.Value, axis: int) -> ir.Value | None:
        """The constant of which this is the first entries, one for each position."""
        node = value.producer()
        if node is None or op(node) != "Slice" or weight(table := operands(node)[0]) is None:
            return None
        dims = self.shapes[table] or ()
        bounds = [(each % len(dims), *rest) for each, *rest in slice_bounds(self.shapes, node) or ()]
        return table if bounds == [(axis, 0, self.length, 1)] and product(dims[:axis]) == 1 else None

    def exit(self, value: ir.Value, region: TokenRegion) -> Exit:
        dims, axis = self.shapes[value] or (), region.axes[value]
        if product(dims[: axis + 1]) != self.batch * self.length:
            raise NearMiss(f"{label(producer(value))} is read for all texts at once")
        if (fill := self.constant_at(value, is_real=False)) is not None:
            return Exit(dims, fill, ())
        uses = [(node, index) for node, index in region.outside_uses(value) if op(node) not in SHAPE_READERS]
        for node, index in uses:
            if index or not (value.dtype and value.dtype.is_floating_point() and self._picks_few(node)):
                raise NearMiss(f"{label(node)} cannot be shown to read only real tokens")
        return Exit(dims, None, tuple(node.outputs[0] for node, _ in uses))

    def _picks_few(self, node: ir.Node) -> bool:
        if op(node) not in _PICKS or node.graph is not self.shapes.model.graph:
            return False
        sizes = map(self.shapes.unknowns.unclipped, self.shapes[node.outputs[0]] or ())
        if op(node) == "Slice":
            return all(isinstance(size, int) or size == self.batch for size in sizes)
        return set(unknowns(self.length)).isdisjoint(number for size in sizes for number in unknowns(size))


class PackedRegion(TokenRegion):
    """As large as it can be, since each node in it has fewer tokens to work on."""

    def __init__(self, encoder: Encoder) -> None:
        self._batch = encoder.batch
        seeds = {site.node: (1, {0: 1} | site.key_axes) for site in encoder.sites}
        super().__init__(seeds, encoder.length, encoder.shapes)

    def is_worth_holding(self, crossings: int, saved: int) -> bool:
        return True

    def can_hold(self, node: ir.Node, axis: int, inputs: TokenAxes) -> bool:
        """Nothing but its tokens may depend on the batch, as a vector for each text would."""

        def fits(value: ir.Value | None, axis: int | None) -> bool:
            if (dims := () if value is None else self.shapes[value]) is None:
                return False
            if axis is None:
                return isinstance(product(dims), int)
            tokens = self.shapes.unknowns.unless_one(dims[axis]) * product(dims[:axis])
            return tokens in (self.length, self._batch * self.length) and isinstance(product(dims[axis + 1 :]), int)

        has_inputs = all(fits(value, inputs.get(index)) for index, value in enumerate(node.inputs))
        return has_inputs and all(value.dtype and fits(value, axis) for value in node.outputs if value.name)


def _given(mask: ir.Value, number: int, *sides: str) -> dict[tuple[ir.Value, Labels], Interval]:
    return {(mask, (BATCH, side)): Interval(number, number) for side in sides}
