"""The target's big ops, made last and only where the whole region already has the 16-bit type."""

from collections.abc import Collection
from typing import Any, NamedTuple

import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.limits import SizeLimit, batch_limits
from ...graph.nodes import op, walk
from ...graph.shapes import Shapes
from ...targets import Target
from ..driver import Instance, Outcome, apply
from .activation import BiasGelu, BiasSplitGelu, HardSwish, Swish
from .attention import AttentionFusion
from .attention.scores import mask_steps
from .base import Fusion, FusionBuilder
from .biases import BiasAdd, SharedBias
from .channels_last import ChannelsLast
from .early_shapes import EarlyShape, LastShape
from .gemm import FlattenedGemm
from .group_norm import GROUP_NORM, SKIP_GROUP_NORM, GroupNorm, SkipGroupNorm
from .host_sizes import HostSizes
from .packed_weights import PackedWeights
from .padding import PaddedMatrix
from .rotary import Rotary
from .siblings import SiblingLayers
from .skip_norm import SkipNorm
from .sums import Fp32Sums

# Each pass matches what the one before it has left.
PASSES: tuple[tuple[type[Fusion[Any]], ...], ...] = (
    (EarlyShape, FlattenedGemm, Rotary, SharedBias, HardSwish, PackedWeights),
    (AttentionFusion, GroupNorm),
    (ChannelsLast,),
    (SkipNorm, SkipGroupNorm, BiasSplitGelu, BiasGelu, Swish, PaddedMatrix, HostSizes),
    (BiasAdd, SiblingLayers),
    (LastShape, Fp32Sums),
)


class Fusions(NamedTuple):
    outcomes: tuple[Outcome, ...] = ()
    """Those that were made, and the near misses with their reasons."""
    limits: tuple[SizeLimit, ...] = ()


def kinds(target: Target) -> tuple[str, ...]:
    return (EarlyShape.kind, *target.fusions)


def fuse(model: ir.Model, target: Target, dtype: ir.DataType, left_out: Collection[Instance] = ()) -> Fusions:
    softmaxes = [node for node in walk(model.graph) if op(node) == "Softmax"]
    editor, shapes = Editor(model), Shapes(model, dict(step for node in softmaxes for step in mask_steps(node)))
    outcomes = []
    for patterns in PASSES:
        if wanted := [pattern for pattern in patterns if pattern.kind in kinds(target)]:
            builder = FusionBuilder(editor, shapes, target, dtype)
            outcomes += apply([pattern(builder) for pattern in wanted], editor, shapes.nodes(), left_out)
    # A GroupNorm that went on to take in its residual is one fusion.
    final = {name for each in outcomes if each.op == SKIP_GROUP_NORM for name in each.nodes}
    outcomes = [each for each in outcomes if each.op != GROUP_NORM or final.isdisjoint(each.nodes)]
    return Fusions(tuple(outcomes), batch_limits(shapes, target))
