"""The power of a pause lies far below fp16's least value, and a Log makes a large error of it."""

from collections.abc import Iterator

import onnx_ir as ir

from ...analysis.flow import downstream, upstream
from ...graph.nodes import op, walk
from ...ops import HEAVY, MOVEMENT
from .sums import is_square

_MAGNITUDES = ("Abs", "ReduceL2", "ReduceSumSquare")
# What a front end is made of, besides those.
_STEPS = MOVEMENT | {
    *("Add", "AveragePool", "Cast", "Clip", "Conv", "DFT", "Div", "Einsum", "Gemm", "Loop", "MatMul", "Max", "Mul"),
    *("Neg", "Pow", "ReduceMean", "ReduceSum", "STFT", "Scan", "ScatterElements", "Sqrt", "Sub", "Sum", *_MAGNITUDES),
    "LpNormalization",
}


def spectra(model: ir.Model) -> Iterator[tuple[ir.Node, str]]:
    """All from the signal to the Log. Behind other layers, only from the magnitude on."""
    nodes = list(walk(model.graph))
    if not (logs := [node for node in nodes if op(node) == "Log"]):
        return
    region = upstream((node.inputs[0] for node in logs), lambda node: op(node) in _STEPS)
    magnitudes = [node for node in region if is_square(node) or op(node) in _MAGNITUDES]
    learned = downstream((node.outputs[0] for node in nodes if op(node) in HEAVY), lambda _: True)
    layered = downstream((node.outputs[0] for node in learned if node not in region), region.__contains__)
    held = [*magnitudes, *downstream((node.outputs[0] for node in magnitudes), region.__contains__)]
    held += upstream((node.outputs[0] for node in magnitudes if node not in layered), region.__contains__)
    for node in held if any(op(node) in (*HEAVY, "DFT", "STFT") for node in held) else ():
        yield node, "computes a spectrum on its way into a Log"
