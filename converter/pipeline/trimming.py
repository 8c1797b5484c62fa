"""The trim stage: a small model launches no more than its original, but for the Casts of its inputs and outputs.

One that is too small to gain is converted all the same, since its user expects that. But where fp32 nodes in its middle
take Casts that no fusion makes up for, it goes back to fp32 early and for good. Only the finished model shows what the
fusions save. A model of dynamic sizes is left as it is, since it may be served at a size at which those layers gain.
"""

from collections import Counter

import onnx_ir as ir

from ..graph.nodes import FLOAT, is_low, key, op, operands, origins, walk, weight
from ..ops import RESHAPES
from ..precision.cost import FEWER_LAUNCHES
from ..precision.plan import REPAIRED
from ..precision.selection import float_interface
from ..precision.slots import ROUNDS_INSIDE
from .checking import check
from .driver import variant
from .job import Job


def trim(job: Job) -> None:
    is_weighed = not (job.options.lists_only or job.options.weights_only or job.target.fuses_casts)
    if not is_weighed or job.stored is not None or job.verdict.status != "passed":
        return
    if not all(value.shape is not None and value.shape.is_static() for value in job.original.graph.inputs):
        return
    decisions = {node: job.plan.decisions[key(node)] for node in job.planner.nodes}
    # With their Casts, such nodes stand in for a 16-bit kernel that is fp32 inside. The layers around them stay.
    if any(each.rule in (ROUNDS_INSIDE, REPAIRED.rule) for each in decisions.values()):
        return
    most_casts = len(float_interface(job.original)) + _launches_saved(job)
    fused = {name for each in job.fusions.outcomes if each.op for name in each.nodes}
    kept = {node for node in decisions if not fused.isdisjoint(origins(node))}
    if not (end := job.planner.payoff.costly_end(decisions, most_casts, kept)):
        return
    trial = variant(job, constraints=job.constraints.holding(end, FEWER_LAUNCHES))
    if _kernels(trial.model).total() < _kernels(job.model).total():
        check(trial)
        if trial.verdict.status == "passed":
            job.adopt(trial)


def _launches_saved(job: Job) -> int:
    """Leaving the Casts aside. The runtime's own fusions of the original are not known, so it errs on the high side."""
    before, after = _kernels(job.original), _kernels(job.model)
    del before["Cast"], after["Cast"]
    divisions = (before - after)["ReduceMean"]  # A mean is a sum and a division.
    return max(before.total() + divisions - after.total(), 0)


def _kernels(model: ir.Model) -> Counter[str]:
    """The nodes that compute floats in each run, by op."""

    def computes(node: ir.Node) -> bool:
        makes_floats = any(value.dtype == FLOAT or is_low(value) for value in node.outputs)
        return makes_floats and any(weight(value) is None for value in operands(node))

    return Counter(op(node) for node in walk(model.graph) if computes(node) and op(node) not in RESHAPES)
