"""Rewrites that are exact in fp32 and come before the plan, so that it sees a norm or a GELU as one node."""

from collections.abc import Container
from functools import cache

import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.edit import Editor
from ...targets import Target
from ..driver import Context, apply
from .affine import AffineAfterLayer, AffineBeforeLayer, NormScaleIntoLayer
from .base import Guarded
from .batch_norm import BatchNormIntoLayer, BatchNormStatistics
from .centred_image import CentredImage
from .centred_logits import CentredLogits
from .divisor import GuardedDivision
from .gelu import Gelu
from .hard_sigmoid import HardSigmoid
from .mish import Mish
from .norm import AnyNorm, Norm
from .reductions import RootOfSquares, SumOverCount
from .snake import SnakeCosine, SnakeSquare
from .unit_length import UnitLength

# Of two in one phase that match a node, the earlier has it.
PATTERNS = (
    *(SumOverCount, UnitLength, AnyNorm, Norm, Gelu, Mish, SnakeSquare, SnakeCosine, HardSigmoid),
    *(AffineAfterLayer, BatchNormIntoLayer, BatchNormStatistics, AffineBeforeLayer, NormScaleIntoLayer),
    *(RootOfSquares, GuardedDivision, CentredImage, CentredLogits),
)


def canonicalize(
    model: ir.Model,
    target: Target,
    scaled: Container[str] = (),
    held: Container[str] = (),
    guarded: Guarded = frozenset,
) -> None:
    """`scaled` are the tensors that a plan scales, which must remain, and `held` the nodes that it keeps in fp32."""
    editor, guarded = Editor(model), cache(guarded)
    chosen = [each for each in PATTERNS if not each.is_optional or each.kind in target.canonicalizations]
    for phase in sorted({each.phase for each in chosen}):
        context = Context(Builder(editor), target)
        apply([each(context, scaled, held, guarded) for each in chosen if each.phase == phase])
