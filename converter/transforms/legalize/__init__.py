"""Exact fp32 rewrites of what a target lacks or gets wrong, made before the plan so that it sees the ops that run."""

import onnx_ir as ir

from ...targets import Target
from ..driver import apply_in_turn
from ..fuse.attention.empty_rows import note_fills
from .decompose import MissingOp
from .forms import EinsumInPairs, InfiniteTriangle, LateNanGuard, NanGuard, SkippedAxes
from .lowest_mask import LowestMask
from .means import ChannelMean, PooledMean

LEGALIZATIONS = {
    pattern.kind: pattern
    for pattern in (
        NanGuard,
        LateNanGuard,
        InfiniteTriangle,
        LowestMask,
        SkippedAxes,
        MissingOp,
        PooledMean,
        ChannelMean,
        EinsumInPairs,
    )
}


def legalize(model: ir.Model, target: Target) -> None:
    note_fills(model)
    apply_in_turn((LEGALIZATIONS[kind] for kind in target.legalizations), model, target)
