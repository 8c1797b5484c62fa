"""What is known of each op, whatever the target: groups of standard ops, and a definition for each fused op."""

from typing import Any

import onnx_ir as ir

from ..graph.nodes import op, walk
from . import activations, attention, layers, norms, roundings, standard  # noqa: F401 (each registers its ops)
from .base import OPS

FUSED = {name: each for name, each in OPS.items() if each.is_fused}
BIAS_INPUT = {name: each.bias_input for name, each in OPS.items() if each.bias_input}
OFFSETS_INPUT = {name: each.offsets_input for name, each in OPS.items() if each.offsets_input}
CACHE_SLOTS = {name: each.cache_slots for name, each in OPS.items() if each.cache_slots}

# fmt: off
HEAVY = frozenset({
    "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN",
    *(name for name, each in OPS.items() if each.is_heavy),
})
NORMS = frozenset({
    "GroupNormalization", "InstanceNormalization", "RMSNormalization",
    *(name for name, each in OPS.items() if each.is_norm),
})
LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")  # Those whose weights can take in a scale.
RECURRENT = ("GRU", "LSTM", "RNN")
RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# These only move or select values, so rounding or scaling may come before or after them.
MOVEMENT = frozenset({
    *RESHAPES, "Compress", "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements", "GatherND", "Pad",
    "ReverseSequence", "Slice", "SpaceToDepth", "Split", "Tile", "Transpose", "Trilu", "Where",
})
# Each element of the result follows from that of the first input.
ELEMENTWISE = frozenset({
    "Abs", "Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Neg", "Relu",
    "Selu", "Sigmoid", "Softplus", "Tanh", activations.GELU, activations.QUICK_GELU,
})
RANDOM = frozenset({
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})
# fmt: on
DEQUANTISERS = frozenset({"DequantizeLinear", "com.microsoft.DequantizeLinear"})
# The ops whose size may be disputed, and how many leading axes keep their size all the same.
SURE_AXES = {"AveragePool": 2, "ConvTranspose": 1, "LpPool": 2, "MaxPool": 2, "Resize": 0}


def is_plain_resize(attributes: dict[str, Any]) -> bool:
    """Whether its scales or sizes alone give the result's size."""
    stretches = attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    return stretches and attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize"


def has_disputed_size(name: str, attributes: dict[str, Any]) -> bool:
    """Whether onnx's inference and a runtime may disagree on the result's size, for an op of `SURE_AXES`.

    1. With SAME padding, onnx adds a ConvTranspose's `output_padding`, and ONNX Runtime does not.
    2. They read negative `axes` differently where a Resize keeps the aspect ratio or crops.
    3. With `ceil_mode`, runtimes drop a pool's last window that starts in the padding, and onnx counts it. With
       `auto_pad`, they differ on `ceil_mode` and on dilations.
    """
    if name == "ConvTranspose":
        return attributes.get("auto_pad", "").startswith("SAME") and any(attributes.get("output_padding", ()))
    if name == "Resize":
        return not is_plain_resize(attributes) and any(axis < 0 for axis in attributes.get("axes", ()))
    kernel, is_ceiled = attributes.get("kernel_shape", ()), attributes.get("ceil_mode", 0)
    strides, dilations = (attributes.get(each) or [1] * len(kernel) for each in ("strides", "dilations"))
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return bool(is_ceiled) or any(each != 1 for each in dilations)
    ends = (attributes.get("pads") or [0] * 2 * len(kernel))[len(kernel) :]
    windows = zip(kernel, strides, dilations, ends, strict=False)
    return bool(is_ceiled) and any(end + stride > (size - 1) * step + 1 for size, stride, step, end in windows)


def without_cpu_kernel(model: ir.Model) -> list[ir.Node]:
    """The fused ops that only a GPU runs."""
    return [node for node in walk(model.graph) if op(node) in FUSED and not FUSED[op(node)].runs_on_cpu]
