"""The rule that needs data: a tensor that leaves the type's range stays fp32, with the nodes at both its ends."""

from collections.abc import Container, Iterator

import ml_dtypes
import onnx_ir as ir

from ..graph.nodes import FLOAT, is_tensor, readers, walk
from .plan import Ranges

# Samples understate real ranges.
_HEADROOM = 2


def out_of_range(
    model: ir.Model, ranges: Ranges, dtype: ir.DataType, masks: Container[ir.Value]
) -> Iterator[tuple[ir.Node, str]]:
    limits = ml_dtypes.finfo(dtype.numpy())
    for value in (*model.graph.inputs, *(value for node in walk(model.graph) for value in node.outputs)):
        if value.name not in ranges or not is_tensor(value, FLOAT) or value in masks:
            continue
        peak = ranges[str(value.name)].peak
        if peak * _HEADROOM > float(limits.max):
            trouble = (
                "grows too large with the sizes" if ranges[str(value.name)].is_grown else "is too large on the samples"
            )
        elif 0 < peak < float(limits.smallest_normal):
            trouble = "is too small on the samples"
        else:
            continue
        if (producer := value.producer()) is not None:
            yield producer, f"its result {trouble}"
        for reader in readers(value):
            yield reader, f"its input {trouble}"
