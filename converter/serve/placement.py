"""Whether a GPU provider that has started also took the model's work."""

from collections import Counter
from typing import Any

import onnx_ir as ir

from ..graph.metadata import marked_target
from ..ops import HEAVY
from ..targets import TARGETS, Provider

# The runtime reports the ops that are left after its own fusions, without their domains.
_HEAVY = {name.rpartition(".")[2] for name in HEAVY} | {"FusedConv", "FusedGemm"}


def idle_provider(session: Any, provider: Provider, model: ir.Model) -> str | None:
    """A message, if every heavy op is on the CPU. Releases before 1.24 do not tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    try:
        parts = session.get_provider_graph_assignment_info()
    except Exception:  # The caller's own SessionOptions did not ask for the record.
        return None
    left: Counter[str] = Counter()
    for part in parts:
        ops = [node.op_type for node in part.get_nodes() if node.op_type in _HEAVY]
        if ops and part.ep_name == provider.full_name:
            return None
        left.update(ops)
    if not left:
        return None
    counts = ", ".join(f"{count} {name}" for name, count in left.most_common())
    untried = [each for each in TARGETS.values() if each.provider == provider and each is not marked_target(model)]
    remedies = [f"convert the original with --target {each.name}" for each in untried if each.legalizations]
    remedy = ", or ".join([*remedies, "export it with ops that the provider takes", "choose the cpu provider"])
    where = provider.leaves_to or "the CPU"
    return f"{provider.full_name} took none of the model's heavy ops ({counts}), which would run on {where}: {remedy}"
