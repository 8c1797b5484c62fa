"""A decoder's cache, told from its use: what comes out with more behind it, and the keys and values of attention."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ..graph.nodes import SHAPE_READERS, op, operand, operands, rank, readers, scalar, walk, weight
from ..ops import CACHE_SLOTS, MOVEMENT
from .cache import cached
from .flow import Owners, is_plain


@dataclass(frozen=True)
class Caches:
    pasts: dict[ir.Value, ir.Value | None]
    """Each input, and the output that is fed back to it. An encoder's keys may have none."""
    growing: tuple[ir.Value, ...]
    """The inputs that come out again with the new tokens behind them."""
    presents: tuple[ir.Value, ...]

    @property
    def values(self) -> list[ir.Value]:
        return [*self.pasts, *self.presents]


@cached
def caches_of(model: ir.Model) -> Caches:
    graph = model.graph
    inputs, outputs = (list(filter(_may_be_cache, each)) for each in (graph.inputs, graph.outputs))
    if not outputs:
        return Caches({}, (), ())
    owners, attended = Owners(model), _attended(model)
    grown = {value: found for value in inputs if (found := _grown(value, outputs, attended, owners)) is not None}
    moved = {each for value in attended for each in owners.copies(value)}
    # Keys that are only read are a cache only beside one that grows. Otherwise they are the model's data.
    fixed = [value for value in inputs if grown and value not in grown and value in attended]
    given = {each for value in inputs if value not in grown for each in owners.copies(value)}
    others = [value for value in outputs if value in moved and value not in grown.values() and value not in given]
    pairs = grown | dict(zip(fixed, others if len(others) == len(fixed) else [None] * len(fixed), strict=True))
    presents = tuple(value for value in outputs if value in others or value in grown.values())
    return Caches({value: pairs[value] for value in inputs if value in pairs}, tuple(grown), presents)


def _may_be_cache(value: ir.Value) -> bool:
    is_float = isinstance(value.type, ir.TensorType) and value.dtype is not None and value.dtype.is_floating_point()
    return is_float and not value.is_initializer() and rank(value) not in (0, 1, 2)


def _grown(value: ir.Value, outputs: list[ir.Value], attended: set[ir.Value], owners: Owners) -> ir.Value | None:
    copies = owners.copies(value)
    ends = [
        node.outputs[result]
        for each in copies
        for node, index in each.uses()
        if (result := CACHE_SLOTS.get(op(node), {}).get(index, len(node.outputs))) < len(node.outputs)
    ]
    first = [each for node in readers(value) for each in (readers(node.outputs[0]) if op(node) == "Cast" else [node])]
    if value in attended or all(op(node) == "Concat" for node in first):
        ends += [each for each in copies if op(each.producer()) == "Concat"]
    returned = {each for end in ends for each in owners.copies(end)}
    return next((each for each in outputs if each in returned and rank(each) in (None, rank(value))), None)


def _attended(model: ir.Model) -> set[ir.Value]:
    """The keys and values of each attention, and all that they are moved or scaled from."""
    pending = [value for node in walk(model.graph) for value in _keys_and_values(node) if value is not None]
    found = set(pending)
    for value in pending:
        node = value.producer()
        if node is None or op(node) == "Where":
            continue
        is_scaled = op(node) in ("Div", "Mul") and any(map(_is_number, node.inputs))
        sources = operands(node)[: None if is_scaled or op(node) == "Concat" else op(node) in MOVEMENT | {"Cast"}]
        fresh = [each for each in sources if each not in found and weight(each) is None]
        found.update(fresh)
        pending += fresh
    return found


def _is_number(value: ir.Value | None, depth: int = 8) -> bool:
    """An export may work its scale out from a shape."""
    if value is None or (node := value.producer()) is None or not depth:
        return scalar(value) is not None
    return op(node) in SHAPE_READERS or all(_is_number(each, depth - 1) for each in operands(node)[:2])


def _keys_and_values(node: ir.Node) -> Iterator[ir.Value | None]:
    if op(node) in CACHE_SLOTS:
        yield from node.inputs[1:3]
        yield from (node.outputs[each] for each in CACHE_SLOTS[op(node)].values() if each < len(node.outputs))
    is_product = op(node) in ("Einsum", "MatMul") and weight(operand(node, 1)) is None
    if is_product and any(_is_near_softmax(node, forward=each) for each in (True, False)):
        yield operand(node, 1)


def _is_near_softmax(product: ir.Node, *, forward: bool) -> bool:
    """Whether it makes the scores, or else reads the probabilities."""
    nodes: list[ir.Node | None] = [product]
    for node in nodes:
        if node is None or len(nodes) > 32 or (node is not product and not is_plain(node)):
            continue
        if op(node) == "Softmax":
            return True
        earlier = (
            operands(node)[:1]
            if node is product
            else [each for each in operands(node) if each.dtype == product.outputs[0].dtype or op(node) == "Cast"]
        )
        nodes += readers(node.outputs[0]) if forward else [each.producer() for each in earlier]
    return False
