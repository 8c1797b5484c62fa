"""The nodes that a compiling provider leaves to the CPU. A few of them can cost it the whole model."""

from collections import Counter

import onnx_ir as ir

from ..analysis.flow import downstream
from ..graph.nodes import bodies, op, operand, operands, opset_of, weight
from ..ops import RANDOM
from ..targets import Target


def refused_nodes(model: ir.Model, target: Target) -> list[ir.Node]:
    """Of the main graph: such a provider takes an If or a Loop without looking into it."""
    fed = [value for value in model.graph.inputs if not value.is_initializer()]
    varying = {*fed, *(value for node in downstream(fed, lambda _: True) for value in node.outputs)}
    # The runtime computes these when it loads the model.
    folded: set[ir.Value] = set()
    for node in model.graph:
        is_pure = not (op(node) in RANDOM or any(bodies(node)))
        if is_pure and all(value in folded or weight(value) for value in operands(node)):
            folded.update(node.outputs)

    def is_refused(node: ir.Node) -> bool:
        return (
            not target.kernels.has_kernel(op(node), opset_of(node, model), {})
            or target.refuses_form(op(node), node)
            or any(operand(node, index) in varying for index in target.shape_inputs.get(op(node), ()))
        )

    return [node for node in model.graph if folded.isdisjoint(node.outputs) and is_refused(node)]


def cpu_notice(model: ir.Model, target: Target) -> str | None:
    if target.most_refused is None or not (nodes := refused_nodes(model, target)):
        return None
    ops = ", ".join(f"{count} {name}" for name, count in Counter(map(op, nodes)).most_common())
    if len(nodes) > target.most_refused:
        outcome = f"With more than {target.most_refused} such nodes it takes none, so the whole model runs on the CPU"
    else:
        outcome = "Those run on the CPU, and the provider may then leave the rest of the model there too"
    return f"{target.name} does not take {ops}. {outcome}."
