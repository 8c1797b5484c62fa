"""A residual Add, the bias before it and the norm after it, as one kernel."""

import onnx_ir as ir

from ...graph.nodes import FLOAT, attribute, key, op, operand, operands, weight
from ...graph.shapes import product
from .linear import split_bias
from .rewriter import Fusion, NearMiss, Rewriter, is_vector, made, missed, only_reader, producer, source, uncast

OPS = {
    "LayerNormalization": "com.microsoft.SkipLayerNormalization",
    "RMSNormalization": "com.microsoft.SkipSimplifiedLayerNormalization",
}
KIND = "residual and norm"


def fuse_skip_norm(norm: ir.Node, rewriter: Rewriter) -> Fusion | None:
    name = OPS.get(op(norm))
    if name is None or not rewriter.has(name):
        return None
    between = source(norm.inputs[0], norm, "Cast", "Reshape")
    add = source((between or norm).inputs[0], norm, "Add")
    if add is None or any(weight(uncast(value)) is not None for value in add.inputs):
        return None
    anchor = key(norm)
    try:
        rewriter.require_type([add, norm, *([between] if between else [])])
        if rewriter.dtype != FLOAT and not rewriter.target.computes_in_fp32(name):
            raise NearMiss("the target's kernel would sum the squares in 16 bits")
        return made(KIND, anchor, name, _rewrite(name, add, norm, rewriter))
    except NearMiss as miss:
        return missed(KIND, norm, miss)


def _rewrite(name: str, add: ir.Node, norm: ir.Node, rewriter: Rewriter) -> list[ir.Node]:
    total, (normed, scale, *shift) = add.outputs[0], operands(norm)
    dims, norm_dims = rewriter.dims(total), rewriter.dims(normed)
    if not dims or norm_dims[-1:] != dims[-1:] or attribute(norm, "axis", -1) not in (-1, len(norm_dims) - 1):
        raise NearMiss("the norm does not run over the last axis alone")
    if any(each.uses() or each.is_graph_output() for each in norm.outputs[1:]):
        raise NearMiss("the norm's statistics are read")
    if not all(is_vector(value, dims[-1]) and value.dtype == rewriter.dtype for value in (scale, *shift)):
        raise NearMiss("the norm's scale and bias are not constant vectors of its type")
    data, skip, bias, covers = _operands(add, rewriter)
    flat = dims if len(dims) in (2, 3) else (product(dims[:-1]), dims[-1])
    if flat != dims:
        data, skip = (rewriter.reshape(value, flat, add) for value in (data, skip))
    parameters = [scale, operand(norm, 2)] if op(norm) == "LayerNormalization" else [scale]
    parameters = [_in_front(value, add, rewriter) for value in parameters]
    epsilon = attribute(norm, "epsilon", 1e-5)
    # It goes where the Add is, since others may read the sum before the norm does.
    result = rewriter.fused(add, name, [data, skip, *parameters, bias], flat, [*covers, norm], epsilon=epsilon)
    node, result = producer(result), rewriter.reshape(result, norm_dims, add)
    if any(only_reader(value) is None or len(value.uses()) > 1 for value in (total, normed)):
        node.resize_outputs(4)
        *_, mean, deviation, kept = node.outputs
        mean.name, deviation.name, kept.name, kept.dtype = "", "", rewriter.editor.name("sum"), rewriter.dtype
        rewriter.declare(kept, flat)
        rewriter.replace(total, rewriter.reshape(kept, dims, add))
    rewriter.replace(norm.outputs[0], result)
    return [*covers, norm]


def _in_front(value: ir.Value | None, add: ir.Node, rewriter: Rewriter) -> ir.Value | None:
    """A parameter that is cast at run time may be cast only after the Add."""
    stored = uncast(value)
    return (
        value
        if stored is value or stored is None
        else rewriter.add(add, "Cast", stored, dtype=rewriter.dtype, to=rewriter.dtype)
    )


def _operands(add: ir.Node, rewriter: Rewriter) -> tuple[ir.Value, ir.Value, ir.Value | None, list[ir.Node]]:
    """The input, the skip, the bias, and the nodes that add them up."""
    dims = rewriter.dims(add.outputs[0])
    # The kernel repeats the skip along the batch, and broadcasts nothing else.
    skips = (dims, (1, *dims[1:]), dims[1:]) if len(dims) == 3 else (dims,)
    orders = [
        (data, skip)
        for data, skip in (operands(add), operands(add)[::-1])
        if rewriter.dims(data) == dims and tuple(map(rewriter.shapes.unknowns.unclipped, rewriter.dims(skip))) in skips
    ]
    if not orders:
        raise NearMiss("the two sides of the Add cannot be shown to have one shape")
    for data, skip in orders:
        if only_reader(data) is add and data is not skip and (split := split_bias(data, add, rewriter)) is not None:
            return split[0], skip, split[1], [producer(data), add]
    return *orders[0], None, [add]
