"""Running attention without the offsets that a conversion gives it.

They only keep it from cuDNN, which builds a plan for each new size (see `transforms/fuse/attention/kernels.py`), and
they cost a launch in each layer. A Session can ask for the same kernel by a provider option instead.
"""

import onnx_ir as ir

from ..analysis.attention import has_row_offsets
from ..graph.edit import sweep
from ..graph.metadata import ATTENTION_KERNELS, marked_target
from ..graph.nodes import op, operand, walk
from ..ops import BIAS_INPUT, OFFSETS_INPUT
from ..ops.attention import ATTENTION
from ..runtime import traits
from ..targets import Provider

KERNEL_OPTION, KERNEL = "sdpa_kernel", ATTENTION_KERNELS["memory-efficient"]
WITHOUT_CUDNN = (KERNEL, ATTENTION_KERNELS["flash"])
# The model is copied to leave them out. A larger one spends its time on arithmetic, and would gain little.
LARGEST_COPY = 256 << 20


def can_replace_offsets(model: ir.Model, provider: Provider) -> bool:
    """Whether the option changes no node's kernel. It holds for all the attention of a session."""
    target = marked_target(model)
    if not provider.has_graphs or target is None or target.provider != provider:
        return False
    nodes = [node for node in traits.all_nodes(model) if node.op_type.endswith("Attention")]
    others = [node for node in nodes if not has_row_offsets(node)]
    return len(others) < len(nodes) and all(
        op(node) == ATTENTION and operand(node, BIAS_INPUT[ATTENTION]) is not None for node in others
    )


def without_offsets(model: ir.Model) -> ir.Model:
    model.graph.sort()
    model = model.clone()
    for node in filter(has_row_offsets, walk(model.graph)):
        node.replace_input_with(OFFSETS_INPUT[op(node)], None)
    sweep(model)
    return model
