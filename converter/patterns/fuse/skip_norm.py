"""A residual Add, the bias before it and the norm after it, as one kernel."""

import onnx_ir as ir

from ...graph.nodes import FLOAT, attribute, key, op, operand, weight
from ...graph.shapes import Dims
from .linear import split_bias
from .rewriter import Fusion, NearMiss, Rewriter, inputs, is_vector, made, missed, only_reader, producer, source

OPS = {
    "LayerNormalization": "com.microsoft.SkipLayerNormalization",
    "RMSNormalization": "com.microsoft.SkipSimplifiedLayerNormalization",
}
KIND = "residual and norm"


def fuse_skip_norm(norm: ir.Node, rewriter: Rewriter) -> Fusion | None:
    name = OPS.get(op(norm))
    if (
        name is None
        or not rewriter.has(name)
        or not (rewriter.dtype == FLOAT or rewriter.target.computes_in_fp32(name))
    ):
        return None
    cast = source(norm.inputs[0], norm, "Cast")
    add = source((cast or norm).inputs[0], norm, "Add")
    if add is None or any(weight(value) is not None for value in add.inputs):
        return None
    anchor = key(norm)
    try:
        rewriter.require_type([add, norm, *([cast] if cast else [])])
        return made(KIND, anchor, name, _rewrite(name, add, norm, rewriter))
    except NearMiss as miss:
        return missed(KIND, norm, miss)


def _rewrite(name: str, add: ir.Node, norm: ir.Node, rewriter: Rewriter) -> list[ir.Node]:
    total, parameters = add.outputs[0], inputs(norm)[1:]
    dims = rewriter.dims(total)
    if (
        not dims
        or attribute(norm, "axis", -1) not in (-1, len(dims) - 1)
        or any(each.uses() or each.is_graph_output() for each in norm.outputs[1:])
    ):
        raise NearMiss("the norm runs over several axes, or returns its statistics")
    if not all(is_vector(value, dims[-1]) and value.dtype == rewriter.dtype for value in parameters):
        raise NearMiss("the norm's scale and bias are not constant vectors of its type")
    if len(dims) not in (2, 3):
        raise NearMiss("the kernel takes two or three axes")
    # The kernel repeats the skip along the batch, and broadcasts nothing else.
    orders = [
        (data, skip)
        for data, skip in (inputs(add), inputs(add)[::-1])
        if rewriter.dims(data) == dims and _fits(rewriter.dims(skip), dims, rewriter)
    ]
    if not orders:
        raise NearMiss("the two sides of the Add cannot be shown to have one shape")
    (data, skip), bias, covers = orders[0], None, [add, norm]
    for one, other in orders:
        if only_reader(one) is add and one is not other and (split := split_bias(one, add, rewriter)) is not None:
            (data, bias), skip, covers = split, other, [producer(one), add, norm]
            break
    shift = [operand(norm, 2)] if op(norm) == "LayerNormalization" else []
    epsilon = attribute(norm, "epsilon", 1e-5)
    # It goes where the Add is, since others may read the sum before the norm does.
    result = rewriter.fused(add, name, [data, skip, parameters[0], *shift, bias], dims, covers, epsilon=epsilon)
    if only_reader(total) is not norm or len(total.uses()) > 1:
        node = producer(result)
        node.resize_outputs(4)
        node.outputs[1].name = node.outputs[2].name = ""
        rewriter.replace(total, node.outputs[3])
    rewriter.replace(norm.outputs[0], result)
    return covers


def _fits(skip: Dims, dims: Dims, rewriter: Rewriter) -> bool:
    skip = tuple(map(rewriter.shapes.unknowns.unclipped, skip))
    return skip == dims or (len(dims) == 3 and skip in ((1, *dims[1:]), dims[1:]))
