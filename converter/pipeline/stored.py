"""A plan as it was stored, whatever its file's format: constraints on one graph, and a verdict on one result."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..check.verdict import Verdict
from ..files.layout import single_file
from ..graph.marks import unmarked
from ..options import Options
from ..precision.constraints import Constraints


@dataclass(frozen=True)
class StoredPlan:
    options: Options
    constraints: Callable[[ir.Model], Constraints]
    """For the normalised original."""
    difference: Callable[[ir.Model, ir.Model], str | None]
    """From the original and the folded model: the first way in which this is not the plan's graph."""
    verdict: Verdict
    input_digest: str
    output_digest: str = ""

    @property
    def has_own_criteria(self) -> bool:
        """Whether the verdict rests on samples or a metric that only the user has."""
        return "given" in self.verdict.measured_on or "metric" in self.verdict.errors


def digest(model: ir.Model) -> str:
    """Of the graph and the weights. The marks are left out: they hold the version, and the verdict itself."""
    hasher = hashlib.sha256()
    for piece in single_file(unmarked(model)):
        hasher.update(
            piece if isinstance(piece, bytes) else np.ascontiguousarray(piece.numpy()).reshape(-1).view(np.uint8).data
        )
    return hasher.hexdigest()
