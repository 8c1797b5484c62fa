"""BatchNormalization at inference is a scale and a shift per channel. They are worked out here, in double."""

from typing import Any

import numpy as np
import onnx_ir as ir

from ...graph.edit import Editor
from ...graph.nodes import FLOAT, array, attribute, is_tensor, op, operand, operands, origins, rank, sole_reader, weight

# The least that every vendor's library accepts.
_EPSILON = 1e-5


def fold_batch_norm(node: ir.Node, editor: Editor) -> None:
    if op(node) != "BatchNormalization" or node.meta.get("pinned"):
        return
    x, *parameters = operands(node)
    arrays = [contents.astype(np.float64) for value in parameters if (contents := array(value)) is not None]
    is_training = attribute(node, "training_mode", 0) or any(value.name for value in node.outputs[1:])
    if len(arrays) != 4 or is_training or arrays[0].ndim != 1 or not all(is_tensor(v, FLOAT) for v in parameters):
        return
    gamma, beta, mean, variance = arrays
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        shift = beta - mean * scale
    layer = x.producer()
    if layer is not None and sole_reader(x) is node and layer.graph is node.graph and _can_absorb(layer):
        _fold_into(layer, node, scale, shift, editor)
        return
    # The statistics, which may not fit 16 bits, become 0 and 1.
    trivial = (scale * np.sqrt(1 + _EPSILON), shift, np.zeros_like(scale), np.ones_like(scale))
    for index, (old, contents) in enumerate(zip(parameters, trivial, strict=True), start=1):
        node.replace_input_with(index, editor.constant(contents.astype(np.float32), f"{old.name}_folded"))
    node.attributes.add(ir.AttrFloat32("epsilon", _EPSILON))
    node.meta["parameters_folded"] = True


def _can_absorb(layer: ir.Node) -> bool:
    if op(layer) not in ("Conv", "ConvTranspose", "Gemm") or layer.meta.get("excluded"):
        return False
    return all(weight(value) is not None for value in operands(layer)[1:]) and rank(operand(layer, 2)) in (None, 0, 1)


def _fold_into(layer: ir.Node, norm: ir.Node, scale: np.ndarray, shift: np.ndarray, editor: Editor) -> None:
    x, kernel = operands(layer)[:2]
    groups = attribute(layer, "group", 1)
    channels_first = op(layer) == "Conv" or attribute(layer, "transB", 0)

    def scaled(weights: np.ndarray) -> np.ndarray:
        if channels_first:
            return weights * scale.reshape(-1, *[1] * (weights.ndim - 1))
        grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
        return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weights.shape)

    if (bias := weight(operand(layer, 2))) is not None:
        shift = shift + bias.numpy() * attribute(layer, "beta", 1.0) * scale
    new_kernel = editor.derive(scaled, [kernel], f"{kernel.name}_folded")
    new_bias = editor.constant(shift.astype(np.float32), f"{kernel.name}_bias")
    attributes: dict[str, Any] = {name: each for name, each in layer.attributes.items() if name != "beta"}
    result = editor.add(norm, op(layer), x, new_kernel, new_bias, **attributes)
    editor.replace(norm.outputs[0], result, [layer, norm])
    folded = result.producer()
    assert folded is not None
    folded.name, layer.name = layer.name, editor.name(origins(layer)[0])
