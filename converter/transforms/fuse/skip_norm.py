"""A residual Add, the bias before it and the norm after it, as one kernel."""

from typing import NamedTuple

import onnx_ir as ir

from ...analysis.shapes import product
from ...graph.nodes import FLOAT, attribute, op, operand, operands, producer, weight
from ..driver import NearMiss, Rewrite
from .base import Fusion, FusionBuilder, is_vector, source, uncast
from .linear import split_bias

OPS = {
    "LayerNormalization": "com.microsoft.SkipLayerNormalization",
    "RMSNormalization": "com.microsoft.SkipSimplifiedLayerNormalization",
}


class _Residual(NamedTuple):
    add: ir.Node
    between: list[ir.Node]
    norm: ir.Node


class SkipNorm(Fusion[_Residual]):
    kind, roots = "residual and norm", tuple(OPS)

    def match(self, node: ir.Node) -> _Residual | None:
        between = source(node.inputs[0], node, "Cast", "Reshape")
        add = source((between or node).inputs[0], node, "Add")
        if add is None or any(weight(uncast(value)) for value in add.inputs) or not self.builder.has(OPS[op(node)]):
            return None
        return _Residual(add, [between] if between else [], node)

    def check(self, match: _Residual) -> None:
        (add, between, norm), builder = match, self.builder
        builder.require_type([add, norm, *between])
        if builder.dtype != FLOAT and not builder.target.kernels.computes_in_fp32(OPS[op(norm)]):
            raise NearMiss("the target's kernel would sum the squares in 16 bits")
        normed, *parameters = operands(norm)
        dims, norm_dims = builder.dims(add.outputs[0]), builder.dims(normed)
        if not dims or norm_dims[-1:] != dims[-1:] or attribute(norm, "axis", -1) not in (-1, len(norm_dims) - 1):
            raise NearMiss("the norm does not run over the last axis alone")
        if any(each.uses() or each.is_graph_output() for each in norm.outputs[1:]):
            raise NearMiss("the norm's statistics are read")
        if not all(is_vector(value, dims[-1]) and value.dtype == builder.dtype for value in parameters):
            raise NearMiss("the norm's scale and bias are not constant vectors of its type")
        if not _orders(add, builder):
            raise NearMiss("the two sides of the Add cannot be shown to have one shape")

    def rewrite(self, match: _Residual) -> Rewrite:
        (add, _, norm), builder = match, self.builder
        name, total, (normed, scale, *_) = OPS[op(norm)], add.outputs[0], operands(norm)
        data, skip, bias, covers = _operands(add, builder)
        dims, covers = builder.dims(total), [*covers, norm]
        flat = dims if len(dims) in (2, 3) else (product(dims[:-1]), dims[-1])
        if flat != dims:
            data, skip = (builder.reshape(value, flat, add) for value in (data, skip))
        parameters = [scale, operand(norm, 2)] if op(norm) == "LayerNormalization" else [scale]
        inputs = [data, skip, *(_in_front(value, add, builder) for value in parameters), bias]
        # It goes where the Add is, since others may read the sum before the norm does.
        result = builder.fused(add, name, inputs, flat, covers, epsilon=attribute(norm, "epsilon", 1e-5))
        results = {norm.outputs[0]: builder.reshape(result, builder.dims(normed), add)}
        if not all(builder.readers.only(value) and builder.readers.is_private(value) for value in (total, normed)):
            producer(result).resize_outputs(4)
            *_, mean, deviation, kept = producer(result).outputs
            mean.name, deviation.name, kept.name, kept.dtype = "", "", builder.editor.name("sum"), builder.dtype
            builder.declare(kept, flat)
            results[total] = builder.reshape(kept, dims, add)
        return Rewrite(results, name, covers)


def _in_front(value: ir.Value | None, add: ir.Node, builder: FusionBuilder) -> ir.Value | None:
    """A parameter that is cast at run time may be cast only after the Add."""
    stored = uncast(value)
    return (
        value
        if stored is value or stored is None
        else builder.add(add, "Cast", stored, dtype=builder.dtype, to=builder.dtype)
    )


def _orders(add: ir.Node, builder: FusionBuilder) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to take the Add's operands as the input and the skip."""
    dims, unknowns = builder.dims(add.outputs[0]), builder.shapes.unknowns
    # At most, the kernel repeats the skip along the batch.
    skips = (dims, (1, *dims[1:]), dims[1:]) if len(dims) == 3 and builder.target.skip_broadcasts else (dims,)
    return [
        (data, skip)
        for data, skip in (operands(add), operands(add)[::-1])
        if builder.dims(data) == dims and tuple(map(unknowns.unless_one, builder.dims(skip))) in skips
    ]


def _operands(add: ir.Node, builder: FusionBuilder) -> tuple[ir.Value, ir.Value, ir.Value | None, list[ir.Node]]:
    """The input, the skip, the bias, and the nodes that add them up."""
    orders = _orders(add, builder)
    for data, skip in orders:
        if (
            builder.readers.only(data) is add
            and data is not skip
            and (split := split_bias(data, add, builder)) is not None
        ):
            return split[0], skip, split[1], [producer(data), add]
    return *orders[0], None, [add]
