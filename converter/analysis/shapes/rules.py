"""The shapes of each op's results. None stands for a shape, or a size, that is not known."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import onnx_ir as ir

from ...graph.guards import is_size_guard
from ...graph.nodes import attribute, op, operand, operands
from .contents import Cuts, constant_slice
from .dims import Dim, Dims, divide, is_size, product, unknowns
from .images import resized, windowed
from .known import Known

Result = Sequence[Dim | None] | None
END = (1 << 31) - 1  # Exporters write "to the end" as the largest int32 or int64.
_EXACT_FLOATS = 1 << 23

# fmt: off
SAME_SHAPE = frozenset({
    "Abs", "BatchNormalization", "Cast", "Ceil", "Clip", "Cos", "CumSum", "Dropout", "Elu", "Erf", "Exp", "Floor",
    "Gelu", "HardSigmoid", "HardSwish", "Identity", "InstanceNormalization", "IsInf", "IsNaN", "LayerNormalization",
    "LeakyRelu", "Log", "LogSoftmax", "LpNormalization", "Mish", "Neg", "Not", "RMSNormalization", "Reciprocal",
    "Relu", "RotaryEmbedding", "ScatterND", "Sigmoid", "Sin", "Softmax", "Softplus", "Sqrt", "Tanh", "Trilu",
})
BROADCASTING = frozenset({
    "Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod",
    "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor",
})
# fmt: on


def broadcast(shapes: Known, *all_dims: Dims) -> Dims:
    rank = max(map(len, all_dims))
    padded = [(1,) * (rank - len(dims)) + dims for dims in all_dims]
    return tuple(reduce(shapes.unknowns.broadcast, axis) for axis in zip(*padded, strict=True))


def _elementwise(shapes: Known, node: ir.Node, *inputs: Dims) -> Result:
    return broadcast(shapes, *inputs)


def _matmul(shapes: Known, node: ir.Node, a: Dims, b: Dims) -> Result:
    shapes.unknowns.equate(a[-1], b[-min(2, len(b))])
    return (*broadcast(shapes, a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _gemm(shapes: Known, node: ir.Node, a: Dims, b: Dims, *_: Dims) -> Result:
    if len(a) != 2 or len(b) != 2:
        return None
    a, b = (dims[::-1] if attribute(node, name) else dims for dims, name in ((a, "transA"), (b, "transB")))
    return _matmul(shapes, node, a, b)


def subscripts(equation: str, ranks: Sequence[int]) -> list[str] | None:
    """A letter for each axis of an Einsum's operands and of its result. The axes of `...` get digits."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    terms = operands.split(",")
    if not arrow or len(terms) != len(ranks) or max(ranks) > 10:
        return None
    terms = [term.replace("...", "9876543210"[7 - rank + len(term) :]) for term, rank in zip(terms, ranks, strict=True)]
    digits = max(("".join(filter(str.isdigit, term)) for term in terms), key=len)
    return [*terms, result.replace("...", digits)] if list(map(len, terms)) == list(ranks) else None


def _einsum(shapes: Known, node: ir.Node, *inputs: Dims) -> Result:
    terms = subscripts(attribute(node, "equation"), [len(dims) for dims in inputs])
    if terms is None:
        return None
    sizes: dict[str, Dim] = {}
    for term, dims in zip(terms, inputs, strict=False):
        for letter, dim in zip(term, dims, strict=True):
            sizes[letter] = shapes.unknowns.broadcast(sizes.get(letter, 1), dim)
    return [sizes.get(letter) for letter in terms[-1]]


def _transpose(shapes: Known, node: ir.Node, data: Dims) -> Result:
    order = attribute(node, "perm") or range(len(data))[::-1]
    return [data[axis] for axis in order] if sorted(order) == list(range(len(data))) else None


def _reshape(shapes: Known, node: ir.Node, data: Dims | None) -> Result:
    target = shapes.elements(node.inputs[1])
    if target is None:
        return None
    if not attribute(node, "allowzero"):
        kept = dict(enumerate(data or ()))
        target = [kept.get(axis) if dim == 0 else dim for axis, dim in enumerate(target)]
    open_axes = [axis for axis, dim in enumerate(target) if dim is None or not is_size(dim)]
    known = [dim for dim in target if dim is not None and is_size(dim)]
    for axis in open_axes:
        target[axis] = None
    if data is not None:
        for step in (1, -1):
            for ours, theirs in zip(data[::step], target[::step], strict=False):
                if theirs is None or not shapes.unknowns.meet(ours, theirs):
                    break
        total, rest = (shapes.unknowns.resolve(product(dims)) for dims in (data, known))
        if len(open_axes) == 1:
            quotient = divide(total, rest)
            target[open_axes[0]] = shapes.unknowns.result("Div", total, rest) if quotient is None else quotient
        elif not open_axes and len({*unknowns(total)} - {*unknowns(rest)}) <= 1:  # Of two, only the product is known.
            shapes.unknowns.meet(total, rest, is_enforced=True)
    return target


