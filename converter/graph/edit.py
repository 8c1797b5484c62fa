"""Changing a model: unique names, lazy weights, and replacing results. `Builder` adds the nodes."""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from .nodes import bodies, graphs_in, values_of, walk

Shape = ir.Shape | Sequence[int] | None
T = TypeVar("T")
_CHUNK = 1 << 18
_MOST_THREADS = 8


class Editor:
    """Edits one model. Make one per pass: it reads every name in the model once."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 0)
        self._taken = {each.name for each in values_of(*graphs_in(model.graph))} | {
            node.name for node in walk(model.graph)
        }
        self._repeats: Counter[str] = Counter()
        self.drafted: dict[ir.Node, None] = {}

    @contextmanager
    def draft(self) -> Iterator[Collection[ir.Node]]:
        """Yields the nodes that builders make from now on. If the block raises, they are taken out again."""
        self.drafted, imports = {}, dict(self.model.opset_imports)
        try:
            yield self.drafted
        except Exception:
            for node in reversed(self.drafted):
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

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Let the result of a new node take over an old result's readers, name, type and shape."""
        name = old.name
        old.name = self.name(f"{name}_replaced")
        new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
        new.metadata_props.update(old.metadata_props)
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def sweep(model: ir.Model) -> None:
    """Remove the nodes and initializers that nothing reads."""
    for node in reversed(list(walk(model.graph))):
        if node.graph is not None and not any(value.uses() or value.is_graph_output() for value in node.outputs):
            for inner in (each for body in bodies(node) for each in walk(body)):
                inner.resize_inputs(0)
            node.graph.remove(node, safe=True)
    for graph in graphs_in(model.graph):
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


def in_chunks(work: Callable[[slice], T], size: int) -> list[T]:
    """Work through a large array in pieces that fit the cache, on several cores."""
    chunks = [slice(start, start + _CHUNK) for start in range(0, size, _CHUNK)]
    if len(chunks) < 2:
        return list(map(work, chunks))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        return list(pool.map(work, chunks))


def rms(contents: np.ndarray) -> float:
    flat = contents.astype(np.float64, copy=False).reshape(-1)
    return math.sqrt(float(np.einsum("i,i", flat, flat)) / max(flat.size, 1))


def as_type(contents: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous array of that type. Rounding to 16 bits is the slowest part of writing a model."""
    if contents.dtype == dtype or not contents.flags.c_contiguous:
        return np.asarray(contents, dtype, order="C")
    result = np.empty(contents.shape, dtype)
    source, target = contents.reshape(-1), result.reshape(-1)
    in_chunks(lambda chunk: np.copyto(target[chunk], source[chunk], casting="unsafe"), contents.size)
    return result
