"""The last rewrites, without which a runtime would not load the model, or would not use its best kernels."""

import onnx_ir as ir

from ...graph.builder import Builder
from ...graph.edit import Editor
from ...graph.nodes import COMPOSITE_DOMAIN
from ...ops.base import Decomposer
from ...ops.composites import LOWERINGS, lower
from ...targets import Target
from ..driver import Context, Pattern, apply
from ..normalise import denormalise
from .casts import CastOrder, NormBarrier, RecurrenceBarrier
from .constant_work import ConstantWork
from .inside import Fp32Inside
from .norm_rows import NormRows


class LowerComposites(Pattern):
    kind, roots = "composite", tuple(LOWERINGS)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        return lower(Decomposer(self.editor, node, self.target.kernels)) if node.domain == COMPOSITE_DOMAIN else None


# In the order in which they run.
STEPS = (NormRows, LowerComposites, ConstantWork, NormBarrier, CastOrder, Fp32Inside, RecurrenceBarrier)


def finalize(model: ir.Model, target: Target) -> None:
    editor = Editor(model)
    for step in STEPS:
        if step is LowerComposites or step.kind in target.steps:
            apply([step(Context(Builder(editor), target))])
    denormalise(model)
