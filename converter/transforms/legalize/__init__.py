"""Exact fp32 rewrites of what a target lacks or gets wrong, made before the plan so that it sees the ops that run."""

import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.edit import Editor
from ...targets import Target
from ..driver import Context, apply
from .decompose import MissingOp
from .forms import InfiniteTriangle, LateNanGuard, NanGuard, SkippedAxes
from .means import ChannelMean, PooledMean

LEGALIZATIONS = {
    pattern.kind: pattern
    for pattern in (NanGuard, LateNanGuard, InfiniteTriangle, SkippedAxes, MissingOp, PooledMean, ChannelMean)
}


def legalize(model: ir.Model, target: Target) -> None:
    for kind in target.legalizations:
        apply([LEGALIZATIONS[kind](Context(Builder(Editor(model)), target))])
