"""Exact fp32 rewrites of what a target lacks or gets wrong, made before the plan so that it sees the ops that run."""

import onnx_ir as ir

from ...graph.edit import Editor
from ...targets import Target
from ..driver import apply
from .channel_mean import ChannelMean
from .forms import InfiniteTriangle, SkippedAxes
from .missing_ops import MissingOp
from .nan_guard import LateNanGuard, NanGuard
from .pooled_mean import PooledMean

LEGALIZATIONS = {
    pattern.kind: pattern
    for pattern in (NanGuard, LateNanGuard, InfiniteTriangle, SkippedAxes, MissingOp, PooledMean, ChannelMean)
}


def legalize(model: ir.Model, target: Target) -> None:
    for kind in target.legalizations:
        editor = Editor(model)
        apply([LEGALIZATIONS[kind](editor, target.kernels)], editor)
