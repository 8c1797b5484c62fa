"""An activation as one kernel, with the bias before it."""

from itertools import permutations

import onnx_ir as ir

from ...graph.nodes import attribute, key, op, operands
from .layout import scaling
from .linear import split_bias
from .rewriter import Fusion, NearMiss, Rewriter, made, missed, only_reader, producer, source

SWISH = "com.microsoft.QuickGelu"


def fuse_bias_gelu(node: ir.Node, rewriter: Rewriter) -> Fusion | None:
    if op(node) != "Gelu":
        return None
    name = "com.microsoft.FastGelu" if attribute(node, "approximate") == "tanh" else "com.microsoft.BiasGelu"
    cast = source(node.inputs[0], node, "Cast")
    biased = operands(cast or node)[0]
    split = split_bias(biased, node, rewriter)
    if split is None or not rewriter.has(name):
        return None
    anchor, covers = key(node), [producer(biased), *([cast] if cast else []), node]
    try:
        rewriter.require_type(covers)
        if only_reader(biased) is not node:
            raise NearMiss("the sum with the bias is also read elsewhere")
    except NearMiss as miss:
        return missed("bias and GELU", node, miss)
    rewriter.replace(node.outputs[0], rewriter.fused(node, name, split, rewriter.dims(biased), covers))
    return made("bias and GELU", anchor, name, covers)


def fuse_swish(node: ir.Node, rewriter: Rewriter) -> Fusion | None:
    """`x * Sigmoid(alpha * x)`: the SiLU of a gated feed-forward, or CLIP's GELU."""
    for data, gate in permutations(operands(node)) if op(node) == "Mul" else ():
        sigmoid = source(gate, node, "Sigmoid")
        if sigmoid is None or only_reader(gate) is not node or not rewriter.has(SWISH):
            continue
        scale = None if sigmoid.inputs[0] is data else source(sigmoid.inputs[0], node, "Div", "Mul")
        origin, alpha = (scale and scaling(scale)) or (sigmoid.inputs[0], 1.0)
        dims = rewriter.shapes[data]
        if origin is not data or dims != rewriter.shapes[node.outputs[0]]:
            continue
        anchor, covers = key(node), [*([scale] if scale else []), sigmoid, node]
        try:
            rewriter.require_type(covers)
        except NearMiss as miss:
            return missed("SiLU", node, miss)
        rewriter.replace(node.outputs[0], rewriter.fused(node, SWISH, [data], dims, covers, alpha=alpha))
        return made("SiLU", anchor, SWISH, covers)
    return None