def _flatten(shapes: Known, node: ir.Node, data: Dims) -> Result:
    axis = attribute(node, "axis", 1)
    return product(data[:axis]), product(data[axis:])


def _unsqueeze(shapes: Known, node: ir.Node, data: Dims, *_: Dims) -> Result:
    axes = shapes.integers(node, 1, "axes")
    if axes is None:
        return None
    rank, rest = len(data) + len(axes), iter(data)
    return [1 if axis in axes or axis - rank in axes else next(rest, None) for axis in range(rank)]


def _squeeze(shapes: Known, node: ir.Node, data: Dims, *given: Dims) -> Result:
    axes = shapes.integers(node, 1, "axes")
    if axes:
        return [dim for axis, dim in enumerate(data) if axis not in axes and axis - len(data) not in axes]
    return [dim for dim in data if dim != 1] if not given and all(isinstance(dim, int) for dim in data) else None


def _concat(shapes: Known, node: ir.Node, *inputs: Dims) -> Result:
    joined = attribute(node, "axis") % len(inputs[0])
    tame = shapes.unknowns.tame
    # ONNX Runtime skips an empty input, whatever its other axes are, so only sizes that agree anyway count.
    return [
        reduce(lambda a, b: tame(a + b), dims) if axis == joined else _agreed(shapes, dims)
        for axis, dims in enumerate(zip(*inputs, strict=True))
    ]


def _agreed(shapes: Known, dims: Dims) -> Dim:
    for dim in dims[:-1]:
        shapes.unknowns.meet(dim, dims[-1], is_enforced=True)
    return next((dim for dim in dims if isinstance(dim, int) and dim), dims[-1])


def _gather(shapes: Known, node: ir.Node, data: Dims, indices: Dims) -> Result:
    axis = attribute(node, "axis", 0) % len(data)
    return (*data[:axis], *indices, *data[axis + 1 :])


def _expand(shapes: Known, node: ir.Node, data: Dims, _: Dims) -> Result:
    target = shapes.elements(node.inputs[1])
    return None if target is None else broadcast(shapes, data, tuple(map(shapes.unknowns.tame, target)))


def _tile(shapes: Known, node: ir.Node, data: Dims, _: Dims) -> Result:
    repeats = shapes.elements(node.inputs[1]) or [None] * len(data)
    if len(repeats) != len(data):
        return None
    return [None if count is None else dim * count for dim, count in zip(data, repeats, strict=True)]


def _float_range(shapes: Known, node: ir.Node) -> Dim | None:
    """Its length, if it counts by ones from 0, or from the middle of the first step.

    A dynamic count is taken to be one that a float holds: past that, the range's own entries repeat.
    """
    start, limit, step = map(shapes.contents, node.inputs)
    if start is None or step is None or start.item() not in (0, 0.5) or step.item() != 1:
        return None
    if limit is not None:
        return int(limit.item()) if 0 <= limit.item() < _EXACT_FLOATS and not limit.item() % 1 else None
    cast = operands(node)[1].producer()
    count = (shapes.elements(cast.inputs[0]) or [None])[0] if cast is not None and op(cast) == "Cast" else None
    return count if count is not None and is_size(count) else None


def _range(shapes: Known, node: ir.Node, *_: Dims) -> Result:
    if node.outputs[0].dtype == ir.DataType.FLOAT:
        return [_float_range(shapes, node)]
    start, limit, step = ((shapes.elements(value) or [None])[0] for value in node.inputs)
    if start is None or limit is None or not step:
        return [None]
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
        return [len(range(start, limit, step))]
    return [limit - start if step == 1 and is_size(limit - start) else shapes.unknowns.result(start, limit, step)]


def slice_bounds(shapes: Known, node: ir.Node) -> Cuts | None:
    """The axis, start, end and step of each cut that a Slice makes."""
    given: list[Any] = [shapes.elements(operand(node, index)) for index in range(1, 5)]
    stated = [attribute(node, name) for name in ("starts", "ends", "axes", "steps")]
    starts, ends, axes, steps = given if len(node.inputs) > 1 else stated
    if starts is None or ends is None or any(operand(node, i) is not None and given[i - 1] is None for i in (3, 4)):
        return None
    axes, steps, dims = axes or range(len(starts)), steps or [1] * len(starts), shapes[node.inputs[0]]
    if not all(isinstance(axis, int) and (dims is None or -len(dims) <= axis < len(dims)) for axis in axes):
        return None
    is_whole = len(axes) == len(starts) == len(ends) == len(steps) and 0 not in steps
    return list(zip(axes, starts, ends, steps, strict=True)) if is_whole else None


