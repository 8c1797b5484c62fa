"""ONNX Runtime's MIGraphX provider, as of 1.27. MIGraphX compiles the graph, and makes most fusions itself."""

from typing import TYPE_CHECKING

from .base import Provider, Target, has_input, is_set
from .cuda import ASSUMED_ARITHMETIC, HAZARDS

if TYPE_CHECKING:
    import onnx_ir as ir


def _is_unusual_pool(node: "ir.Node") -> bool:
    is_dilated = any(each != 1 for each in node.attributes.get_ints("dilations", ()))
    return is_dilated or len(node.outputs) > 1 or is_set("storage_order")(node)


def _is_unusual_resize(node: "ir.Node") -> bool:
    mode, coordinates = (node.attributes.get_string(name, "") for name in ("mode", "coordinate_transformation_mode"))
    return mode == "cubic" or coordinates == "tf_crop_and_resize"


TARGET = Target(
    "migraphx",
    Provider("migraphx", "MIGraphXExecutionProvider", "onnxruntime-migraphx", rank=10, libraries="ROCm"),
    raises_opset_for=("DequantizeLinear",),
    fuses_casts=True,
    arithmetic=ASSUMED_ARITHMETIC,
    hazards=HAZARDS,
    legalizations=("NaN guard", "infinite triangle", "skipped axes", "missing op", "Einsum in pairs"),
    # The provider takes the fused attention ops, but MIGraphX then refuses their bias or ignores their causal flag.
    fusions=("tied weight", "attention", "bias and GELU", "padded matrix"),
    refuses={
        "ArgMax": is_set("select_last_index"),
        "ArgMin": is_set("select_last_index"),
        "MaxPool": _is_unusual_pool,
        "Pad": lambda node: node.attributes.get_string("mode", "constant") not in ("constant", "reflect"),
        "Resize": _is_unusual_resize,
        "Slice": lambda node: has_input(node, 4) and not has_input(node, 3),
        "Upsample": _is_unusual_resize,
    },
    shape_inputs={
        **dict.fromkeys(("ConstantOfShape", "NonZero"), (0,)),
        **dict.fromkeys(("Expand", "OneHot", "ReduceSum", "Reshape", "Split", "Squeeze"), (1,)),
        **dict.fromkeys(("Tile", "TopK", "Unsqueeze"), (1,)),
        "Pad": (1, 2),
        "Range": (0, 1, 2),
        "Slice": (1, 2, 3, 4),
    },
    most_refused=10,
    oldest_runtime={"bf16": "1.23"},
    notices=dict.fromkeys(
        ("fp16", "bf16"), "Use ROCm 7.1 or later: before it, MIGraphX sums norms and Softmax in 16 bits."
    ),
)
