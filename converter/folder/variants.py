"""Telling a quantised or 16-bit variant from the fp32 model that it was made from."""

import re

import onnx_ir as ir

from ..graph.metadata import DTYPE
from ..runtime.traits import all_nodes

# Such as DequantizeLinear, QLinearConv, QGemm, MatMulInteger and MatMulNBits.
_QUANTISED_OP = re.compile(r"[Qq]uantize|^Q[A-Z]|Integer|NBits|Bnb4|FpQ4")


def is_variant(model: ir.Model) -> bool:
    """Whether it has a quantised op, or more of its weights are 16-bit than fp32."""
    nodes = all_nodes(model)
    ops = {node.op_type for node in nodes if node.op_identifier() not in model.functions}
    if DTYPE.of(model) or any(map(_QUANTISED_OP.search, ops)):
        return True
    stored = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    attributes = (each for node in nodes for each in node.attributes.values())
    stored += [each.value for each in attributes if each.type == ir.AttributeType.TENSOR]

    def count(*types: ir.DataType) -> int:
        return sum(tensor.size for tensor in stored if tensor is not None and tensor.dtype in types)

    return count(ir.DataType.FLOAT16, ir.DataType.BFLOAT16) > count(ir.DataType.FLOAT)
