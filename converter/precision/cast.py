"""Apply a plan. Nothing is decided here.

Each node's results are retyped, and each reader asks for its inputs in the type that the plan gives it. A tensor is
cast at most once per type, right after it is made, so no Cast runs inside a loop for a tensor from outside it. Bringing
all of a widest-type op's inputs to one type, the multicast, is just this.
"""

import numpy as np
import onnx_ir as ir

from ..graph.builder import Builder
from ..graph.edit import Editor, sweep
from ..graph.nodes import FLOAT, attribute, bodies, is_tensor, key, op, operands, walk, weight
from ..options import Options
from ..transforms.widen import restore_interface, retype
from .plan import Decision, Plan
from .slots import ANY_INPUT


def rewrite(model: ir.Model, plan: Plan) -> None:
    _Rewriter(model, plan).run()
    restore_interface(model)
    sweep(model)


class _Rewriter:
    def __init__(self, model: ir.Model, plan: Plan) -> None:
        self.model, self.plan, self.editor, self.low = model, plan, Editor(model), plan.options.low
        self.builder = Builder(self.editor)
        self.lowered: set[ir.Value] = set()
        self.copies: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}
        self.stored: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        graph, low_io = self.model.graph, set(self.plan.low_io)
        for value in graph.inputs:
            if value.name in low_io:
                self._retype(value)
        for node, decision in [(node, self.plan.decisions[key(node)]) for node in walk(graph)]:
            self._rewrite(node, decision)
        self._return(graph, [value.name in low_io for value in graph.outputs])
        for old, new in self.stored.items():
            if not old.uses() and not old.is_graph_output():
                del graph.initializers[str(old.name)]
                new.name = old.name

    def _retype(self, value: ir.Value) -> None:
        retype(value, self.low)
        self.lowered.add(value)

    def _rewrite(self, node: ir.Node, decision: Decision) -> None:
        for index, value in enumerate(node.inputs):
            is_free = op(node) in ANY_INPUT  # It reads any type, and only a weight is stored otherwise for it.
            if value is None or (is_free and not (decision.is_low and weight(value) is not None)):
                continue
            if (typed := self._as(value, is_free or index in decision.low_inputs)) is not value:
                node.replace_input_with(index, typed)
        for body in bodies(node):
            self._return(body, [index in decision.low_outputs for index in range(len(body.outputs))])
        for index in decision.low_outputs:
            self._retype(node.outputs[index])
        if op(node) == "ConstantOfShape" and decision.is_low:
            fill = attribute(node, "value", ir.tensor(np.zeros(1, np.float32))).numpy()
            fill = cut_fill(fill, self.plan.mask_limits.get(key(node)))
            node.attributes.add(ir.AttrTensor("value", ir.tensor(fill.astype(self.low.numpy()))))
        if op(node) == "DequantizeLinear" and decision.is_low and attribute(node, "output_dtype"):
            node.attributes.add(ir.AttrInt64("output_dtype", self.low))
        if op(node) == "Cast":
            self._settle_cast(node)

    def _settle_cast(self, node: ir.Node) -> None:
        """One of the model's own Casts makes the type that was planned, and goes if that leaves it nothing to do."""
        source, result = operands(node)[0], node.outputs[0]
        if result in self.lowered:
            node.attributes.add(ir.AttrInt64("to", self.low))
        if source.dtype == self.low and result.dtype == FLOAT:
            self.copies[result, self.low] = source
            if node.graph is source.graph:
                self.copies.setdefault((source, FLOAT), result)
        elif source.dtype == result.dtype == self.low and (source in self.lowered or result in self.lowered):
            node.op_type = "Identity"
            node.attributes.clear()
            if not result.is_graph_output() and source in self.lowered and result in self.lowered:
                result.replace_all_uses_with(source)

    def _as(self, value: ir.Value, low: bool) -> ir.Value:
        """A value that was float32, in the type that a reader wants. Any other value, as it is."""
        dtype = self.low if low else FLOAT
        if value.dtype == dtype or not (value in self.lowered or is_tensor(value, FLOAT)):
            return value
        if (value, dtype) not in self.copies:
            limit = self.plan.mask_limits.get(str(value.name)) if low else None
            if weight(value) is not None and (limit is not None or not self.plan.options.keep_fp32_weights):
                copy = self.stored[value] = store_low(value, self.plan.options, limit, self.editor)
            else:
                copy = self._cast(value if limit is None else self._clip(value, limit), dtype)
            self.copies[value, dtype] = copy
        return self.copies[value, dtype]

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        suffix = "fp32" if dtype == FLOAT else self.plan.options.dtype
        return self.builder.after(value).add("Cast", value, name=f"{value.name}_{suffix}", shape=value.shape, to=dtype)

    def _clip(self, value: ir.Value, limit: float) -> ir.Value:
        builder = self.builder.after(value)
        return builder.add("Clip", value, name=f"{value.name}_cut", shape=value.shape, min=-limit, max=limit)

    def _return(self, graph: ir.Graph, lows: list[bool]) -> None:
        """Give a graph's outputs their types. Each keeps its name."""
        returned: dict[ir.Value, ir.Value] = {}
        for index, (value, low) in enumerate(zip(list(graph.outputs), lows, strict=True)):
            if value not in returned:
                returned[value] = self._as_output(graph, value, low)
            graph.outputs[index] = returned[value]

    def _as_output(self, graph: ir.Graph, value: ir.Value, low: bool) -> ir.Value:
        if (typed := self._as(value, low)) is value:
            return value
        if typed.producer() is None or typed.graph is not graph or typed.is_graph_output():
            typed = self.builder.at_end(graph).add("Identity", typed, name=f"{value.name}_returned")
        typed.shape, typed.doc_string = value.shape, value.doc_string
        typed.metadata_props.update(value.metadata_props)
        name, value.name = value.name, self.editor.name(f"{value.name}_{'fp32' if low else self.plan.options.dtype}")
        typed.name = name
        return typed


def cut_fill(contents: np.ndarray, limit: float | None) -> np.ndarray:
    """Cut a mask's finite fill to the limit."""
    return contents if limit is None else np.where(np.isinf(contents), contents, np.clip(contents, -limit, limit))


def store_low(value: ir.Value, options: Options, limit: float | None, editor: Editor) -> ir.Value:
    name = f"{value.name}_{options.dtype}"
    return editor.derive(lambda contents: cut_fill(contents, limit), [value], name, dtype=options.low)
