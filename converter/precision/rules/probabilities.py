"""In 16 bits a probability rounds to 0 or 1, and its logarithm to infinity."""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import float_sources, is_plain, upstream
from ...graph.nodes import op, walk, weight


def log_of_probabilities(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    nodes = list(walk(model.graph))
    made: set[ir.Node | None] = set()
    for node in nodes:
        inputs = [
            value.producer() in made for value in float_sources(node) if value.producer() and weight(value) is None
        ]
        # A gate, as in x * Sigmoid(x), is no probability.
        if op(node) in ("Sigmoid", "Softmax") or (
            is_plain(node) and any(inputs) and (op(node) != "Mul" or all(inputs))
        ):
            made.add(node)

    def follow(node: ir.Node) -> list[ir.Value]:
        return [] if op(node) in ("Sigmoid", "Softmax") else float_sources(node)

    for node in upstream((node.outputs[0] for node in nodes if op(node) == "Log"), made.__contains__, follow):
        yield (
            node,
            "takes probabilities to a Log; the logits form (LogSoftmax, or a loss on logits) is safer and faster",
        )
