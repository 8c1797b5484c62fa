"""The last rewrites, without which a runtime would not load the model, or would not use its best kernels."""

import onnx_ir as ir

from ...graph.metadata import TARGET
from ...graph.nodes import COMPOSITE_DOMAIN, walk
from ...ops.base import Decomposer
from ...ops.composites import LOWERINGS, lower
from ...targets import Target
from ..driver import Pattern, apply_in_turn
from ..normalise import denormalise
from .attributes import ATTRIBUTE_STEPS
from .casts import NormBarrier, RecurrenceBarrier
from .centred_norms import CentredNorms
from .constant_work import ConstantWork
from .conv_channels import ConvChannels
from .factors import FactorBarrier
from .gate_sizes import GATE_SIZES, name_gate_sizes
from .gemm_rows import GemmRows
from .kernel_barriers import KernelBarrier
from .norm_epsilons import DefaultEpsilon, OneEpsilon
from .norm_rows import NormRows
from .odd_gelu import OddGelu
from .size_guards import guard_sizes
from .size_names import separate_size_names
from .skip_norms import RmsNormKernel
from .sums import Fp32Sums
from .transposed_batches import TransposeBarrier


class LowerComposites(Pattern):
    kind, roots = "composite", tuple(LOWERINGS)

    def rewrite(self, node: ir.Node) -> ir.Value | None:
        return lower(Decomposer(self.editor, node, self.target.kernels)) if node.domain == COMPOSITE_DOMAIN else None


# In the order in which they run.
STEPS = (
    *(NormRows, CentredNorms, DefaultEpsilon, OneEpsilon, RmsNormKernel, OddGelu, KernelBarrier, LowerComposites),
    *(ConstantWork, GemmRows, ConvChannels, FactorBarrier, NormBarrier),
    *(TransposeBarrier, Fp32Sums, RecurrenceBarrier),
)
_ALWAYS = (LowerComposites, NormBarrier, TransposeBarrier)  # Any target's result may be run on the CPU provider.


def finalize(model: ir.Model, target: Target) -> None:
    apply_in_turn((each for each in STEPS if each in _ALWAYS or each.kind in target.steps), model, target)
    for step in (step for kind, step in ATTRIBUTE_STEPS.items() if kind in target.steps):
        for node in walk(model.graph):
            step(node)
    separate_size_names(model)
    if GATE_SIZES in target.steps:
        name_gate_sizes(model)
    guard_sizes(model)
    denormalise(model)
    TARGET.set(model, target.name)  # The emulation reads it.
