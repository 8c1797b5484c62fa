"""What else leads to a node's row in the page: the tensors and the ops of the nodes that it stands for."""

from typing import Any

from ..graph.nodes import key, op, stands_for, walk
from ..pipeline.job import Job


def with_lookups(job: Job, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows of `explain`, each with its `other_outputs` and `original_ops`."""
    originals, planned = ({key(node): node for node in walk(model.graph)} for model in (job.original, job.prepared))
    found = []
    for row in rows:
        own = [planned[row["output"]]] if row["output"] in planned else []
        sources = [originals[each.output] for each in stands_for(*own) if each.output in originals]
        outputs = {value.name for node in (*own, *sources) for value in node.outputs if value.name} - {row["output"]}
        found.append(row | {"other_outputs": sorted(outputs), "original_ops": sorted(set(map(op, sources)))})
    return found
