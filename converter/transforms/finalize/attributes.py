"""Attributes that a provider's 16-bit kernels cannot take as they are. Each step changes a node in place."""

import onnx_ir as ir

from ...graph.nodes import FLOAT16, attribute, op
from ...ops.layers import MATMUL_N_BITS
from ...ops.norms import SKIP_LAYER_NORM, SKIP_RMS_NORM

_LEAST_EPSILON = 2.4e-10  # One over its root fits fp16.
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", SKIP_LAYER_NORM, SKIP_RMS_NORM)


def _raise_epsilon(node: ir.Node) -> None:
    """With a smaller epsilon, a flat row is 0 times infinity. This one tells only on rows that are near subnormal."""
    is_fp16_norm = op(node) in _NORMS and node.outputs[0].dtype == FLOAT16
    default = 1e-12 if op(node) in (SKIP_LAYER_NORM, SKIP_RMS_NORM) else 1e-5
    if is_fp16_norm and attribute(node, "epsilon", default) < _LEAST_EPSILON:
        node.attributes.add(ir.AttrFloat32("epsilon", _LEAST_EPSILON))


def _drop_accuracy_level(node: ir.Node) -> None:
    """It lets a kernel quantise its input. WebGPU's then multiplies two scales in fp16, which may underflow."""
    if op(node) == MATMUL_N_BITS:
        node.attributes.pop("accuracy_level", None)


ATTRIBUTE_STEPS = {"least epsilon": _raise_epsilon, "accuracy level": _drop_accuracy_level}
