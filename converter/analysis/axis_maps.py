"""Along which axes a node works entry by entry, so that what it makes of one entry does not depend on the others."""

import onnx_ir as ir

from ..graph.nodes import attribute, op, operand, operands, weight
from ..ops import CACHE_SLOTS, ELEMENTWISE, RECURRENT, activations, layers, norms
from ..ops.attention import ROTARY
from .shapes import Shapes
from .shapes.rules import BROADCASTING, slice_bounds, subscripts

AxisMap = dict[int, int]  # For each such axis of an input: its axis in the result.

# fmt: off
_POINTWISE = ELEMENTWISE | BROADCASTING | {
    "Acos", "Asin", "Atan", "Cast", "Ceil", "Celu", "Cos", "Cosh", "Exp", "Expand", "Floor", "IsInf", "IsNaN", "Log",
    "Not", "PRelu", "Reciprocal", "Round", "Shrink", "Sign", "Sin", "Sinh", "Softsign", "Sqrt", "Swish", "Tan",
    "ThresholdedRelu", "Trilu", "Xor", activations.BIAS_ADD, activations.BIAS_GELU, activations.FAST_GELU,
}
_BEFORE_THE_LAST = (
    activations.BIAS_SPLIT_GELU, activations.SWIGLU, layers.MATMUL_N_BITS, norms.SKIP_LAYER_NORM, norms.SKIP_RMS_NORM,
)
_BEFORE_AN_AXIS = ("LayerNormalization", "RMSNormalization", norms.SIMPLIFIED_NORM)
_BY_ITEM = (
    "AveragePool", "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace", "GlobalAveragePool",
    "GlobalLpPool", "GlobalMaxPool", "GroupNormalization", "InstanceNormalization", "LRN", "LpPool", "MaxPool",
    "QLinearConv", "Resize", "SpaceToDepth", "Upsample", layers.NHWC_CONV, norms.GROUP_NORM,
)
# With the axis that each takes by default.
_ALONG_AN_AXIS = {
    "Concat": 0, "Hardmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "Softmax": -1, "Split": 0, "TopK": -1,
}
# fmt: on


