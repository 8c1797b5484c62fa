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
from ...graph.nodes import INT64, op, operands, producer, rank, walk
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
    "offsets": ir.DataType.INT32,  # Each row's width, then where each row begins and ends, twice.
}


class PerToken(NamedTuple):
    """An output that comes packed, as [places, ...]."""

    source: str
    """The output of the layers that has it."""
    dims: tuple[int | str, ...]
    """Its usual shape, with `batch` and `length` by name, and -1 for their product."""
    fill: float | None
    """What the original gives for padding, if that is one number."""


class Packed(NamedTuple):
    """What the host must know to feed a packed model, and to read its results."""

    layers: ir.Model
    head: ir.Model | None
    """It makes the outputs that are not per token, as by pooling."""
    carried: Mapping[str, str]
    """By input of the head: the output of the layers that it takes."""
    mask: str
    padding: int
    """The value that marks padding in the mask."""
    indices: Mapping[str, str]
    """By input: which of INDICES it is."""
    inputs: Mapping[str, str]
    """By input: the original input whose tokens it takes, as [rows, width, ...]."""
    outputs: Mapping[str, PerToken]
    picked: tuple[str, ...]
    """Further outputs of the head. One is NaN if the model has taken a padded token."""
    longest: int | None
    """The length of a table of positions."""

    def is_exact(self, output: str) -> bool:
        """Whether it is the original's for padded tokens too."""
        return output not in self.outputs or self.outputs[output].fill is not None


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
        dims = {"slots": (encoder.batch, encoder.length), "offsets": (3 * self.rows + 2,)}
        self.indices = {name: self._input(name, INDICES[name], dims.get(name, grid)) for name in INDICES}
        self.builder = ShapeBuilder(self.editor, self.shapes)
        self.packed_inputs: dict[str, str] = {}
        self.longest: list[int] = []
        self.exits: dict[ir.Value, Exit] = {}
        self.unpacked: dict[ir.Value, _Unpacked] = {}

    def _input(self, name: str, dtype: ir.DataType | None, dims: Dims) -> ir.Value:
        value = ir.val(self.editor.name(name), dtype, ir.Shape([dim if isinstance(dim, int) else None for dim in dims]))
        self.graph.inputs.append(value)
        self.shapes[value] = dims
        return value

    def pack(self) -> Packed:
        encoder, model = self.encoder, self.shapes.model
        for site in encoder.sites:
            site.set_input(site.bias_input, self._bias(site))
            if site.mask is not None:
                site.set_input(OFFSETS_INPUT[op(site.node)], self.indices["offsets"])
        sweep(model)
        region = PackedRegion(encoder)
        self.exits |= {value: encoder.exit(value, region) for value in region.exits}
        region.resize(self.builder, self._resized, self._enter, self._leave)
        for site in encoder.sites:
            self._in_rows(site)
        picked = [self._as_output(value) for each in self.exits.values() for value in each.picked]
        layers, head, outputs, carried = self._split()
        return Packed(
            layers,
            head,
            carried,
            mask=str(encoder.mask.name),
            padding=encoder.padding,
            indices={str(value.name): name for name, value in self.indices.items()},
            inputs=self.packed_inputs,
            outputs=outputs,
            picked=tuple(picked),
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
        assert value.dtype is not None
        flat = builder.reshape(value, (self.count, *rest))
        filler = self.editor.constant(
            np.full(np.array([1, *rest]), np.nan if found.picked else found.fill or 0, value.dtype.numpy()), "filler"
        )
        filled = builder.add("Concat", flat, filler, axis=0)
        result = builder.reshape(builder.add("Gather", filled, self.indices["slots"]), found.dims)
        self.unpacked[result] = _Unpacked(flat, producer(filled), found)
        return result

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

    def _as_output(self, value: ir.Value) -> str:
        copy = self.builder.after(value).new("Identity", value, name="picked")
        self.graph.outputs.append(copy)
        return str(copy.name)

    def _split(self) -> tuple[ir.Model, ir.Model | None, dict[str, PerToken], dict[str, str]]:
        """What follows the layers depends on the batch's shape. Apart from it, they have few shapes."""
        model, sizes = self.shapes.model, {self.encoder.batch: "batch", self.encoder.length: "length"}
        layers = upstream([each.flat for each in self.unpacked.values()], lambda _: True, sources)
        rest, outputs, carried = [each for each in self.graph.outputs if each not in self.unpacked], {}, {}
        for value, (flat, reader, found) in self.unpacked.items():
            tokens = self.builder.at(reader).new("Identity", flat, name="tokens", shape=flat.shape)
            self.graph.outputs.append(tokens)
            if value.is_graph_output():
                dims = tuple(dim if isinstance(dim, int) else sizes.get(dim, -1) for dim in found.dims)
                outputs[str(value.name)] = PerToken(str(tokens.name), dims, found.fill)
            if found.picked and reader in layers:
                raise NearMiss("a token that is picked from one layer goes into another")
            if reader not in layers:
                reader.replace_input_with(0, given := self._input("given_tokens", flat.dtype, self.shapes[flat] or ()))
                carried[str(given.name)] = str(tokens.name)
        head = _part(model, {each.name for each in rest}) if rest else None
        carried = {name: each for name, each in carried.items() if head and name in (x.name for x in head.graph.inputs)}
        return _part(model, {*carried.values(), *(each.source for each in outputs.values())}), head, outputs, carried


class _Unpacked(NamedTuple):
    flat: ir.Value
    reader: ir.Node
    """The first node on the way back to the old shape."""
    exit: Exit


def _part(model: ir.Model, outputs: Container[str | None]) -> ir.Model:
    """A copy with just these outputs, and what they need."""
    graph = (model := model.clone()).graph
    for value in [each for each in graph.outputs if each.name not in outputs]:
        graph.outputs.remove(value)
    sweep(model)
    for value in [each for each in graph.inputs if not each.uses() and not each.is_graph_output()]:
        graph.inputs.remove(value)
    return model
