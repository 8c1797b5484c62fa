"""What has been found out about a model's values so far."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ...graph.nodes import array, attribute, operand, values_of, walk, weight
from . import contents
from .dims import Dim, Dims, Symbolic
from .unknowns import Unknowns


class Known:
    def __init__(self, model: ir.Model, *, may_assume: bool = False) -> None:
        self.model, self.unknowns = model, Unknowns(may_assume=may_assume)
        self._dims: dict[ir.Value, Dims] = {}
        self._contents: dict[ir.Value, np.ndarray] = {}

    def __getitem__(self, value: ir.Value | None) -> Dims | None:
        """The value's shape, or None if even its rank is unknown."""
        if value is not None and value in self._dims:
            return tuple(map(self.unknowns.resolve, self._dims[value]))
        tensor = weight(value)
        return None if tensor is None else tuple(tensor.shape.numpy())

    def __setitem__(self, value: ir.Value, dims: Sequence[Dim | None] | None) -> None:
        if dims is not None:
            self._dims[value] = tuple(map(self.unknowns.tame, dims))

    def contents(self, value: ir.Value | None) -> np.ndarray | None:
        """What a small tensor holds: an array of its own type if that is constant, else of sizes and None."""
        if value is None or value.dtype is None:
            return None
        known = self._contents.get(value)
        if known is None:
            return array(value, contents.LIMIT) if is_computable(value.dtype) else None
        if known.dtype != object:
            return known
        items = [None if each is None else self.unknowns.resolve(each) for each in known.flat]
        constant = not any(each is None or isinstance(each, Symbolic) for each in items)
        # Through int64, so that a size that is too large for its type wraps around as it does in a runtime.
        found = np.array(items, np.int64).astype(value.dtype.numpy()) if constant else np.array(items, object)
        return found.reshape(known.shape)

    def elements(self, value: ir.Value | None) -> list[Dim | None] | None:
        """The entries of a short integer tensor, or None if even their number is unknown."""
        known = self._contents_or_blanks(value)
        return known.ravel().tolist() if known is not None and known.dtype.kind in "iO" else None

    def name_size(self, value: ir.Value) -> Symbolic:
        """A new unknown for what a vector of one integer holds, which must never be negative."""
        size = self.unknowns.fresh()
        self._contents[value] = np.array([size], object)
        return size

    def integers(self, node: ir.Node, index: int, name: str) -> list[int] | None:
        """A constant list that is an input in newer opsets and an attribute in older ones."""
        if name in node.attributes:
            return list(attribute(node, name))
        known = self.contents(operand(node, index))
        return known.ravel().tolist() if known is not None and known.dtype.kind == "i" else None

    def nodes(self) -> Iterator[ir.Node]:
        """The model's nodes as they are now. While one is handled, what its graph proves is taken as known."""
        for node in list(walk(self.model.graph)):
            self.unknowns.enter(node.graph)
            yield node

    def forget(self, graph: ir.Graph) -> None:
        """Drop what was found in a body, to read it again from other inputs."""
        for value in values_of(graph, *graph.subgraphs()):
            self._dims.pop(value, None)
            self._contents.pop(value, None)

    def _contents_or_blanks(self, value: ir.Value | None) -> np.ndarray | None:
        known = self.contents(value)
        if known is None and value is not None and value.dtype in (ir.DataType.INT64, ir.DataType.INT32):
            shape = static_sizes(self[value], contents.SYMBOLIC_LIMIT)
            return None if shape is None else np.full(shape, None, object)
        return known


def is_computable(dtype: ir.DataType) -> bool:
    """Whether numpy computes in this type as a runtime does."""
    return dtype.name in ("BOOL", "DOUBLE", "FLOAT", "FLOAT16", "INT32", "INT64")


def static_sizes(dims: Dims | None, limit: int) -> tuple[int, ...] | None:
    sizes = tuple(dim for dim in dims or () if isinstance(dim, int))
    return sizes if sizes == dims and min(sizes, default=0) >= 0 and math.prod(sizes) <= limit else None