def axis_map(node: ir.Node, index: int, result: ir.Value, shapes: Shapes) -> AxisMap:
    """From one input to one result. It is empty for an unknown op. Reshapes are left to the caller."""
    name, dims, after = op(node), shapes[node.inputs[index]] or (), shapes[result] or ()
    axes, extra = range(len(dims)), len(after) - len(dims)

    def all_but(*others: int) -> AxisMap:
        return {axis: axis + extra for axis in axes if axis + extra not in [each % len(after) for each in others]}

    if not dims or not after:
        return {}
    if name in _POINTWISE:
        return all_but() if index == 0 or name not in ("Expand", "Trilu") else {}
    if name in _BEFORE_THE_LAST:
        return all_but(-1) if index == 0 or name != layers.MATMUL_N_BITS else {}
    if name in _BEFORE_AN_AXIS:
        return all_but(*range(attribute(node, "axis", -1) % len(after), len(after)))
    if name in ("Einsum", "Gemm", "MatMul", "MatMulInteger") and (letters := product_letters(node, shapes)):
        own = letters[index] if index < len(letters) - 1 else ""
        if name == "Gemm" and index == 2:
            return all_but()
        return {axis: letters[-1].index(each) for axis, each in enumerate(own) if each in letters[-1]}
    if name in ("Gather", layers.GATHER_BLOCKS):
        along = attribute(node, "axis" if name == "Gather" else "gather_axis", 0) % len(shapes[node.inputs[0]] or (1,))
        if index:
            return {axis: axis + along for axis in axes}
        return {axis: axis + extra * (axis > along) for axis in axes if axis != along}
    if name == "GatherElements":
        return all_but() if index else all_but(attribute(node, "axis", 0))
    if name == "GatherND":
        return {axis: axis for axis in range(len(dims) - 1 if index else attribute(node, "batch_dims", 0))}
    if name == ROTARY:
        rows = len(after) - 2
        if index > 1:  # With one position, the tables have a row for each token.
            return {0: rows} if weight(node.inputs[index]) is None and shapes[node.inputs[1]] == (1,) else {}
        if index:
            return {0: 0, 1: rows} if len(dims) == 2 else {}
        return all_but(-1)
    if name in (*CACHE_SLOTS, "GridSample", norms.SKIP_GROUP_NORM):
        return {0: 0} if weight(node.inputs[index]) is None else {}
    if name in RECURRENT and not attribute(node, "layout") and index in (0, 4, 5, 6):
        is_causal = index == 0 and len(after) == 4 and attribute(node, "direction", "forward") == "forward"
        return {int(index != 4): len(after) - 2} | ({0: 0} if is_causal else {})
    if index and name != "Concat":
        return {}
    if name in _ALONG_AN_AXIS:
        if name.endswith("max") and shapes.model.opset_imports[""] < 13:
            return all_but(*range(attribute(node, "axis", 1) % len(after), len(after)))
        return all_but(attribute(node, "axis", _ALONG_AN_AXIS[name]))
    if name in _BY_ITEM:
        is_training = name == "BatchNormalization" and (attribute(node, "training_mode") or len(node.outputs) > 1)
        is_plain = not is_training and result is node.outputs[0]
        return {0: 0} if is_plain and dims[0] == after[0] else {}
    if (reduced := reduced_along(node, shapes)) is not None:
        kept = [axis for axis in axes if axis not in reduced]
        return {axis: place if extra else axis for place, axis in enumerate(kept)}
    match name:
        case "Transpose":
            return {axis: place for place, axis in enumerate(attribute(node, "perm") or axes[::-1])}
        case "CumSum" if (summed := shapes.integers(node, 1, "axis")) is not None:
            return all_but(*summed) if attribute(node, "reverse") else all_but()
        case "Slice" if (bounds := slice_bounds(shapes, node)) is not None:
            whole = [dim == shapes.unknowns.unclipped(size) for dim, size in zip(dims, after, strict=True)]
            return all_but(*(axis for axis, start, _, step in bounds if (start, step) != (0, 1) or not whole[axis]))
        case "Pad" if (pads := shapes.integers(node, 1, "pads")) is not None and operand(node, 3) is None:
            return {axis: axis for axis in axes if not any(pads[axis :: len(dims)])}
        case "Tile":
            return {axis: axis for axis in axes if dims[axis] == after[axis]}
        case "DequantizeLinear" | "QuantizeLinear":
            return all_but(attribute(node, "axis", 1)) if shapes[node.inputs[1]] not in ((), (1,)) else all_but()
    return {}


def ignores_places(node: ir.Node) -> bool:
    """Whether the entries along its mapped axes may also be moved about. In a CumSum, for one, they may not."""
    name = op(node)
    if name in _POINTWISE:
        return name != "Trilu"
    groups = (_BEFORE_THE_LAST, _BEFORE_AN_AXIS, _ALONG_AN_AXIS, ("Gather", "Gemm", "MatMul", "Slice"))
    return name.startswith("Reduce") or any(name in group for group in groups)


def product_letters(node: ir.Node, shapes: Shapes) -> list[str] | None:
    """A letter for each axis of a product's factors and of its result, as in an Einsum."""
    ranks = [len(shapes[each] or ()) for each in operands(node)]
    if op(node) == "Einsum":
        letters = subscripts(attribute(node, "equation"), ranks)
        return letters if letters and all(len(set(each)) == len(each) for each in letters) else None
    if op(node) == "Gemm":
        return ["ji" if attribute(node, "transA") else "ij", "kj" if attribute(node, "transB") else "jk", "ik"]
    return subscripts("...j,j->..." if ranks[1] == 1 else "...ij,...jk->...ik", ranks[:2])


def reduced_along(node: ir.Node, shapes: Shapes) -> list[int] | None:
    """None unless the node is a reduction along known axes."""
    count = len(shapes[operand(node, 0)] or ())
    if op(node) in ("ArgMax", "ArgMin"):
        return [attribute(node, "axis", 0) % count]
    axes = shapes.integers(node, 1, "axes") if op(node).startswith("Reduce") else None
    if not op(node).startswith("Reduce") or (axes is None and operand(node, 1) is not None):
        return None
    return [axis % count for axis in axes or range(0 if attribute(node, "noop_with_empty_axes") else count)]
