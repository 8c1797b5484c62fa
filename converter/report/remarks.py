"""What a user might not expect of a converted model."""

from collections.abc import Iterator

import onnx_ir as ir

from ..graph.marks import marked_dtype
from ..graph.nodes import LOW_TYPES, is_tensor, op, walk

_QUANTISED = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits")


def remarks(original: ir.Model, converted: ir.Model) -> Iterator[str]:
    if marked_dtype(original):
        return
    before, after = original.opset_imports.get("", 0), converted.opset_imports.get("", 0)
    if before != after:
        version = f", and the IR version to {converted.ir_version}" * (original.ir_version != converted.ir_version)
        yield f"The opset was raised from {before} to {after}{version}."
    if "com.microsoft" in converted.opset_imports.keys() - original.opset_imports.keys():
        yield "The model now uses com.microsoft ops. For runtimes other than ONNX Runtime, use --target onnx."
    graph, nodes = original.graph, list(walk(original.graph))
    if any(word in op(node) for node in nodes for word in _QUANTISED):
        yield "The model is quantised. Only its float32 parts were converted."
    values = (*graph.inputs, *graph.initializers.values(), *(value for node in nodes for value in node.outputs))
    if any(is_tensor(value, *LOW_TYPES.values()) for value in values):
        yield "Part of the model was 16-bit already, and was left as it is."
    if original.ir_version >= 4 and any(value.is_initializer() for value in original.graph.inputs):
        yield "Weights that are listed as inputs can be overridden, so they stay fp32 and are cast at run time."
