"""What the report says of a model that was 16-bit already, and of one whose weights alone are."""

from collections.abc import Iterator
from typing import Any

from ..graph.nodes import FLOAT, graphs_in, is_low, size, values_of
from ..pipeline.job import Job
from ..precision.weights_only import low_weights
from ..spelling import listed
from ..transforms.widen import WAS_16_BIT, WIDE_INTERFACE


def weights_only_summary(job: Job) -> dict[str, Any]:
    """The fields of the summary that differ for such a conversion."""
    if not job.options.weights_only or not job.plan.decisions:
        return {}
    low = low_weights(job.prepared, job.plan)
    every = (value for value in job.prepared.graph.initializers.values() if value.dtype == FLOAT)
    return {
        "heavy_ops": {"low": 0, "total": len(job.plan.heavy)},
        "arithmetic_share": 0.0,
        "rescaled": sum(bool(job.constants.exponents(value.const_value)) for value in low if value.const_value),
        "weights_share": sum(size(value) or 0 for value in low) / max(sum(size(value) or 0 for value in every), 1),
    }


def on_16_bit_input(job: Job) -> Iterator[str]:
    graph = job.original.graph
    if WAS_16_BIT.of(graph):
        yield "The model was 16-bit already. Its original, here and in the check, is the same model computed in fp32."
    if any(map(is_low, values_of(*graphs_in(job.original.graph)))):
        yield "Part of the model was 16-bit already, and was left as it is."
    if names := [name for name in WIDE_INTERFACE.of(job.prepared.graph) if name not in job.plan.low_io]:
        yield f"These inputs and outputs were 16-bit and are now fp32, since they may not fit fp16: {listed(names)}."
