"""Folds: exact in fp32, and made before the plan, so that it sees a norm or a GELU as one node."""

from collections.abc import Container
from functools import cache

import onnx_ir as ir

from ...graph.edit import Editor
from ..driver import apply
from .affine import AffineAfterLayer, AffineBeforeLayer
from .base import Guarded, LazyShapes
from .batch_norm import BatchNormIntoLayer, BatchNormStatistics
from .divisor import GuardedDivision
from .gelu import Gelu
from .hard_sigmoid import HardSigmoid
from .norm import AnyNorm, Norm
from .snake import SnakeSquare
from .unit_length import UnitLength

FOLDS = (
    *(UnitLength, AnyNorm, Norm, Gelu, SnakeSquare, HardSigmoid),
    *(AffineAfterLayer, BatchNormIntoLayer, BatchNormStatistics, AffineBeforeLayer, GuardedDivision),
)


def canonicalize(
    model: ir.Model,
    scaled: Container[str] = (),
    held: Container[str] = (),
    guarded: Guarded = frozenset,
    optional: Container[str] = (),
) -> None:
    """`scaled` are the tensors that a plan scales, which must remain, and `held` the nodes that it keeps in fp32.

    `optional` are the kinds that the target asks for, beside those that every target gets.
    """
    editor, guarded = Editor(model), cache(guarded)
    folds = [pattern for pattern in FOLDS if not pattern.is_optional or pattern.kind in optional]
    for turn in sorted({pattern.turn for pattern in folds}):
        shapes = LazyShapes(model)
        apply([pattern(editor, scaled, held, guarded, shapes) for pattern in folds if pattern.turn == turn], editor)
