"""Where an attention op has its queries, its keys and its bias."""

from typing import NamedTuple

import onnx_ir as ir

from ..graph.nodes import attribute, op, operand, operands, producer
from ..ops import BIAS_INPUT, OFFSETS_INPUT
from ..ops.attention import PACKED_ATTENTION, is_windowed
from .shapes import Dim, Shapes

# Low enough to mask, and far enough from the largest fp16 for a score to be added. In bf16 too, since the fast
# kernels multiply it by log2(e), and take the row's maximum from it in a way that is not exact for huge numbers.
FLOOR = -32768.0
# For a key that is not the row's at all. It is below any real key's bias, so a fully masked row gives it no weight.
ABSENT = 1.5 * FLOOR
# Only the lowest float is below it. ONNX Runtime's standard Attention takes that for -inf, and gives zeros for a row
# that has no other bias. CUDA's kernel does so from -1e30 on, but neither the CPU's nor the standard does.
HIDING = -3.4028232635611926e38


class AttentionSite(NamedTuple):
    """An attention op with no past or window, and one result that has its rows on the same axis as its first input."""

    node: ir.Node
    batch: Dim
    rows: Dim
    keys: Dim
    row_axis: int
    key_axes: dict[int, int]
    """By input."""

    @property
    def bias_input(self) -> int:
        return BIAS_INPUT[op(self.node)]

    @property
    def bias(self) -> ir.Value | None:
        return operand(self.node, self.bias_input)

    @property
    def mask(self) -> ir.Value | None:
        """Lengths, offsets or a flag for each key, which only ONNX Runtime's own ops take."""
        return operand(self.node, OFFSETS_INPUT[op(self.node)]) if op(self.node) in OFFSETS_INPUT else None

    @property
    def has_only_offsets(self) -> bool:
        """Whether its bias is all that hides keys."""
        return self.mask is None or has_row_offsets(self.node)

    def set_input(self, index: int, value: ir.Value) -> None:
        self.node.resize_inputs(max(len(self.node.inputs), index + 1))
        self.node.replace_input_with(index, value)


def is_causal(node: ir.Node) -> bool:
    return bool(attribute(node, "is_causal") or attribute(node, "unidirectional"))


def has_row_offsets(node: ir.Node) -> bool:
    """Whether it is an attention with the mask that a conversion adds to say that each row has all its tokens."""
    mask = operand(node, OFFSETS_INPUT[op(node)]) if op(node) in OFFSETS_INPUT else None
    parts = operands(producer(mask)) if mask is not None and op(mask.producer()) == "Concat" else []
    return [op(each.producer()) for each in parts] == ["Expand", "Range", "Range"] and parts[1] is parts[2]


def attention_site(node: ir.Node, shapes: Shapes) -> AttentionSite | None:
    """None for any other node, and where the sizes of the bias cannot be shown to be those of the scores."""
    if (name := op(node)) not in BIAS_INPUT or is_windowed(node) or any(value.name for value in node.outputs[1:]):
        return None
    has_past = any(node.inputs[BIAS_INPUT[name] + 1 :]) or (name == PACKED_ATTENTION and operand(node, 4) is not None)
    tensors = {index: shapes[operand(node, index)] or () for index in ((0,) if name == PACKED_ATTENTION else (0, 1, 2))}
    if has_past or attribute(node, "do_rotary") or any(len(dims) not in (3, 4) for dims in tensors.values()):
        return None
    axes = {index: len(dims) - 2 for index, dims in tensors.items()}
    key_axes = axes if name == PACKED_ATTENTION else {index: axes[index] for index in (1, 2)}
    site = AttentionSite(node, tensors[0][0], tensors[0][-2], tensors[max(axes)][-2], axes[0], key_axes)
    if is_causal(node) and site.rows != site.keys:
        return None
    sizes = tuple(map(shapes.unknowns.unless_one, (shapes[site.bias] or ())[-2:]))
    return site if site.bias is None or sizes == (site.rows, site.keys) else None
