"""The target's big ops, made last and only where the whole region already has the 16-bit type."""

from collections.abc import Collection
from typing import Any, NamedTuple

import onnx_ir as ir

from ...analysis.caches import caches_of
from ...analysis.shapes import Shapes, Symbolic
from ...analysis.shapes.dims import terms, unknowns
from ...graph.edit import Editor
from ...graph.metadata import PADDING, SHARED_CACHE, SizeLimit, Term
from ...graph.nodes import op, walk
from ...targets import Target
from ..driver import Instance, NearMiss, Outcome, apply
from .activation import BiasGelu, BiasSplitGelu, HardSwish, Swish
from .adaptive_norm import AdaptiveInstanceNorm
from .attention import AttentionFusion
from .attention.kernels import suit_kernels
from .attention.narrow_masks import NarrowMask
from .attention.scores import mask_steps
from .attention.sliding_window import SlidingWindow
from .base import Fusion, FusionBuilder
from .batch_norm import BatchNormArithmetic
from .biases import BiasAdd, CancelledBias, SharedBias
from .channels_last import ChannelsLast
from .early_shapes import EarlyShape, LastShape
from .gemm import FlattenedGemm
from .group_norm import GroupNorm, SkipGroupNorm
from .head_order import HeadOrder
from .horizontal import HorizontalFusion
from .host_sizes import GatheredRange, HostSizes
from .inverse_root import InverseRoot
from .packed_weights import PackedWeights
from .padding import PaddedMatrix
from .rotary import Rotary
from .shared_cache import SharedAttention, require_possible, shared_form
from .skip_norm import SkipNorm
from .sums import Fp32Sums
from .swiglu import SwiGlu
from .tied import TiedWeight

# Each pass matches what the one before it has left.
PASSES: tuple[tuple[type[Fusion[Any]], ...], ...] = (
    (EarlyShape, FlattenedGemm, Rotary, SharedBias, HardSwish, PackedWeights, TiedWeight),
    (SharedAttention,),
    (NarrowMask,),
    (AttentionFusion, GroupNorm),
    (HeadOrder, SlidingWindow),
    (CancelledBias, AdaptiveInstanceNorm, BatchNormArithmetic),
    (ChannelsLast,),
    (SkipNorm, SkipGroupNorm, BiasSplitGelu, BiasGelu, Swish, PaddedMatrix, HostSizes),
    (BiasAdd, HorizontalFusion, SwiGlu, InverseRoot),
    (LastShape, GatheredRange, Fp32Sums),
)
# SwiGLU needs ONNX Runtime 1.32, as a shared cache does anyway. Other models keep running on older releases.
_SHARED_ONLY = {SharedAttention.kind, SwiGlu.kind}


class Fusions(NamedTuple):
    outcomes: tuple[Outcome, ...] = ()
    """Those that were made, and the near misses with their reasons."""
    limits: tuple[SizeLimit, ...] = ()
    unshared: str = ""
    """Why past and present cannot be one buffer, if that was asked for."""


def kinds(target: Target) -> tuple[str, ...]:
    return (EarlyShape.kind, *target.fusions)


def fuse(
    model: ir.Model, target: Target, dtype: ir.DataType, left_out: Collection[Instance] = (), *, share: bool = False
) -> Fusions:
    """With `share`, it raises NearMiss unless the cache can be shared, and then leaves the model half done."""
    if share:
        if SharedAttention.kind not in target.fusions:
            raise NearMiss(f"the {target.name} target has no attention op that appends to a cache")
        require_possible(model, caches_of(model))
    chosen, sharing = set(kinds(target)) - (set() if share else _SHARED_ONLY), []
    softmaxes = [node for node in walk(model.graph) if op(node) == "Softmax"]
    editor, shapes = Editor(model), Shapes(model, dict(step for node in softmaxes for step in mask_steps(node)))
    outcomes = []
    for patterns in PASSES:
        if wanted := [pattern for pattern in patterns if pattern.kind in chosen]:
            builder = FusionBuilder(editor, shapes, target, dtype)
            made = [pattern(builder) for pattern in wanted]
            sharing += [each for each in made if isinstance(each, SharedAttention)]
            outcomes += apply(made, editor, shapes.nodes(), left_out)
    PADDING.set(model, [each.name for each in suit_kernels(FusionBuilder(editor, shapes, target, dtype))])
    for fusion in sharing:
        form = shared_form(model, fusion, outcomes)
        SHARED_CACHE.set(model, form, refuses=form.refuses)
    # A fusion that a later one took in is not reported.
    for inner, outer in ((GroupNorm, SkipGroupNorm), (Rotary, SharedAttention), (Swish, SwiGlu)):
        inside = {name for each in outcomes if each.kind == outer.kind and each.op for name in each.nodes}
        outcomes = [each for each in outcomes if each.kind != inner.kind or inside.isdisjoint(each.nodes)]
    return Fusions(tuple(outcomes), batch_limits(shapes, target))


def batch_limits(shapes: Shapes, target: Target) -> tuple[SizeLimit, ...]:
    found: dict[SizeLimit, None] = {}
    for node in shapes.nodes():
        for limit in target.limits_of(op(node), node):
            if (dims := shapes[node.outputs[0]]) and isinstance(dims[0], Symbolic):
                found[SizeLimit(limit.most, _by_input_axes(dims[0], shapes), limit.below_sm)] = None
    return tuple(found)


def _by_input_axes(dim: Symbolic, shapes: Shapes) -> tuple[Term, ...]:
    if not shapes.input_axes.keys() >= set(unknowns(dim)):
        return ()
    return tuple((factor, tuple(shapes.input_axes[each] for each in numbers)) for numbers, factor in terms(dim))
