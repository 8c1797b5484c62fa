"""Coordinates need more digits than 16 bits have: from 1024 on, fp16 knows only whole pixels."""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import is_plain, upstream
from ...graph.nodes import op, operand, walk

_COORDINATE_INPUTS = {
    "AffineGrid": (0,),
    "GridSample": (1,),
    "MaxRoiPool": (1,),
    "NonMaxSuppression": (0,),
    "Resize": (1, 2),
    "RoiAlign": (1,),
    "Upsample": (1,),
    "com.microsoft.CropAndResize": (1,),
    "com.microsoft.GridSample": (1,),
}


def coordinates(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    users = [node for node in walk(model.graph) if op(node) in _COORDINATE_INPUTS]
    for node in users:
        # Resize's coordinates have a type of their own. The others' share the data's type.
        if op(node) not in ("Resize", "Upsample"):
            yield node, "takes boxes or a sampling grid"
    starts = (operand(node, index) for node in users for index in _COORDINATE_INPUTS[op(node)])
    for node in upstream(starts, is_plain):
        yield node, "computes boxes, scales or a sampling grid"
