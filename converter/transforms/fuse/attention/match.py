"""Recognising attention by what it computes: softmax(scale * Q K' + masks) V, however the axes are laid out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from ....analysis.flow import Readers
from ....analysis.shapes import Dims
from ....analysis.shapes.rules import subscripts
from ....errors import InputError
from ....graph.nodes import MASKING, attribute, label, op, operands, producer, weight
from ....ops import RESHAPES
from ...driver import NearMiss
from ..base import FusionBuilder, number, uncast
from ..layout import Axis, Factor, View, broadcast_axes, extent, follow, fresh_axes, leaves, scaling, trace_back

PRODUCTS = ("Einsum", "MatMul")
LONGEST_PATH = 12

# A node between the product of Q and K and the Softmax, and its operand that carries the scores.
Link = tuple[ir.Node, ir.Value]


def _carriers(node: ir.Node) -> list[ir.Value]:
    if (scaled := scaling(node)) is not None:
        return [scaled[0]]
    if op(node) in (*RESHAPES, "Cast", "Clip", "Transpose"):
        return operands(node)[:1]
    return {"Add": operands(node), "Max": operands(node), "Where": operands(node)[1:]}.get(op(node), [])


def path_to_product(softmax: ir.Node) -> list[Link] | None:
    """The steps back from the Softmax to the nearest product of two activations."""
    paths: list[list[Link]] = [[(softmax, operands(softmax)[0])]]
    seen = set()
    for path in paths:
        node = path[-1][1].producer()
        if node is None or node.graph is not softmax.graph or node in seen or len(path) > LONGEST_PATH:
            continue
        seen.add(node)
        if op(node) in PRODUCTS and len(node.inputs) == 2 and weight(uncast(node.inputs[1])) is None:
            return path
        if len(paths) < 4 * LONGEST_PATH:
            paths += [[*path, (node, value)] for value in _carriers(node)[:2]]
    return None


def mask_steps(softmax: ir.Node) -> Iterator[Link]:
    return (step for step in path_to_product(softmax) or () if op(step[0]) in ("Add", "Where"))


def feeds_product(softmax: ir.Node) -> bool:
    """Whether the result soon weighs another activation. A Softmax that does not is no near miss of attention."""
    values = [softmax.outputs[0]]
    for value in values:
        for node in value.consumers() if len(values) < LONGEST_PATH else ():
            if op(node) in PRODUCTS and all(weight(uncast(each)) is None for each in node.inputs):
                return True
            if op(node) in (*RESHAPES, "Cast", "Dropout", "Mul", "Transpose", "Where"):
                values.append(node.outputs[0])
    return False


def nan_guard(value: ir.Value, readers: Readers) -> tuple[ir.Node, ir.Node] | None:
    """The two nodes of `Where(IsNaN(value), 0, value)`, if they alone read it."""
    nodes = sorted(readers.few(value) or [], key=op)
    if [op(node) for node in nodes] != ["IsNaN", "Where"]:
        return None
    test, choice = nodes
    is_guard = choice.inputs[0] is test.outputs[0] and number(choice.inputs[1]) == 0 and choice.graph is value.graph
    return (test, choice) if is_guard else None


@dataclass(frozen=True)
class Mask:
    """`scale * value` is added to the scores, or, with `keeps`, they become `fill` where `value` differs from that."""

    value: ir.Value
    axes: list[Axis]  # Those of the scores, to which it is broadcast.
    scale: float = 1.0
    keeps: bool | None = None
    fill: float = 0.0


@dataclass
class Core:
    nodes: list[ir.Node]
    keys: Axis = field(default_factory=list)
    scale: float = 1.0
    masks: list[Mask] = field(default_factory=list)  # In the order in which they are applied.
    guarded: bool = False  # Whether the model keeps fully masked rows from NaN.
    floor: float = -math.inf  # What the model raises its masked scores to.
    is_causal: bool = False  # By a flag, and not by one of the masks.


@dataclass(frozen=True)
class Attention:
    """Q, K and V each come with the tensors that they were rearranged from, nearest first."""

    core: Core
    q: list[View]
    k: list[View]
    v: list[View]
    result: View
    last: ir.Node  # The product with V.
    outer: list[Axis]  # The axes that Q and K share: batch and heads.
    rows: Axis
    depth: Axis
    value_depth: Axis


def match_attention(softmax: ir.Node, builder: FusionBuilder) -> Attention:
    shapes, path = builder.shapes, path_to_product(softmax)
    if path is None:
        raise NearMiss("its scores are more than a scaled and masked product of Q and K")
    first = producer(path[-1][1])
    builder.require_type([first, *(node for node, _ in path[::-1])])
    for node, value in path:
        if builder.readers.only(value) is not node:
            raise NearMiss(f"its scores are also read elsewhere, at {value.name}")

    axes = fresh_axes(builder.dims(softmax.outputs[0]))
    if len(axes) < 3:
        raise NearMiss("it has no batch or head axis, which the fused kernels spread their work over")
    old = builder.opset < 13
    axis = attribute(softmax, "axis", 1 if old else -1)
    if not -len(axes) <= axis < len(axes):  # onnx did not know the rank, or normalising would have refused it.
        raise InputError(
            f"{label(softmax)} has axis {axis}, and its input has {len(axes)} axes; export the model again"
        )
    core = Core([first, softmax], leaves(*axes[axis:]) if old else axes[axis])
    scores = axes
    for step in path[1:]:
        scores = _step_back(core, step, scores, builder)
    q, k, outer, rows, depth = _split_scores(first, scores, core.keys, builder)
    last, weights = _step_forward(core, View(softmax.outputs[0], axes), builder)
    v, result, value_depth = _weigh_values(last, weights, core.keys, builder)
    result = follow(result, builder)
    core.nodes += [last, *result.nodes]
    builder.require_type(core.nodes)
    q_views, k_views = (trace_back(view, softmax, shapes, scales=True) for view in (q, k))
    return Attention(
        core, q_views, k_views, trace_back(v, softmax, shapes), result, last, outer, rows, depth, value_depth
    )


def _step_back(core: Core, step: Link, axes: list[Axis], builder: FusionBuilder) -> list[Axis]:
    """Take in one node between the product and the Softmax. Returns the axes of the scores before it."""
    node, scores = step
    core.nodes.append(node)
    name, others = op(node), [value for value in node.inputs if value is not scores]
    if name not in ("Add", "Clip", "Div", "Max", "Mul", "Where"):
        views = trace_back(View(node.outputs[0], axes), node, builder.shapes)
        if len(views) < 2:
            raise NearMiss(f"{label(node)} mixes the axes of its scores")
        return views[1].axes
    if builder.dims(scores) != builder.dims(node.outputs[0]) or len(others) + 1 != len(node.inputs):
        raise NearMiss(f"{label(node)} repeats its scores")
    if (scaled := scaling(node)) is not None:
        core.scale *= scaled[1]
    elif name == "Add" and others[0] is not None:
        core.masks.insert(0, Mask(others[0], axes, core.scale))
    else:
        fill = number(others[0 if name == "Clip" else -1]) if others else None
        has_more = name != "Where" and any(value is not None for value in others[1:])
        if fill is None or fill * core.scale > MASKING or has_more:
            raise NearMiss(f"{label(node)} does more to its scores than to mask them")
        core.guarded = True
        if name == "Where":
            core.masks.insert(0, Mask(operands(node)[0], axes, keeps=node.inputs[1] is scores, fill=fill * core.scale))
        elif not core.masks:
            core.floor = max(core.floor, fill * core.scale)
    return axes


def _step_forward(core: Core, view: View, builder: FusionBuilder) -> tuple[ir.Node, View]:
    """The product with V, and the weights as it reads them."""
    guard = nan_guard(view.value, builder.readers)
    if guard is not None and builder.dims(guard[1].outputs[0]) == builder.dims(view.value):
        core.nodes += guard
        core.guarded, view = True, replace(view, value=guard[1].outputs[0])
    view = follow(view, builder)
    core.nodes += view.nodes
    reader = builder.readers.only(view.value)
    if reader is None:
        raise NearMiss("its probabilities are read twice, or returned")
    builder.require_type([reader])
    if op(reader) not in PRODUCTS or len(set(reader.inputs)) != 2:
        raise NearMiss(f"{label(reader)} changes its probabilities")
    return reader, view


def _subscripts(node: ir.Node, builder: FusionBuilder) -> tuple[str, str, str]:
    """A letter for each axis of the two operands and of the result, as in an Einsum."""
    equation = "...ij,...jk->...ik" if op(node) == "MatMul" else attribute(node, "equation")
    terms = subscripts(equation, [len(builder.dims(value)) for value in node.inputs])
    if terms is not None and all(len(set(term)) == len(term) for term in terms):
        letters = "".join(terms)
        if all(letters.count(letter) > 1 for letter in letters):
            return terms[0], terms[1], terms[2]
    raise NearMiss(f"{label(node)} is no plain product of matrices")


def _operand(value: ir.Value, letters: str, meanings: dict[str, Axis], builder: FusionBuilder) -> View:
    """An operand of a product. Letters that have no meaning yet get a new factor."""
    dims: Dims = builder.dims(value)
    for letter, axis in zip(letters, fresh_axes(dims), strict=True):
        meanings.setdefault(letter, axis)
    axes = broadcast_axes([meanings[letter] for letter in letters], dims, builder.shapes)
    if axes is None:
        raise NearMiss("Q, K and V cannot be shown to agree in their sizes")
    return View(value, axes)


def _split_scores(
    node: ir.Node, axes: list[Axis], keys: Axis, builder: FusionBuilder
) -> tuple[View, View, list[Axis], Axis, Axis]:
    """Q, K, the axes that they share, Q's rows, and the depth that they are summed over."""
    a, b, result = _subscripts(node, builder)
    meanings = dict(zip(result, axes, strict=True))
    sides = [
        (letters, _operand(value, letters, meanings, builder))
        for letters, value in zip((a, b), operands(node), strict=True)
    ]
    for (q_letters, q), (k_letters, k) in (sides, sides[::-1]):
        own = [letter for letter in result if letter not in q_letters and not letter.isdigit()]
        if keys and leaves(*(meanings[letter] for letter in own)) == leaves(keys):
            outer = [meanings[each] for each in result if each.isdigit() or (each in q_letters and each in k_letters)]
            rows = [factor for factor in leaves(*axes) if factor not in leaves(keys, *outer)]
            return q, k, outer, rows, leaves(*(meanings[letter] for letter in q_letters if letter not in result))
    raise NearMiss("its Softmax does not run over the keys")


def _weigh_values(node: ir.Node, weights: View, keys: Axis, builder: FusionBuilder) -> tuple[View, View, list[Factor]]:
    """V, the result, and V's depth."""
    a, b, result = _subscripts(node, builder)
    ours, theirs, value = (a, b, operands(node)[1]) if node.inputs[0] is weights.value else (b, a, operands(node)[0])
    meanings = dict(zip(ours, weights.axes, strict=True))
    v = _operand(value, theirs, meanings, builder)
    if leaves(*(meanings[letter] for letter in ours if letter not in result)) != leaves(keys):
        raise NearMiss("its product with V does not run over the keys")
    rows = leaves(*(meanings[letter] for letter in ours if letter not in theirs))
    axes = [meanings[letter] for letter in result]
    if tuple(map(extent, axes)) != builder.dims(node.outputs[0]) or any(factor in v.factors for factor in rows):
        raise NearMiss("Q, K and V cannot be shown to agree in their sizes")
    return v, View(node.outputs[0], axes), leaves(*(meanings[letter] for letter in theirs if letter not in ours))
