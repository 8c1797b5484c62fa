"""Adding to a graph and replacing parts of it, with unique names and lazy weights."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from .chunks import as_type
from .nodes import FLOAT, bodies, op, operands, producer, stands_for, walk
from .notes import ORIGINS

Shape = ir.Shape | Sequence[int] | None


class Editor:
    """Edits one model. Make one per pass: it reads every name in the model once."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 0)
        self._taken: set[str | None] = set()
        self._repeats: Counter[str] = Counter()
        self._drafted: dict[ir.Node, None] = {}
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update([node.name], (value.name for value in node.outputs))

    @contextmanager
    def draft(self) -> Iterator[Container[ir.Node | None]]:
        """Yields the nodes that `add` makes from now on. If the block raises, they are taken out again."""
        self._drafted, imports = {}, dict(self.model.opset_imports)
        try:
            yield self._drafted
        except Exception:
            for node in reversed(self._drafted):
                assert node.graph is not None
                node.graph.remove(node, safe=True)
            for domain in self.model.opset_imports.keys() - imports.keys():
                del self.model.opset_imports[domain]
            raise

    def name(self, wish: str) -> str:
        """A name that no value or node has yet."""
        name = wish
        while name in self._taken:
            self._repeats[wish] += 1
            name = f"{wish}_{self._repeats[wish]}"
        self._taken.add(name)
        return name

    def constant(self, contents: np.ndarray | ir.TensorProtocol, name: str) -> ir.Value:
        """A new initializer, in the main graph so that every body sees it."""
        tensor = ir.tensor(np.asarray(contents)) if isinstance(contents, np.ndarray | np.generic) else contents
        value = ir.val(self.name(name), tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def integers(self, numbers: int | Sequence[int], name: str = "ints") -> ir.Value:
        return self.constant(np.array(numbers, np.int64), name)

    def axes(self, op: str, axes: Sequence[int]) -> tuple[list[ir.Value], dict[str, Any]]:
        """A reduction's axes, as further inputs and as attributes: the opset decides which."""
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return [self.integers(axes, "axes")], {}
        return [], {"axes": list(axes)}

    def reduce(self, before: ir.Node, op: str, value: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        inputs, given = self.axes(op, axes)
        return self.add(before, op, value, *inputs, **given, **attributes)

    def derive(
        self,
        function: Callable[..., np.ndarray],
        sources: Sequence[ir.Value],
        name: str,
        *,
        shape: Shape = None,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """A constant computed from others each time it is read, so that no weight stays in memory.

        `function` gets the sources' arrays. The shape and the type default to those of the first source.
        """
        tensors = [value.const_value for value in sources if value.const_value is not None]
        result_type = dtype or tensors[0].dtype

        def compute() -> ir.TensorProtocol:
            result = function(*(tensor.numpy() for tensor in tensors))
            return ir.Tensor(as_type(np.asarray(result), result_type.numpy()), result_type)

        result_shape = ir.Shape(tensors[0].shape.numpy() if shape is None else shape)
        return self.constant(ir.LazyTensor(compute, result_type, result_shape), name)

    def node(
        self, op: str, inputs: Sequence[ir.Value | None], *, name: str, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        """A new node that is in no graph yet. `op` may have a domain, as in `com.microsoft.Gelu`."""
        domain, _, op_type = op.rpartition(".")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        values = [ir.Value(name=self.name(name)) for _ in range(outputs)]
        return ir.node(op_type, inputs, attributes, domain=domain, outputs=values, name=self.name(f"{name}_node"))

    def add(
        self,
        before: ir.Node,
        op: str,
        *inputs: ir.Value | None,
        name: str | None = None,
        dtype: ir.DataType | None = None,
        shape: Shape = None,
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Value:
        """Put a node in front of `before`, and return its first result, whose type defaults to its first input's."""
        name = name or f"{before.outputs[0].name}_{op.rpartition('.')[2]}"
        node = self.node(op, inputs, name=name, outputs=outputs, **attributes)
        ORIGINS.set(node, stands_for(before))
        self._drafted[node] = None
        before.prepend(node)
        result = node.outputs[0]
        dtype = dtype or operands(node)[0].dtype
        result.type = ir.TensorType(dtype) if dtype else None
        result.shape = None if shape is None else ir.Shape(shape)
        return result

    def copy(self, node: ir.Node, *inputs: ir.Value | None, **changed: Any) -> ir.Value:
        """A one-output node again, with other inputs or attributes, to take the place of the first."""
        settings: dict[str, Any] = {**node.attributes, **changed}
        result = self.add(node, op(node), *inputs, dtype=node.outputs[0].dtype, **settings)
        twin = producer(result)
        twin.name, twin.doc_string = node.name, node.doc_string
        twin.meta.update(node.meta)
        twin.metadata_props.update(node.metadata_props)
        return result

    def widened(self, node: ir.Node) -> ir.Value:
        """A one-output node again, in fp32 between Casts, to take the place of the 16-bit one."""
        low = node.outputs[0].dtype
        casts = {
            value: self.add(node, "Cast", value, dtype=FLOAT, shape=value.shape, to=FLOAT)
            for value in dict.fromkeys(operands(node))
            if value.dtype == low
        }
        wide = self.copy(node, *(value and casts.get(value, value) for value in node.inputs))
        wide.type, wide.shape = ir.TensorType(FLOAT), node.outputs[0].shape
        return self.add(node, "Cast", wide, dtype=low, to=low)

    def replace(self, old: ir.Value, new: ir.Value, covers: Iterable[ir.Node] = ()) -> None:
        """Let the result of a new node take over an old result's readers, name, type and shape.

        `covers` are the nodes that the new one stands for. They stay in the graph until `sweep`.
        """
        name, maker = old.name, new.producer()
        old.name = self.name(f"{name}_replaced")
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if maker is not None and (covered := stands_for(*covers)):
            ORIGINS.set(maker, covered)


def sweep(model: ir.Model) -> None:
    """Remove the nodes and initializers that nothing reads."""
    for node in reversed(list(walk(model.graph))):
        if node.graph is not None and not any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in (each for body in bodies(node) for each in walk(body)):
                inner.resize_inputs(0)
            node.graph.remove(node, safe=True)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]
