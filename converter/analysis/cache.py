"""Computing an analysis once for a model, and again only when its graph has changed."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import onnx_ir as ir

from ..graph.nodes import graphs_in, walk

T = TypeVar("T")


def cached(analysis: Callable[[ir.Model], T]) -> Callable[[ir.Model], T]:
    """The result is kept with the model, and not with its clones. Callers share it, so none may change it."""

    @wraps(analysis)
    def lookup(model: ir.Model) -> T:
        state = _state(model)
        if model.meta.get("analysed") != state:
            model.meta["analysed"], model.meta["analyses"] = state, {}
        known = model.meta["analyses"]
        if analysis not in known:
            known[analysis] = analysis(model)
        return known[analysis]

    return lookup


def _state(model: ir.Model) -> list[Any]:
    """All that an analysis can read. Comparing it is far cheaper than any of them, and no edit can forget to do it."""
    state: list[Any] = [*model.opset_imports.items()]
    values = [
        value
        for graph in graphs_in(model.graph)
        for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs)
    ]
    for node in walk(model.graph):
        state += (node, node.op_type, *node.inputs, *node.attributes.data.values())
        values += node.outputs
    for value in values:
        state += (value, value.name, value.type, value.shape, value.const_value)
    return state
