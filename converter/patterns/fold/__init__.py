"""Folds: exact in fp32, and made before the plan, so that it sees a norm or a GELU as one node."""

from collections.abc import Container
from functools import cache

import onnx_ir as ir

from ...graph.edit import Editor
from ..driver import apply
from .affine import AffineAfterLayer, AffineBeforeLayer
from .base import Guarded
from .batch_norm import BatchNormIntoLayer, BatchNormStatistics
from .gelu import Gelu
from .hard_sigmoid import HardSigmoid
from .norm import Norm

FOLDS = (Norm, Gelu, HardSigmoid, AffineAfterLayer, BatchNormIntoLayer, BatchNormStatistics, AffineBeforeLayer)


def fold(model: ir.Model, scaled: Container[str] = (), held: Container[str] = (), guarded: Guarded = frozenset) -> None:
    """`scaled` are the tensors that a plan scales, which must remain, and `held` the nodes that it keeps in fp32."""
    editor, guarded = Editor(model), cache(guarded)
    for turn in sorted({pattern.turn for pattern in FOLDS}):
        apply([pattern(editor, scaled, held, guarded) for pattern in FOLDS if pattern.turn == turn], editor)
