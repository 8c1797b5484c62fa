"""One walk over a model that finds each value's shape, and the contents of the small ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..nodes import array, attribute, bodies, op, operand, operands, walk, weight
from . import contents, rules
from .dims import Dim, Dims, Symbolic, product
from .unknowns import Unknowns

# A malformed node is for the checker and the runtime to report. Here its results are just unknown.
MALFORMED = (ArithmeticError, IndexError, TypeError, ValueError)


class Shapes:
    """What is known about the values of a sorted model, on every run that does not fail."""

    def __init__(self, model: ir.Model, masked: Mapping[ir.Node, ir.Value] | None = None) -> None:
        """`masked` gives the nodes that apply a mask, and the operand that the mask is taken not to outgrow."""
        self.model, self._masked = model, masked or {}
        self.unknowns = Unknowns()
        self._dims: dict[ir.Value, Dims] = {}
        self._contents: dict[ir.Value, np.ndarray] = {}
        for value in model.graph.inputs:
            if value.shape is not None and isinstance(value.type, ir.TensorType):
                self._dims[value] = tuple(
                    dim if isinstance(dim, int) and dim > 0 else self.unknowns.fresh(getattr(dim, "value", None))
                    for dim in value.shape
                )
        self._visit(model.graph)
        self.unknowns.settled = True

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
            return array(value, contents.LIMIT) if _is_plain(value.dtype) else None
        if known.dtype != object:
            return known
        items = [None if each is None else self.unknowns.resolve(each) for each in known.flat]
        constant = not any(each is None or isinstance(each, Symbolic) for each in items)
        return np.array(items, object).astype(value.dtype.numpy() if constant else object).reshape(known.shape)

    def elements(self, value: ir.Value | None) -> list[Dim | None] | None:
        """The entries of a short integer tensor, or None if even their number is unknown."""
        known = self._contents_or_blanks(value)
        return known.ravel().tolist() if known is not None and known.dtype.kind in "iO" else None

    def integers(self, node: ir.Node, index: int, name: str) -> list[int] | None:
        """A constant list that is an input in newer opsets and an attribute in older ones."""
        if name in node.attributes:
            return list(attribute(node, name))
        known = self.contents(operand(node, index))
        return known.ravel().tolist() if known is not None and known.dtype.kind == "i" else None

    def learn(self, node: ir.Node) -> None:
        """Work out the results of a node, which may be a new one."""
        name, inputs = op(node), [self[value] for value in operands(node)]
        try:
            found = rules.results(self, node, name, inputs) or self._ask_onnx(node)
            if (kept := self[self._masked.get(node)]) and found[0] and len(kept) == len(found[0]):
                found = [[wide if dim == 1 else dim for dim, wide in zip(kept, found[0], strict=True)]]
            for value, dims in zip(node.outputs, found, strict=False):
                self[value] = dims
            self._evaluate(node, name)
        except MALFORMED:
            pass
        for value in node.outputs:
            if value not in self._dims and value.shape is not None and isinstance(value.type, ir.TensorType):
                # Exporters often leave the traced sizes on outputs.
                trusted = not value.is_graph_output()
                self[value] = [dim if trusted and isinstance(dim, int) and dim > 0 else None for dim in value.shape]

    def nodes(self) -> Iterator[ir.Node]:
        """The model's nodes as they are now. While one is handled, what its graph proves is taken as known."""
        for node in list(walk(self.model.graph)):
            self.unknowns.enter(node.graph)
            yield node

    def _visit(self, graph: ir.Graph, parent: ir.Graph | None = None) -> None:
        self.unknowns.enter(graph, parent)
        for node in graph:
            for body in bodies(node):
                for value in body.inputs:
                    # Sizes may change from one iteration to the next.
                    if value.shape is not None and isinstance(value.type, ir.TensorType):
                        self[value] = [None] * len(value.shape)
                self._visit(body, graph)
                self.unknowns.enter(graph)
            self.learn(node)

    def _contents_or_blanks(self, value: ir.Value | None) -> np.ndarray | None:
        known = self.contents(value)
        if known is None and value is not None and value.dtype in (ir.DataType.INT64, ir.DataType.INT32):
            shape = _static(self[value], contents.SYMBOLIC_LIMIT)
            return None if shape is None else np.full(shape, None, object)
        return known

    def _evaluate(self, node: ir.Node, name: str) -> None:
        result = node.outputs[0]
        if name in ("Shape", "Size"):
            if (dims := self[node.inputs[0]]) is not None:
                found = rules.shape_part(node, dims) if name == "Shape" else self.unknowns.tame(product(dims))
                self._contents[result] = np.array(found, object)
            return
        if name not in contents.KNOWN_OPS or result.dtype is None or not _is_plain(result.dtype):
            return
        shape = _static(self[result], contents.LIMIT)
        if shape is None or not all(
            v in self._contents or weight(v) is not None or name == "Concat" for v in operands(node)
        ):
            return
        inputs = [self._contents_or_blanks(value) for value in node.inputs]
        if any(known is None and value is not None for known, value in zip(inputs, node.inputs, strict=True)):
            return
        known = contents.evaluate(node, inputs, shape, self.unknowns)
        if known is not None and known.dtype != object:
            with np.errstate(all="ignore"):
                self._contents[result] = known.astype(result.dtype.numpy())
        elif known is not None and known.size <= contents.SYMBOLIC_LIMIT and result.dtype.numpy().kind in "ib":
            self._contents[result] = known

    def _ask_onnx(self, node: ir.Node) -> list[rules.Result]:
        """Use onnx's rule for the op, with a stand-in name for each symbolic size."""
        opset = self.model.opset_imports.get(node.domain, 1)
        values = operands(node)
        if any(bodies(node)) or not onnx.defs.has(node.op_type, opset, node.domain):
            return []
        names: dict[Dim, str] = {}
        types, data = {}, {}
        for value in values:
            if not isinstance(value.type, ir.TensorType):
                return []
            dims, known = self[value], self.contents(value) if len(self[value] or ()) < 2 else None
            shape: Any = dims and [d if isinstance(d, int) else names.setdefault(d, f"s{len(names)}") for d in dims]
            types[value.name or ""] = onnx.helper.make_tensor_type_proto(value.type.dtype, shape)
            if known is not None and known.dtype != object and known.size <= contents.SYMBOLIC_LIMIT:
                data[value.name or ""] = onnx.numpy_helper.from_array(known)
        schema = onnx.defs.get_schema(node.op_type, opset, node.domain)
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return []
        # Some of onnx's rules give 0 for a size that they do not know.
        meanings = {name: dim for dim, name in names.items()}
        tensors = [found.get(value.name or "", onnx.TypeProto()).tensor_type for value in node.outputs]
        return [
            [dim.dim_value if dim.dim_value > 0 else meanings.get(dim.dim_param) for dim in tensor.shape.dim]
            if tensor.HasField("shape")
            else None
            for tensor in tensors
        ]


def _is_plain(dtype: ir.DataType) -> bool:
    """Whether numpy computes in this type as a runtime does."""
    return dtype.name in ("BOOL", "DOUBLE", "FLOAT", "FLOAT16", "INT32", "INT64")


def _static(dims: Dims | None, limit: int) -> tuple[int, ...] | None:
    sizes = tuple(dim for dim in dims or () if isinstance(dim, int))
    return sizes if sizes == dims and 0 <= math.prod(sizes) <= limit else None
