"""One walk over a model that finds each value's shape, and the contents of the small ones."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ...graph.nodes import attribute, attributes, bodies, op, operand, operands, producer, weight
from ...ops import FUSED, SURE_AXES, has_disputed_size
from ..cache import cached
from . import contents, rules
from .control_flow import ControlFlow
from .dims import Dim, product, unknowns
from .known import Known, is_computable, static_sizes

_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)
_NO_NAMES = ("?", "-1")  # What exporters call an axis that has no name.


class Shapes(Known):
    """What is known about the values of a sorted model, on every run that does not fail."""

    def __init__(
        self,
        model: ir.Model,
        masked: Mapping[ir.Node, ir.Value] | None = None,
        *,
        trusts_names: bool = False,
        given: Mapping[ir.Value, Sequence[Dim | None]] | None = None,
        may_assume: bool = False,
        broadcast_rows: Container[ir.Value] = (),
    ) -> None:
        """`masked` is for the fusions, whose ops refuse operands that do not fit. It gives the nodes that apply a mask,
        and the operand that the mask is taken not to outgrow.

        With `trusts_names`, input axes of one name are equal. `given` has some sizes of the inputs, in unknowns of the
        caller's that are numbered from 0. The caller must see to it that both hold.

        `may_assume` and `broadcast_rows` are for `assumptions.py`.
        """
        self._masked, self._control_flow = masked or {}, ControlFlow(self, self._visit)
        self._fed, self._trusts_names, self._given = set(model.graph.inputs), trusts_names, given or {}
        self._may_assume, self._broadcast_rows = may_assume, broadcast_rows
        self.input_axes: dict[int, tuple[str, int]] = {}  # By unknown.
        self._read(model, {})
        least = {number: each for number, each in self.unknowns.least.items() if number in self.input_axes}
        # A size may be worked out ahead of the convolutions that show its input to be long enough.
        if self.unknowns.lacked_bound and max(least.values(), default=0) > 1:
            self._read(model, least)
        self.unknowns.settled = True

    def _read(self, model: ir.Model, least: Mapping[int, int]) -> None:
        Known.__init__(self, model, may_assume=self._may_assume)
        numbers = (each for dims in self._given.values() for dim in dims for each in unknowns(dim or 0))
        self.unknowns.count = max(numbers, default=-1) + 1
        self.unknowns.least.update(least)
        self._named: dict[str, Dim] = {}
        for value in model.graph.inputs:
            if value.shape is not None and isinstance(value.type, ir.TensorType):
                sizes = zip(self._given.get(value, [None] * len(value.shape)), enumerate(value.shape), strict=True)
                self[value] = [given or self._input_size(str(value.name), *declared) for given, declared in sizes]
                if value in self._given and len(value.shape):
                    self.unknowns.name(self._given[value][0], _label(value.shape[0]))
                if value in self._broadcast_rows:
                    self.unknowns.broadcast_rows.update(unknowns((self[value] or (1,))[0]))
                if len(value.shape) > 3 and _is_convolved(value):  # An image has at least one pixel.
                    for dim in (self[value] or ())[2:]:
                        self.unknowns.require_at_least(dim, 1)
        self._visit(model.graph)

    def learn(self, node: ir.Node) -> None:
        """Work out the results of a node, which may be a new one."""
        has_bodies = any(bodies(node))
        try:
            found = self._control_flow.results(node) if has_bodies else self._results(node)
            for value, dims in zip(node.outputs, found, strict=False):
                self[value] = dims
            self._evaluate(node, op(node))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            # The rules take a node to be well-formed. One that is not may be in a branch that never runs, so its
            # results are just unknown. Any other failure is a bug.
            if has_bodies or self._ask_onnx(node) is not None:
                raise
        for value in node.outputs:
            if value not in self._dims and value.shape is not None and isinstance(value.type, ir.TensorType):
                self[value] = [None] * len(value.shape)  # Declared sizes are often those of the exporter's trace.

    def _input_size(self, name: str, axis: int, dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int) and dim > 0:
            return dim
        label = _label(dim)
        if label in self._named:
            return self._named[label]
        self.input_axes[self.unknowns.count] = name, axis
        size = self.unknowns.fresh(label)
        if label and self._trusts_names:
            self._named[label] = size
        return size

    def _visit(self, graph: ir.Graph, parent: ir.Graph | None = None) -> None:
        self.unknowns.begin(graph, parent)
        for node in graph:
            self.learn(node)

    def _results(self, node: ir.Node) -> list[rules.Result]:
        name, inputs = op(node), [self[value] for value in operands(node)]
        if name in FUSED and (rule := FUSED[name].shapes) is not None:
            return rule(node, [*(self[value] for value in node.inputs), None, None, None])
        if name in SURE_AXES and has_disputed_size(name, attributes(node)):
            dims = inputs[0] and [dim if axis < SURE_AXES[name] else None for axis, dim in enumerate(inputs[0])]
            return [dims] * len(node.outputs)
        if name == "Attention" and len(node.outputs) == 1:  # A fusion may write it before the opset is raised.
            self._note_meetings(node)
            return [rules.attended(node, *inputs[:3])]
        if name == "Concat":
            self._note_growth(node)
        found = rules.results(self, node, name, inputs) or self._ask_onnx(node) or [None]
        if (kept := self[self._masked.get(node)]) and found[0] and len(kept) == len(found[0]):
            return [[wide if dim == 1 else dim for dim, wide in zip(kept, found[0], strict=True)]]
        return found

    def _note_meetings(self, node: ir.Node) -> None:
        """The axes that meet inside an Attention op, as they would in its products and its sum."""
        q, k, v, mask = (self[operand(node, index)] for index in range(4))
        if q and k and v and min(map(len, (q, k, v))) > 2:
            rules.broadcast(self, (q[0], k[-2]), (k[0], k[-2]), (v[0], v[-2]), (mask or (1,))[-1:])

    def _note_growth(self, concat: ir.Node) -> None:
        past, results = operands(concat)[0], [concat.outputs[0]]
        past = operands(producer(past))[0] if op(past.producer()) == "Cast" else past
        if len(concat.inputs) != 2 or past not in self._fed:
            return
        results += [node.outputs[0] for node in results[0].consumers() if op(node) in ("Cast", "Identity")]
        old, new, axis = self[past], self[concat.inputs[1]], attribute(concat, "axis")
        is_returned = any(each.is_graph_output() for each in results)
        if is_returned and old and new and len(old) > 2 and not isinstance(old[axis], int):
            self.unknowns.grows(old[axis], new[axis])

    def _evaluate(self, node: ir.Node, name: str) -> None:
        result = node.outputs[0]
        if name in ("Shape", "Size"):
            if (dims := self[node.inputs[0]]) is not None:
                found = rules.shape_part(node, dims) if name == "Shape" else self.unknowns.tame(product(dims))
                self._contents[result] = np.array(found, object)
            return
        if name not in contents.KNOWN_OPS or result.dtype is None or not is_computable(result.dtype):
            return
        cuts = rules.slice_bounds(self, node) if name == "Slice" else []
        shape = static_sizes(self[result], contents.LIMIT)
        has_inputs = name == "Concat" or all(v in self._contents or weight(v) is not None for v in operands(node))
        if cuts is None or shape is None or not has_inputs:
            return
        inputs = [self._contents_or_blanks(value) for value in node.inputs]
        if any(known is None and value is not None for known, value in zip(inputs, node.inputs, strict=True)):
            return
        known = contents.evaluate(node, inputs, shape, cuts, self.unknowns)
        if known is not None and known.dtype != object:
            with np.errstate(all="ignore"):
                self._contents[result] = known.astype(result.dtype.numpy())
        elif known is not None and known.size <= contents.SYMBOLIC_LIMIT and result.dtype.numpy().kind in "ib":
            self._contents[result] = known

    def _ask_onnx(self, node: ir.Node) -> list[rules.Result] | None:
        """Use onnx's rule for the op, with a stand-in name for each symbolic size. None if it refuses the node."""
        opset = self.model.opset_imports.get(node.domain, 1)
        values = operands(node)
        if not onnx.defs.has(node.op_type, opset, node.domain):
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
        except _REFUSALS:
            return None
        # Some of onnx's rules give 0 for a size that they do not know.
        meanings = {name: dim for dim, name in names.items()}
        tensors = [found.get(value.name or "", onnx.TypeProto()).tensor_type for value in node.outputs]
        return [
            [dim.dim_value if dim.dim_value > 0 else meanings.get(dim.dim_param) for dim in tensor.shape.dim]
            if tensor.HasField("shape")
            else None
            for tensor in tensors
        ]


_infer = cached(Shapes)


def shapes_of(model: ir.Model) -> Shapes:
    """Those of the model as it is now, for a reader. A pass that changes the model makes its own `Shapes`."""
    shapes = _infer(model)
    shapes.unknowns.enter(model.graph)
    return shapes


def _label(dim: int | ir.SymbolicDim) -> str | None:
    return None if isinstance(dim, int) or dim.value in _NO_NAMES else dim.value


def _is_convolved(value: ir.Value) -> bool:
    forms = (value, *(node.outputs[0] for node in value.consumers() if op(node) == "Cast"))
    return any(op(node) == "Conv" and not index for each in forms for node, index in each.uses())
