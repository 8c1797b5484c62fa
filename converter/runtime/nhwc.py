"""Whether the CUDA provider's NHWC layout, its option `prefer_nhwc`, pays for a model, and whether it is safe."""

import numpy as np
import onnx_ir as ir

from ..analysis.flow import downstream, is_plain
from ..graph.nodes import FLOAT16, attribute, op, operand, operands, rank, reduced_axes
from .traits import all_nodes, made_from, uses

# The provider transposes around these, and then pushes the Transposes on through the plain ops that follow.
_TRANSPOSED = (
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool"),
    *("GlobalMaxPool", "GridSample", "LRN", "MaxPool", "SpaceToDepth"),
)


def prefers_nhwc(model: ir.Model) -> bool:
    """Tensor cores convolve fp16 images in NHWC. A lone Conv does not repay its transposes, and bf16 Conv fails."""
    kernels = [operand(node, 1) for node in all_nodes(model) if op(node) == "Conv"]
    images = [each for each in kernels if each is not None and each.dtype == FLOAT16 and rank(each) == 4]
    return len(images) > 1 and not nhwc_obstacle(model) and not uses(model, ir.DataType.BFLOAT16)


def nhwc_obstacle(model: ir.Model) -> str:
    """Why that layout would break the model, if it would."""
    transposed = [node for node in all_nodes(model) if op(node) in _TRANSPOSED]
    # The runtime brings a kernel into that layout when it loads the model.
    kernels = [operand(node, 1) for node in transposed if op(node) in ("Conv", "ConvTranspose")]
    if any(each is not None and each.is_graph_input() for each in made_from(kernels)):
        return "a convolution's kernel is not a constant"
    following = downstream((node.outputs[0] for node in transposed), is_plain)
    return next(filter(None, map(_fault, (*transposed, *following))), "")


def _fault(node: ir.Node) -> str:
    data = operands(node)[0]
    may_be_fp16 = data.dtype in (None, FLOAT16)
    if op(node) == "BatchNormalization" and may_be_fp16 and rank(data) != 4:
        return "an fp16 BatchNormalization would take its fourth axis for the channels, and may have no image"
    if op(node) == "BatchNormalization" and attribute(node, "spatial") == 0:
        return "a BatchNormalization's parameters for each pixel would keep their old order"
    if op(node) == "Pad" and operand(node, 3) is not None:
        return "a Pad's list of axes would keep its old order"
    if op(node) in ("ReduceMean", "ReduceSum") and may_be_fp16 and _keeps_channels(node):
        return "a sum over pixels would be over the first axes, where the kernel adds in 16 bits"
    return ""


def _keeps_channels(reduction: ir.Node) -> bool:
    """Whether it takes the axis after the channels, and not them."""
    listed, count = reduced_axes(reduction), rank(reduction.inputs[0]) or 4
    axes = set() if listed is None else set(np.ravel(listed) % count)
    return 2 in axes and 1 not in axes
