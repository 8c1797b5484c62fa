"""The last rewrites, without which a runtime would not load the model, or would not use its best kernels."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from ...graph.edit import Editor
from ...targets import Target
from ..driver import Pattern, apply
from ..normalise import denormalise
from .barrier import NormBarrier
from .cast_order import CastOrder
from .composites import Units
from .constant_work import ConstantWork
from .inside import Fp32Inside
from .norm_rows import NormRows
from .recurrence import RecurrenceBarrier

STEPS: dict[str, Callable[[Editor], Pattern[Any]]] = {
    pattern.kind: pattern for pattern in (NormRows, ConstantWork, NormBarrier, CastOrder, Fp32Inside, RecurrenceBarrier)
}
_ON_UNITS = (NormRows.kind,)  # These come before the units are written out.


def finalize(model: ir.Model, target: Target) -> None:
    editor = Editor(model)
    early = [STEPS[kind](editor) for kind in target.steps if kind in _ON_UNITS]
    late = [STEPS[kind](editor) for kind in target.steps if kind not in _ON_UNITS]
    for pattern in (*early, Units(editor, target.kernels), *late):
        apply([pattern], editor)
    denormalise(model)
