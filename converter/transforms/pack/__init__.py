"""An encoder that computes only the real tokens of a padded batch.

Its layers get the tokens as one flat sequence. Attention sees that as a few rows, each with several texts side by
side, and a bias that keeps the texts apart. The host chooses each token's place: see `serve/packing.py`.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...analysis.attention import ABSENT, AttentionSite
from ...analysis.flow import sources, upstream
from ...analysis.shapes import Dims, ShapeBuilder, Shapes, product
from ...analysis.shapes.grids import Grid
from ...graph.edit import Editor, sweep
from ...graph.metadata import PADDING
from ...graph.nodes import FLOAT, INT64, op, operands, producer, rank, walk
from ...ops import OFFSETS_INPUT
from ..driver import NearMiss
from ..fuse.attention.row_guards import drop_guard
from ..simplify import simplify
from .proofs import Encoder, Exit, PackedRegion

# The inputs that say where the tokens are. The first three are [rows, width], with an entry for each place.
INDICES = {
    "texts": ir.DataType.INT32,  # The token's row in the batch, or -1 in a place that no text needs.
    "tokens": ir.DataType.INT64,  # Its index in the flattened batch.
    "positions": ir.DataType.INT64,  # Its index in its own row.
    "slots": ir.DataType.INT64,  # [batch, length]: each token's flat place. For padding, the one past the last.
}


class Packed(NamedTuple):
    """What the host must know to feed a packed model, and to read its results."""

    layers: ir.Model
    head: ir.Model
    """It puts the tokens back in their rows, and makes the outputs from them, as by pooling."""
    carried: Mapping[str, str]
    """By input of the head: the output of the layers that it takes."""
    mask: str
    padding: int
    """The value that marks padding in the mask."""
    indices: Mapping[str, str]
    """By input: which of INDICES it is."""
    inputs: Mapping[str, str]
    """By input: the original input whose tokens it takes, as [rows, width, ...]."""
    per_token: frozenset[str]
    """The outputs that are the tokens in their old places."""
    zeroed: frozenset[str]
    """Those of them that have zeros for padded tokens, where the original has other numbers."""
    checks: tuple[str, ...]
    """Further outputs of the head. One is not finite if a padded token was picked, or a per-token result is not."""
    longest: int | None
    """The length of a table of positions."""


def pack(model: ir.Model) -> Packed:
    """Edits a normalised model in place. Raises NearMiss unless it can show that real tokens' results stay the same."""
    drop_alignment(model)
    return _Packer(Encoder(Shapes(model, trusts_names=True))).pack()


def drop_alignment(model: ir.Model) -> None:
    """Take out the padding and the guards of empty rows that a conversion has added, and simplify.

    Axes of one name must be equal.
    """
    names, editor = set(PADDING.of(model)), Editor(model)
    for value in [value for node in walk(model.graph) for value in node.outputs if value.name in names]:
        if value.dtype != INT64:
            drop_guard(value)
        zero = np.zeros((1,) * (rank(value) or 1), (value.dtype or INT64).numpy())
        value.replace_all_uses_with(editor.constant(zero, "zero"))
    simplify(model, trusts_names=True)


