"""The target's big ops, made last and only where the whole region already has the 16-bit type."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from amp_lists.targets import Target

from ...graph.edit import Editor, sweep
from ...graph.nodes import op, walk
from ...graph.shapes import Shapes
from ...graph.shapes.grids import Grids
from ..simplify.shape_arithmetic import earlier_shape
from .activation import fuse_bias_gelu, fuse_swish
from .attention import PACKED, fuse_attention
from .host_sizes import HostSizes
from .linear import unflatten_gemm
from .padding import pad_matrix
from .rewriter import Fusion, Rewriter
from .rotary import Rotary
from .scores import mask_steps
from .skip_norm import OPS as SKIP_NORMS
from .skip_norm import fuse_skip_norm

__all__ = ["OLDEST_RUNTIME", "Fusion", "fuse"]

# The ONNX Runtime release that an op needs, where 1.22 is too old. Before 1.27 the Skip norms compute in 16 bits.
OLDEST_RUNTIME = {"Attention": "1.23", "RotaryEmbedding": "1.23", **dict.fromkeys(SKIP_NORMS.values(), "1.27")}

Pattern = Callable[[ir.Node], Fusion | None]


def fuse(model: ir.Model, target: Target, dtype: ir.DataType) -> list[Fusion]:
    """Fuse in place. Returns the fusions that were made, and the near misses with their reasons."""
    softmaxes = [node for node in walk(model.graph) if op(node) == "Softmax"]
    editor, shapes = Editor(model), Shapes(model, dict(step for node in softmaxes for step in mask_steps(node)))
    passes: list[Callable[[Rewriter], list[Pattern]]] = [
        lambda rewriter: [partial(_prepare, rewriter=rewriter), Rotary(rewriter).fuse],
        lambda rewriter: [(grids := Grids(shapes)).learn, partial(fuse_attention, rewriter=rewriter, grids=grids)],
        lambda rewriter: [
            *(partial(each, rewriter=rewriter) for each in (fuse_skip_norm, fuse_bias_gelu, fuse_swish, pad_matrix)),
            HostSizes(rewriter).move,
        ],
    ]
    fusions = []
    for patterns_of in passes:
        patterns = patterns_of(Rewriter(editor, shapes, target, dtype))
        for node in shapes.nodes():
            fusions += [fusion for pattern in patterns if (fusion := pattern(node)) is not None]
        sweep(model)
    return fusions


def _prepare(node: ir.Node, rewriter: Rewriter) -> None:
    """Exact changes that let the patterns match."""
    if op(node) == "Shape" and not node.outputs[0].is_graph_output():
        if (earlier := earlier_shape(node, rewriter.shapes, rewriter)) is not None:
            node.outputs[0].replace_all_uses_with(earlier)
    elif op(node) == "Gemm" and all(map(rewriter.has, (PACKED, "Add", "MatMul"))):
        unflatten_gemm(node, rewriter)
