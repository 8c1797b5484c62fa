"""The quantised part of a model is left alone: no Cast comes between a DequantizeLinear and what reads it.

A stored weight is dequantised straight into the type that its reader wants. Anything else, and a weight that cannot be,
is dequantised to fp32, and its readers stay fp32. A runtime fuses such a pair into one integer kernel.
"""

import onnx_ir as ir

from ..graph.nodes import op, operands, readers, weight
from ..ops import DEQUANTISERS
from .plan import Refusal

READS_QUANTISED = Refusal("quantised", "it reads what is dequantised to fp32, and a Cast would part the two")


def dequantises_weight(node: ir.Node) -> bool:
    """The weight may also be stored in floats, and quantised by the node before."""
    if op(node) not in DEQUANTISERS:
        return False
    data, *parameters = operands(node)
    maker = data.producer()
    stored = operands(maker) if maker is not None and op(maker).endswith("QuantizeLinear") else [data]
    return all(weight(value) is not None for value in (*stored, *parameters))


def is_weight_only(node: ir.Node) -> bool:
    """Whether it dequantises a weight for a node whose data and result are not quantised."""

    def is_quantised(value: ir.Value) -> bool:
        return (maker := value.producer()) is not None and op(maker) in DEQUANTISERS and not dequantises_weight(maker)

    def has_floats(reader: ir.Node) -> bool:
        after = [op(each).endswith("QuantizeLinear") for each in readers(reader.outputs[0])]
        return not any(map(is_quantised, operands(reader))) and not (after and all(after))

    return dequantises_weight(node) and any(map(has_floats, readers(node.outputs[0])))