class _Packer:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.shapes, self.graph = encoder, encoder.shapes, encoder.shapes.model.graph
        self.editor = Editor(self.shapes.model)
        self.rows, self.width = self.shapes.unknowns.fresh(), self.shapes.unknowns.fresh()
        grid, self.count = (self.rows, self.width), self.rows * self.width
        dims = {"slots": (encoder.batch, encoder.length)}
        self.indices = {name: self._input(name, INDICES[name], dims.get(name, grid)) for name in INDICES}
        self.builder = ShapeBuilder(self.editor, self.shapes)
        self.packed_inputs: dict[str, str] = {}
        self.longest: list[int] = []
        self.exits: dict[ir.Value, Exit] = {}
        self.unpacked: dict[ir.Value, _Unpacked] = {}
        self.cuts: list[ir.Node] = []
        """The head takes the first input of each of these from the layers."""

    def _input(self, name: str, dtype: ir.DataType | None, dims: Dims) -> ir.Value:
        value = ir.val(self.editor.name(name), dtype, ir.Shape([dim if isinstance(dim, int) else None for dim in dims]))
        self.graph.inputs.append(value)
        self.shapes[value] = dims
        return value

    def pack(self) -> Packed:
        encoder, model = self.encoder, self.shapes.model
        for site in encoder.sites:
            site.set_input(site.bias_input, self._bias(site))
            if site.mask is not None:  # A provider option does their job: see `serve/offsets.py`.
                site.node.replace_input_with(OFFSETS_INPUT[op(site.node)], None)
        sweep(model)
        region = PackedRegion(encoder)
        self.exits |= {value: encoder.exit(value, region) for value in region.exits}
        region.resize(self.builder, self._resized, self._enter, self._leave)
        for site in encoder.sites:
            self._in_rows(site)
        fills = {str(value.name): each.exit.fill for value, each in self.unpacked.items() if value.is_graph_output()}
        checks = self._checks()
        layers, head, carried = self._split()
        return Packed(
            layers,
            head,
            carried,
            mask=str(encoder.mask.name),
            padding=encoder.padding,
            indices={str(value.name): name for name, value in self.indices.items()},
            inputs=self.packed_inputs,
            per_token=frozenset(fills),
            zeroed=frozenset(name for name, fill in fills.items() if fill is None),
            checks=checks,
            longest=min(self.longest, default=None),
        )

    def _bias(self, site: AttentionSite) -> ir.Value:
        assert site.bias is not None and site.bias.dtype is not None
        builder, dtype = self.builder.at(site.node), site.bias.dtype
        batch, heads, length, _ = self.shapes[site.bias] or ()
        assert isinstance(heads, int)
        as_queries, as_keys = (self.rows, 1, self.width, 1), (self.rows, 1, 1, self.width)

        def spread(name: str, dims: Dims) -> ir.Value:
            return builder.reshape(self.indices[name], dims)

        if self.encoder.masks_only_padding(site):
            within = builder.constant([[[0.0]]] * heads, dtype)
        else:  # Each pair of tokens gets the entry that it had.
            queries = builder.add("Mul", spread("tokens", as_queries), builder.vector([length]))
            pairs = builder.add("Add", queries, spread("positions", as_keys))
            table = site.bias if heads == 1 else builder.add("Transpose", site.bias, perm=[1, 0, 2, 3])
            table = builder.reshape(table, (heads, batch * length * length))
            within = builder.add("Gather", table, pairs, axis=1)
            within = builder.reshape(within, (heads, self.rows, self.width, self.width))
            within = builder.add("Transpose", within, perm=[1, 0, 2, 3])
        is_same_text = builder.add("Equal", spread("texts", as_queries), spread("texts", as_keys))
        bias = builder.add("Where", is_same_text, within, ABSENT)
        return builder.declare(bias, (self.rows, heads, self.width, self.width))

    def _resized(self, dims: Dims, axis: int) -> Dims:
        return (*(1,) * axis, self.count, *dims[axis + 1 :])

    def _enter(self, value: ir.Value, axis: int, builder: ShapeBuilder) -> ir.Value:
        """Where the host can give the tokens themselves, the model no longer depends on the batch's shape."""
        dims = self.shapes[value] or ()
        rest, positions = dims[axis + 1 :], self.indices["positions"]
        ramp = self.encoder.grids[value]
        has_batch = product(dims[: axis + 1]) != self.encoder.length
        if value.is_graph_input() and dims[:2] == (self.encoder.batch, self.encoder.length):
            tokens = self._input(f"{value.name}_packed", value.dtype, (self.rows, self.width, *rest))
            self.packed_inputs[str(tokens.name)] = str(value.name)
        elif (number := self.encoder.constant_at(value, is_real=True)) is not None and value.dtype is not None:
            shape = builder.vector((self.count, *rest))
            tokens = builder.add("Expand", builder.constant(number, value.dtype), shape)
        elif (table := self.encoder.sliced_table(value, axis)) is not None:
            length = (self.shapes[table] or ())[axis]
            assert isinstance(length, int)
            self.longest.append(length)
            tokens = builder.add("Gather", builder.reshape(table, (length, *rest)), positions)
        elif (
            ramp == Grid(0, (*(0,) * axis, 1)) and dims[axis] == self.encoder.length and value.dtype == positions.dtype
        ):
            tokens = positions
        else:
            flat = builder.reshape(value, (product(dims[: axis + 1]), *rest))
            tokens = builder.add("Gather", flat, self.indices["tokens"] if has_batch else positions)
        return builder.reshape(tokens, self._resized(dims, axis))

    def _leave(self, value: ir.Value, axis: int, builder: ShapeBuilder) -> ir.Value:
        found, rest = self.exits[value], (self.shapes[value] or ())[axis + 1 :]
        flat = builder.reshape(value, (self.count, *rest))
        result = self._in_batch(flat, found.fill or 0, found.dims, builder)
        for_picks = self._in_batch(flat, np.nan, found.dims, builder) if found.picked else None
        self.unpacked[result] = _Unpacked(flat, for_picks, found)
        return result

    def _in_batch(self, flat: ir.Value, fill: float, dims: Dims, builder: ShapeBuilder) -> ir.Value:
        """The tokens in their old places, with `fill` for padding."""
        assert flat.dtype is not None
        filler = np.full(np.array([1, *(self.shapes[flat] or ())[1:]]), fill, flat.dtype.numpy())
        filled = builder.add("Concat", flat, self.editor.constant(filler, "filler"), axis=0)
        gathered = builder.add("Gather", filled, self.indices["slots"])
        self.cuts.append(producer(gathered))
        return builder.reshape(gathered, dims)

    def _checks(self) -> tuple[str, ...]:
        """Adds them as outputs."""
        checks: list[ir.Value] = []
        layers = upstream([each.flat for each in self.unpacked.values()], lambda _: True, sources)
        for result, (flat, for_picks, found) in self.unpacked.items():
            if for_picks is not None:
                if producer(result) in layers:
                    raise NearMiss("a token that is picked from one layer goes into another")
                for reader, index in result.uses():
                    reader.replace_input_with(index, for_picks)
                checks += map(self._as_output, found.picked)
            if result.is_graph_output() and result.dtype is not None and result.dtype.is_floating_point():
                builder = self.builder.at(producer(result))  # The sum spares the host a pass over the tokens.
                checks.append(self._as_output(builder.add("ReduceSum", builder.cast(flat, FLOAT), keepdims=0)))
                self.cuts.append(producer(checks[-1]))
        return tuple(str(each.name) for each in checks)

    def _in_rows(self, site: AttentionSite) -> None:
        builder, node, result = self.builder.at(site.node), site.node, site.node.outputs[0]
        for index in {0, *site.key_axes}:
            value = operands(node)[index]
            site.set_input(index, builder.reshape(value, (self.rows, self.width, (self.shapes[value] or ())[2])))
        uses, flat = result.uses(), self.shapes[result] or ()
        builder.declare(result, (self.rows, self.width, flat[2]))
        tokens = builder.after(result).reshape(result, flat)
        for reader, index in uses:
            reader.replace_input_with(index, tokens)

    def _as_output(self, value: ir.Value) -> ir.Value:
        copy = self.builder.after(value).new("Identity", value, name="returned", shape=value.shape)
        self.graph.outputs.append(copy)
        return copy

    def _split(self) -> tuple[ir.Model, ir.Model, dict[str, str]]:
        """What follows the layers depends on the batch's shape. Apart from it, they have few shapes."""
        model, outputs, carried = self.shapes.model, {each.name for each in self.graph.outputs}, {}
        copies = [self._as_output(operands(node)[0]) for node in self.cuts]
        whole = model.clone()
        for node, copy in zip(self.cuts, copies, strict=True):
            given = self._input("carried", copy.dtype, self.shapes[node.inputs[0]] or ())
            node.replace_input_with(0, given)
            carried[given.name] = str(copy.name)
        head = _part(model, outputs)
        taken = {str(each.name): carried[each.name] for each in head.graph.inputs if each.name in carried}
        return _part(whole, set(taken.values())), head, taken


class _Unpacked(NamedTuple):
    flat: ir.Value
    for_picks: ir.Value | None
    """In the old shape too, but with NaN for padding."""
    exit: Exit


def _part(model: ir.Model, outputs: Container[str | None]) -> ir.Model:
    """The model, edited to have just these outputs, and what they need."""
    graph = model.graph
    for value in [each for each in graph.outputs if each.name not in outputs]:
        graph.outputs.remove(value)
    sweep(model)
    for value in [each for each in graph.inputs if not each.uses() and not each.is_graph_output()]:
        graph.inputs.remove(value)
    return model
