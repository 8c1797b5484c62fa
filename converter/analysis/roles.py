"""What each input of a model is for, told from what the graph does with it. A name is only a hint."""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import onnx_ir as ir

from ..graph.nodes import MASKING, attribute, op, operand, operands, rank, readers, scalar, size, weight
from ..ops import BIAS_INPUT, MOVEMENT, RECURRENT
from ..ops.layers import GATHER_BLOCKS
from ..ops.norms import EMBED_LAYER_NORM
from .cache import cached
from .caches import caches_of
from .flow import Owners, downstream, is_plain, is_scanned, upstream
from .indices import SCATTERS, Bound, bounds_of, is_segment
from .shapes import Dim, Shapes
from .shapes.dims import symbol
from .tables import Keys, id_shift, keys_of

Kind = Literal[
    "ids", "positions", "mask", "lengths", "steps", "choice", "time", "number", "cache", "image", "audio", "other"
]

_COMPARISONS: dict[str, Callable[[float, float], float]] = {
    "Equal": operator.eq,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_ARITHMETIC = _COMPARISONS | {"Add": operator.add, "Mul": operator.mul, "Sub": operator.sub}
# What is done with a mask besides masking: counting its tokens, and weighing them.
_COUNTS = ("And", "CumSum", "Mul", "Or", "ReduceMax", "ReduceSum", "Where")
_LOOKUP_AXES = {"Gather": "axis", GATHER_BLOCKS: "gather_axis"}
_FEW_ROWS = 16
_MILD_FILL = -50  # As in `(1 - mask) * -100`.


@dataclass(frozen=True)
class Role:
    kind: Kind
    rows: int = 0
    """For ids and positions: the size of the smallest table that they index."""
    padding: int = 0
    """For a mask: the value that marks padding."""
    is_proven: bool = False
    """For a mask: whether the graph shows it to be one."""
    values: tuple[float, ...] = ()
    """Those that take each side of its comparisons, or each of its few rows."""
    present: str = ""
    """For a cache: the output that is fed back to it."""
    grows: bool = False
    """For a cache: if not, it holds an encoder's keys or values."""
    channel_axis: int = 1
    """For an image."""
    has_batch: bool = True
    """If not, the model sums or steps along its first axis."""
    keys: Keys = ()
    """Those of the tables in which it is looked up."""
    is_gate: bool = False
    """Whether it keeps or drops entries of another tensor, though it is no padding mask."""
    is_scatter_index: bool = False
    """Whether it says where entries go: in a scatter, or in a sum by segments."""
    bounds: tuple[Bound, ...] = ()
    """For an index into computed tensors: the lengths of the axes that it picks from."""


@cached
def roles_of(model: ir.Model) -> Mapping[ir.Value, Role]:
    """Of the inputs that must be fed."""
    owners = Owners(model)
    fed = (value for value in model.graph.inputs if not value.is_initializer())
    roles = {value: _with_uses(_role(value, owners), value, owners, model) for value in fed}
    caches = caches_of(model)
    for value, present in caches.pasts.items():
        roles[value] = Role("cache", present=str(present.name) if present else "", grows=value in caches.growing)
    firsts = {value: value.shape[0] for value in roles if value.shape and not isinstance(value.shape[0], int)}
    if all("batch" in str(dim).lower() for dim in firsts.values()):
        return roles
    mixed = _mixed_first_axes(model)
    names = {str(dim) for value, dim in firsts.items() if value.name in mixed} - {"None"}
    unbatched = (value for value, dim in firsts.items() if value.name in mixed or str(dim) in names)
    return roles | {value: replace(roles[value], has_batch=False) for value in unbatched}


def _mixed_first_axes(model: ir.Model) -> set[str]:
    """The inputs along whose first axis some node sums or steps."""
    shapes, along = Shapes(model, trusts_names=True), list[Dim]()
    for node in shapes.nodes():
        dims, result = shapes[operand(node, 0)] or (), shapes[node.outputs[0]]
        if op(node) in RECURRENT:
            along += dims[attribute(node, "layout", 0) :][:1]
        elif op(node) == "Scan":
            axis = (attribute(node, "scan_input_axes") or [0])[-1]
            along += (shapes[node.inputs[-1]] or ())[axis:][:1]
        elif op(node) in ("LogSoftmax", "Softmax"):
            along += dims[attribute(node, "axis", -1) :][:1]
        elif op(node) == "MatMul" or (op(node) == "Gemm" and attribute(node, "transA", 0)):
            along += dims[-1:] if op(node) == "MatMul" else dims[:1]
        elif (
            op(node) in ("Einsum", "ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare")
            and result is not None
        ):
            along += [dim for dim in dims if dim not in result]
    axes = {
        shapes.unknowns.resolve(symbol(number)): place for number, place in shapes.input_axes.items() if not place[1]
    }
    return {axes[dim][0] for dim in along if dim in axes}


def _with_uses(role: Role, value: ir.Value, owners: Owners, model: ir.Model) -> Role:
    if role.kind not in ("ids", "number", "other") or not isinstance(value.type, ir.TensorType) or not value.dtype:
        return role
    uses = [use for each in owners.copies(value) for use in each.uses()]
    factors = [node.inputs[1 - index] for node, index in uses if op(node) == "Mul"]
    weighs = "Softmax" in map(op, upstream(factors, lambda node: op(node) in MOVEMENT | {"Softmax"}))
    is_gate = value.dtype == ir.DataType.BOOL or (weighs and role.kind != "ids")
    scatters = any(op(node) in SCATTERS and at == 1 for node, at in uses)
    return replace(
        role,
        keys=() if role.kind == "ids" else keys_of(value),
        is_gate=is_gate and size(value) != 1 and bool(rank(value)),
        is_scatter_index=value.dtype.is_integer() and (scatters or is_segment(uses)),
        bounds=bounds_of(uses, model) if value.dtype.is_integer() else (),
    )


def _role(value: ir.Value, owners: Owners) -> Role:
    if not isinstance(value.type, ir.TensorType) or value.dtype in (None, ir.DataType.STRING):
        return Role("other")
    assert value.dtype is not None
    name, axes, is_float = str(value.name).lower(), rank(value) or 0, value.dtype.is_floating_point()
    copies = owners.copies(value)
    uses = [(node, index) for each in copies for node, index in each.uses()]
    plain = downstream([value], is_plain)
    reached, beyond = set(map(op, plain)), [use for node in plain for each in node.outputs for use in each.uses()]
    if any(BIAS_INPUT.get(op(node)) == index for node, index in beyond):
        reached.add("Softmax")
    # A rotary embedding may get its angles from a product.
    angles = downstream((node.outputs[0] for node, _ in beyond if op(node) == "MatMul"), is_plain)
    rows = 0 if is_float else _table_rows(uses)
    is_turned = axes == 2 and not rows and {"Cos", "Sin"} <= {*reached, *map(op, angles)} and "CumSum" not in reached
    if value.dtype.is_integer() and axes and ("position" in name or is_turned):
        return Role("positions", rows)
    if rows:  # One number that picks among a few tables is a setting, such as a language.
        return Role("ids", rows, values=tuple(range(rows)) if size(value) == 1 and rows <= _FEW_ROWS else ())
    if axes >= 2 and (mask := _mask(value, name, reached)) is not None:
        return mask
    if is_float and size(value) == 1:
        bounds = [scalar(node.inputs[1 - index]) for node, index in uses if op(node) in _COMPARISONS]
        near = (
            (each + 1 + abs(each), each, each - (abs(each) or 1) / 2)
            for each in bounds
            if each is not None and abs(each) < 1e4
        )
        if values := tuple(dict.fromkeys(each for sides in near for each in sides)):
            return Role("choice", values=values)
    if value.dtype.is_integer() and (steering := _steering(value, name, uses, owners)) is not None:
        return steering
    if axes <= 1 and not reached.isdisjoint(("Sin", "Cos")) and (not is_float or re.search("^t$|time|step", name)):
        return Role("time")
    if (media := _media(value, name)) is not None:
        return media
    is_number = bool(uses) and all(op(node) in MOVEMENT | {"Cast", "Shape"} or _is_float(node) for node, _ in uses)
    return Role("number" if value.dtype.is_integer() and axes and is_number else "other")


def _is_float(node: ir.Node) -> bool:
    return all(value.dtype is not None and value.dtype.is_floating_point() for value in operands(node))


def _table_rows(uses: list[tuple[ir.Node, int]]) -> int:
    sizes = []
    for node, index in uses:
        table = node.inputs[0]
        if op(node) in _LOOKUP_AXES and index == 1 and table is not None and table.shape is not None:
            sizes.append(table.shape[attribute(node, _LOOKUP_AXES[op(node)], 0)])
        elif (ids := node.inputs[index]) is not None and (shift := id_shift(node, ids)) is not None:
            lookups = [(each, at) for each, at in node.outputs[0].uses() if weight(each.inputs[0]) is not None]
            sizes += [rows - shift] if (rows := _table_rows(lookups)) > shift else []
        elif op(node) == EMBED_LAYER_NORM and index < 2:
            sizes += [tensor.shape[0] for tensor in [weight(node.inputs[2 + 2 * index])] if tensor is not None]
    return min((each for each in sizes if isinstance(each, int)), default=0)


def _mask(value: ir.Value, name: str, reached: set[str]) -> Role | None:
    """Follows what becomes of a 0 and a 1. A mask ends as a bool or a fill, and is no number on the way."""
    pending, seen = [(value, 0.0, 1.0)], set()
    is_flag, is_number, paddings = value.dtype == ir.DataType.BOOL, False, set()
    for each, zero, one in pending:
        if max(abs(zero), abs(one)) >= -MASKING or (one == 0 and zero <= _MILD_FILL):
            is_flag = True
            paddings.add(int(abs(one) > abs(zero)))
            continue
        is_bool = each.dtype == ir.DataType.BOOL
        is_flag |= is_bool and zero != one
        for node in (node for node in readers(each) if node not in seen):
            seen.add(node)
            if op(node) == "Where" and node.inputs[0] is each:
                fills = [(scalar(choice) or 0) <= MASKING for choice in node.inputs[1:]]
                paddings |= {int(bool(one) == fills[0])} if any(fills) and zero != one else set()
            elif (pair := _passed_on(node, each, zero, one)) is not None:
                pending += [(result, *pair) for result in node.outputs]
            elif not is_bool and _keeps_numbers(node) and op(node) not in _COUNTS:
                is_number |= "Softmax" in map(op, (node, *downstream(node.outputs, _keeps_numbers)))
    masks_attention = "Softmax" in reached or any(
        op(node) in BIAS_INPUT for each, *_ in pending for node in readers(each)
    )
    is_float = value.dtype is not None and value.dtype.is_floating_point()
    is_proven = masks_attention and not is_number and ("mask" in name or (is_flag and (bool(paddings) or not is_float)))
    if not is_proven and ("mask" not in name or (is_number and not is_float)):
        return None
    return Role("mask", padding=paddings.pop() if len(paddings) == 1 else int("padding" in name), is_proven=is_proven)


def _keeps_numbers(node: ir.Node) -> bool:
    return is_plain(node) and node.outputs[0].dtype != ir.DataType.BOOL


def _passed_on(node: ir.Node, value: ir.Value, zero: float, one: float) -> tuple[float, float] | None:
    """What a node makes of two numbers, if it treats each entry of `value` alike."""
    name, is_bool = op(node), node.outputs[0].dtype == ir.DataType.BOOL
    if name in ("Cast", "Not") and is_bool:
        return float(bool(zero) == (name == "Cast")), float(bool(one) == (name == "Cast"))
    if name in ("And", "Cast", "Concat", "Or") or (name in MOVEMENT and node.inputs[0] is value):
        return zero, one
    numbers = [scalar(each) for each in node.inputs]
    if name not in _ARITHMETIC or numbers.count(None) != 1:
        return None
    first, second = (
        float(_ARITHMETIC[name](*(each if number is None else number for number in numbers))) for each in (zero, one)
    )
    return None if first == second else (first, second)


def _steering(value: ir.Value, name: str, uses: list[tuple[ir.Node, int]], owners: Owners) -> Role | None:
    """An integer that counts steps, picks a way through the graph, or is a length."""
    compared = [(node, scalar(node.inputs[1 - index])) for node, index in uses if op(node) in _COMPARISONS]
    in_loops = (op(owners.of(node.graph)) == "Loop" for node, number in compared if number is None)
    is_single = rank(value) == 0 or list(value.shape or ()) == [1]
    if is_single and (any(op(node) == "Loop" and index == 0 for node, index in uses) or any(in_loops)):
        return Role("steps")
    bounds = (node for node in downstream([value], is_plain) if op(node) in _COMPARISONS.keys() - {"Equal"})
    is_bound = any(all(weight(each) is None for each in node.inputs) for node in bounds)
    is_read_as_length = any(op(node) in RECURRENT and index == 4 for node, index in uses)
    if rank(value) == 1 and (is_bound or is_read_as_length or "len" in name):
        return Role("lengths")
    values = tuple(dict.fromkeys(each for node, number in compared for each in _sides(node, number)))
    return Role("choice", values=values) if values else None


def _sides(comparison: ir.Node, number: float | None) -> Iterator[int]:
    if number is not None and abs(number) < 2**31:
        yield int(number)
        if op(comparison) == "Equal":  # Half of a rate or a size is likely to be one too.
            yield int(number) // 2 if number else 1
        else:
            yield from (int(number) + 1, *[int(number) - 1] * (number > 0))


def _media(value: ir.Value, name: str) -> Role | None:
    assert value.dtype is not None
    sizes = [dim if isinstance(dim, int) else None for dim in value.shape or ()]
    plain = (value, *(result for each in downstream([value], is_plain) for result in each.outputs))
    ops = {op(node) for each in plain for node in readers(each)}
    kernels = (weight(operand(node, 1)) for node in readers(value) if op(node) == "Conv")
    reads_colours = any(each is not None and len(each.shape) == 4 and each.shape[1] == 3 for each in kernels)
    if len(sizes) in (3, 4) and "Conv" in ops and (value.dtype.is_floating_point() or value.dtype == ir.DataType.UINT8):
        for axis in (len(sizes) - 3, len(sizes) - 1):
            rest = [each for place, each in enumerate(sizes) if place != axis][-2:]
            has_colours = sizes[axis] == 3 or (len(sizes) == 4 and sizes[axis] == 1) or (axis == 1 and reads_colours)
            if has_colours and all(each is None or each >= 8 for each in rest):
                return Role("image", channel_axis=axis)
    is_long = [each is None or each >= 256 for each in sizes if each != 1 or len(sizes) < 3][-1:] == [True]
    is_one_signal = 0 < len(sizes) <= 2 or (len(sizes) == 3 and 1 in sizes[1:])
    is_filtered = any(is_scanned(*use) for each in plain for use in each.uses())
    is_heard = is_filtered or not ops.isdisjoint(("Conv", "DFT", "STFT")) or re.search("wav|audio|speech|pcm", name)
    is_sound = value.dtype.is_floating_point() or value.dtype == ir.DataType.INT16
    return Role("audio") if is_sound and is_long and is_one_signal and is_heard else None
