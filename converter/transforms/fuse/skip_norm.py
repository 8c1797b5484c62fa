"""A residual Add, the bias before it and the norm after it, as one kernel."""

import onnx_ir as ir

from ...analysis.shapes import product
from ...graph.nodes import FLOAT, attribute, op, operand_orders, operands, producer, weight
from ...ops.norms import SKIP_LAYER_NORM, SKIP_RMS_NORM
from ..driver import NearMiss, Rewrite
from .base import Fusion, FusionBuilder, is_vector, source, split_bias, uncast

OPS = {"LayerNormalization": SKIP_LAYER_NORM, "RMSNormalization": SKIP_RMS_NORM}


class SkipNorm(Fusion):
    kind, roots = "residual and norm", tuple(OPS)

    def rewrite(self, norm: ir.Node) -> Rewrite | None:
        name, between = OPS[op(norm)], source(norm.inputs[0], norm, "Cast", "Reshape")
        add = source((between or norm).inputs[0], norm, "Add")
        if add is None or any(weight(uncast(value)) for value in add.inputs) or not self.builder.has(name):
            return None
        # The op goes where the Add is, since others may read the sum before the norm does.
        builder, total = self.builder.at(add), add.outputs[0]
        builder.require_type([add, norm, *filter(None, [between])])
        if builder.dtype != FLOAT and not builder.target.kernels.computes_in_fp32(name):
            raise NearMiss("the target's kernel would sum the squares in 16 bits")
        normed, *parameters = operands(norm)
        dims, norm_dims = builder.dims(add.outputs[0]), builder.dims(normed)
        if not dims or norm_dims[-1:] != dims[-1:] or attribute(norm, "axis", -1) not in (-1, len(norm_dims) - 1):
            raise NearMiss("the norm does not run over the last axis alone")
        if any(each.uses() or each.is_graph_output() for each in norm.outputs[1:]):
            raise NearMiss("the norm's statistics are read")
        if not all(is_vector(value, dims[-1]) and value.dtype == builder.dtype for value in parameters):
            raise NearMiss("the norm's scale and bias are not constant vectors of its type")
        data, skip, bias, covers = _operands(add, builder)
        covers, flat = [*covers, norm], dims if len(dims) in (2, 3) else (product(dims[:-1]), dims[-1])
        if flat != dims:
            data, skip = (builder.reshape(value, flat) for value in (data, skip))
        # A parameter that is cast at run time may be cast only after the Add.
        vectors: list[ir.Value | None] = [builder.cast(uncast(each) or each, builder.dtype) for each in parameters]
        if name == SKIP_LAYER_NORM and len(vectors) == 1:
            vectors.append(None)
        epsilon = attribute(norm, "epsilon", 1e-5)
        result = builder.fused(name, [data, skip, *vectors, bias], flat, covers, epsilon=epsilon)
        results = {norm.outputs[0]: builder.reshape(result, norm_dims)}
        if not all(builder.readers.only(value) and builder.readers.is_private(value) for value in (total, normed)):
            results[total] = builder.reshape(builder.sum_output(result, 3), dims)
        return Rewrite(results, name, covers)


def _orders(add: ir.Node, builder: FusionBuilder) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to take the Add's operands as the input and the skip."""
    dims, unknowns = builder.dims(add.outputs[0]), builder.shapes.unknowns
    # At most, the kernel repeats the skip along the batch.
    skips = (dims, (1, *dims[1:]), dims[1:]) if len(dims) == 3 and builder.target.skip_broadcasts else (dims,)
    return [
        (data, skip)
        for data, skip in operand_orders(add)
        if builder.dims(data) == dims and tuple(map(unknowns.unless_one, builder.dims(skip))) in skips
    ]


def _operands(add: ir.Node, builder: FusionBuilder) -> tuple[ir.Value, ir.Value, ir.Value | None, list[ir.Node]]:
    """The input, the skip, the bias, and the nodes that add them up."""
    if not (orders := _orders(add, builder)):
        raise NearMiss("the two sides of the Add cannot be shown to have one shape")
    for data, skip in orders:
        split = split_bias(data, add, builder)
        if split is not None and builder.readers.only(data) is add and data is not skip:
            return split[0], skip, split[1], [producer(data), add]
    return *orders[0], None, [add]
