"""A loop that runs until its steps are small may never get there in 16 bits. No sample can show that it always does."""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import sources, upstream
from ...graph.nodes import attribute, op, scalar, walk

_NO_LIMIT = 2**31 - 1  # Exporters write a while loop with the largest count.


def convergence(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    for loop in (node for node in walk(model.graph) if op(node) == "Loop"):
        if loop.inputs[0] is not None and (scalar(loop.inputs[0]) or 0) < _NO_LIMIT:
            continue
        body = attribute(loop, "body")
        inside = set(walk(body))
        # A loop that ends on a chosen token compares no floats.
        passable = {node for node in inside if op(node) not in ("ArgMax", "ArgMin", "Multinomial", "TopK")}
        tests = upstream(body.outputs[:1], passable.__contains__, sources)
        if any(value.dtype == ir.DataType.FLOAT for node in tests for value in sources(node)):
            for node in upstream(body.outputs[: len(body.inputs) - 1], inside.__contains__, sources):
                yield node, "decides when a loop ends, which rounding could put off for ever"