def _slice(shapes: Known, node: ir.Node, data: Dims, *_: Dims) -> Result:
    bounds = slice_bounds(shapes, node)
    if bounds is None:
        return [None] * len(data)
    result: list[Dim | None] = list(data)
    for axis, start, end, step in bounds:
        result[axis] = None if None in (start, end, step) else _slice_length(shapes, data[axis], start, end, step)
    return result


def _slice_length(shapes: Known, length: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if isinstance(length, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        # Runtimes disagree on where a backward slice "to the end" stops.
        if step > 0 or end < END:
            return len(range(length)[constant_slice(start, end, step, length)])
    elif step == 1 and all(is_size(each) or is_size(-each) for each in (start, end)):
        first = start if is_size(start) else length + start
        last = end if is_size(end) else length + end
        if isinstance(end, int) and end >= END:
            last = length
        # A symbolic bound that counts from the end means the start when it is zero.
        if all(is_size(each) or is_size(-each - 1) for each in (start, end)):
            if is_size(first) and is_size(last - first) and is_size(length - last):
                return last - first
            if is_size(last - first):
                return shapes.unknowns.clipped(last - first, length, start, end)
    return shapes.unknowns.result("Slice", length, start, end, step)


def _pad(shapes: Known, node: ir.Node, data: Dims) -> Result:
    pads = attribute(node, "pads") or shapes.elements(operand(node, 1))
    if pads is None or len(pads) != 2 * len(data) or operand(node, 3) is not None:
        return None
    sides = zip(data, pads, pads[len(data) :], strict=False)
    sizes = (None if front is None or back is None else size + front + back for size, front, back in sides)
    return [size if size is not None and is_size(size) else None for size in sizes]


def attended(node: ir.Node, q: Dims | None, k: Dims | None, v: Dims | None) -> Result:
    """The standard Attention's result."""
    if not q or not v:
        return None
    if len(q) == 4:
        return (*q[:3], v[3])
    depth = divide(v[2], attribute(node, "kv_num_heads"))
    return (*q[:2], None if depth is None else depth * attribute(node, "q_num_heads"))


def split(shapes: Known, node: ir.Node, data: Dims) -> list[Result]:
    axis, count = attribute(node, "axis", 0) % len(data), len(node.outputs)
    sizes: Sequence[Dim | None] | None = attribute(node, "split")
    if operand(node, 1) is not None:
        sizes = shapes.elements(node.inputs[1]) or [None] * count
    return [(*data[:axis], size, *data[axis + 1 :]) for size in sizes or [divide(data[axis], count)] * count]


# Each of these gets the shapes of all inputs that are present.
RULES: dict[str, Callable[..., Result]] = {
    **dict.fromkeys(BROADCASTING, _elementwise),
    **dict.fromkeys(("AveragePool", "Conv", "LpPool"), windowed),
    "Concat": _concat,
    "Einsum": _einsum,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "Range": _range,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}


def results(shapes: Known, node: ir.Node, name: str, inputs: list[Any]) -> list[Result] | None:
    """The shapes of the node's first results, or None if there is no rule for it."""
    if name in SAME_SHAPE or is_size_guard(node):
        return [inputs[0]]
    if name == "MaxPool" and inputs[0] is not None:  # Its indices have the shape of its result.
        return [windowed(shapes, node, inputs[0])] * len(node.outputs)
    if name in RULES:
        return [None if None in inputs else RULES[name](shapes, node, *inputs)]
    match name:
        case "Reshape":
            return [_reshape(shapes, node, inputs[0])]
        case "Resize" | "Upsample" if inputs[0] is not None and (dims := resized(shapes, node, inputs[0])):
            return [dims]
        case "Pad" if inputs[0] is not None and (padded := _pad(shapes, node, inputs[0])):
            return [padded]
        case "ConstantOfShape":
            return [shapes.elements(node.inputs[0])]
        case "Shape":
            return [[None if inputs[0] is None else len(shape_part(node, inputs[0]))]]
        case "NonZero":
            known = shapes.contents(node.inputs[0])
            if known is not None and known.dtype != object and known.ndim:
                return [(known.ndim, int((known != 0).sum()))]
        case "Size":
            return [()]
        case "Split" if inputs[0] is not None:
            return split(shapes, node, inputs[0])
    return None


def shape_part(node: ir.Node, dims: Dims) -> Dims:
    """What a Shape node returns."""
    return dims[attribute(node, "start", 0) : attribute(node, "end")]
