"""The cost model: what a node costs to run, and which 16-bit regions gain less than their Casts take.

Work is counted in multiply-adds. The rates lie between those of a T4 and an H100.
"""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import NamedTuple

import onnx_ir as ir

from ..analysis.flow import Owners, components
from ..analysis.shapes import Shapes, shapes_of
from ..analysis.shapes.dims import substitute
from ..graph.nodes import (
    FLOAT,
    SHAPE_READERS,
    attribute,
    bodies,
    is_tensor,
    key,
    op,
    operand,
    operands,
    readers,
    scalar,
    walk,
    weight,
)
from ..ops import ELEMENTWISE, HEAVY, MOVEMENT, NORMS, RESHAPES
from .plan import Decision, Ranges, Refusal

# On a GPU, reading and writing an element takes about as long as this many multiply-adds.
_PER_ELEMENT = 100
CASTS_COST_MORE = Refusal("cast-cost", "in 16 bits its region would gain less than its Casts take")
FEWER_CASTS = Refusal("cast-cost", "it takes fewer Casts to go back to fp32 in front of it than behind it")
FEWER_LAUNCHES = Refusal("cast-cost", "from here on, 16 bits would take more launches for Casts than they repay")
_LAUNCH = 5e7
_SAVED_PER_ELEMENT = 25  # For the two bytes that an element no longer moves. A Cast moves six.
_FUSED_LAUNCHES = {"Softmax": 4, "Gelu": 1, **dict.fromkeys(NORMS, 1)}  # What the fusion around each saves.
_PRODUCTS = ("Einsum", "MatMul")
_OPEN_SIZE = 64  # What an open axis or an open number of steps is taken to be: samples are smaller than real inputs.
# A model that gains nowhere, and runs no more Casts than this, has no speed to speak of in either type.
_FEW_CASTS = 16
_LARGER = 64  # The end of a model goes back to fp32 only if it would lose with this many times the data too.


def arithmetic(model: ir.Model, ranges: Ranges) -> dict[str, int]:
    """The multiply-adds of each heavy op that has float32 data, over all the steps of the loops around it."""
    owners, dims = Owners(model), partial(_dims, ranges=ranges)
    nodes = (node for node in walk(model.graph) if op(node) in HEAVY and any(v.dtype == FLOAT for v in node.outputs))
    return {key(node): _runs(node.graph, owners, dims, 1) * multiply_adds(node, dims) for node in nodes}


def costs(model: ir.Model, ranges: Ranges) -> dict[str, int]:
    """Each node's arithmetic and memory traffic together, in multiply-adds."""
    heavy = arithmetic(model, ranges)
    return {
        key(node): heavy.get(key(node), 0) + _PER_ELEMENT * math.prod(_dims(node.outputs[0], ranges))
        for node in walk(model.graph)
    }


def _dims(value: ir.Value | None, ranges: Ranges) -> list[int]:
    """As seen on the samples. Without them, a dynamic axis counts as 1."""
    if value is not None and value.name in ranges:
        return list(ranges[str(value.name)].shape) or [1]
    return [dim if isinstance(dim, int) else 1 for dim in (value and value.shape) or [1]]


def _runs(graph: ir.Graph | None, owners: Owners, dims: Callable[[ir.Value], list[int]], open_steps: int) -> int:
    """How often its nodes run in one run of the model."""
    if (owner := owners.of(graph)) is None:
        return 1
    steps: float | None = 1
    if op(owner) == "Loop":
        steps = scalar(owner.inputs[0])
    elif op(owner) == "Scan":
        axis = (attribute(owner, "scan_input_axes") or [0])[-1]
        steps = next(iter(dims(operands(owner)[-1])[axis:]), None)
    is_open = steps is None or steps >= 2**31 - 1  # Exporters write "until it stops" as the largest integer.
    return _runs(owner.graph, owners, dims, open_steps) * (open_steps if is_open else max(int(steps or 1), 1))


def multiply_adds(node: ir.Node, dims: Callable[[ir.Value | None], list[int]]) -> int:
    data, weights, result = map(dims, (operand(node, 0), operand(node, 1), node.outputs[0]))
    match op(node):
        case "Conv" | "DeformConv":
            return math.prod(result) * math.prod(weights[1:])
        case "ConvTranspose":
            return math.prod(data) * math.prod(weights[1:])
        case "LSTM" | "GRU" | "RNN":
            return math.prod(data[:2]) * (math.prod(weights) + math.prod(dims(operand(node, 2))))
        case "Einsum" if len(node.inputs) == 2 and "." not in attribute(node, "equation"):
            letters = attribute(node, "equation").partition("->")[0].replace(" ", "").replace(",", "")
            return math.prod(dict(sorted(zip(letters, [*data, *weights], strict=False))).values())
        case "Gemm" if attribute(node, "transA", 0):
            return math.prod(result) * data[0]
        case "MatMul" if len(result) == 1 and len(weights) == 2:
            return math.prod(data[:-1]) * math.prod(weights)
    return math.prod(result) * data[-1]


class _Region(NamedTuple):
    nodes: list[ir.Node]
    gain: float
    """Less the cost of its Casts. Infinite where the user asked for 16 bits, or a size is not known."""
    casts: float
    """How many run in one run of the model."""


class Payoff:
    """Weighs what each 16-bit region saves against the Casts around it."""

    def __init__(self, model: ir.Model, ranges: Ranges, chosen: Container[str], low_io: Container[ir.Value]) -> None:
        self.model, self.ranges, self.chosen, self.low_io = model, ranges, chosen, low_io
        self.owners, self._dims = Owners(model), cache(self._sizes)
        self._runs = cache(partial(_runs, owners=self.owners, dims=self._dims, open_steps=_OPEN_SIZE))

    @cached_property
    def shapes(self) -> Shapes:
        return shapes_of(self.model)

    def losers(self, decisions: Mapping[ir.Node, Decision]) -> tuple[list[ir.Node], bool]:
        """The nodes that go back to fp32, and whether all would, but for the model's being so small."""
        low = [node for node, each in decisions.items() if each.is_low]
        regions = [self._weigh(each, decisions) for each in _joined(low, decisions)]
        lost = [each for each in regions if each.gain < 0]
        matters = any(0 < each.gain < math.inf for each in regions) or sum(each.casts for each in lost) > _FEW_CASTS
        if matters:
            return [node for each in lost for node in each.nodes], False
        return [], len(lost) == len(regions) > 0

    def forked_tails(self, decisions: Mapping[ir.Node, Decision], with_products: bool) -> list[ir.Node]:
        """The last nodes of a region, where it forks into more Casts than those nodes repay.

        `with_products` looks for tails that have a product of two computed tensors, as linear attention does.
        """
        tail: dict[ir.Node, None] = {}
        for node, decision in reversed(list(decisions.items())):
            low_readers = (each for value in node.outputs for each in readers(value) if decisions[each].is_low)
            may_widen = self._may_widen(node, decision, decisions, with_products)
            if may_widen and all(each in tail for each in low_readers):
                tail[node] = None
        layers = (node for node, each in decisions.items() if each.is_low and op(node) in HEAVY)
        if with_products and all(node in tail for node in layers):
            return []
        found = []
        for nodes in _joined(list(tail), decisions):
            reads = dict.fromkeys(each for node in nodes for each in _low_reads(node, decisions[node]))
            results = {node.outputs[index] for node in nodes for index in decisions[node].low_outputs}
            entries = [each for each in reads if each not in results and _is_made_low(each, decisions)]
            before = [each for each in entries if not any(self._wide_reads(each, decisions))]
            behind = [each for each in results if any(self._wide_reads(each, decisions))]
            if not entries or len(before) >= len(behind):
                continue
            if with_products and not any(op(node) in _PRODUCTS for node in nodes):
                continue
            # These ops cost in fp32 what they did in the original, so no size makes up for further launches.
            light = [node for node in nodes if _is_light(node) or (with_products and op(node) not in _PRODUCTS)]
            ignored = math.fsum(self._saving(node, decisions[node]) for node in light)
            if light == nodes or self._weigh(nodes, decisions).gain - ignored + self._cost(before) < 0:
                found += nodes
        return found

    def costly_end(
        self, decisions: Mapping[ir.Node, Decision], most_casts: int, kept: Container[ir.Node]
    ) -> list[ir.Node]:
        """The fewest of the last 16-bit nodes without which at most so many Casts run. Empty if too much would go.

        Half of the arithmetic stays, and all up to the last of `kept`. No end goes that would gain on larger inputs.
        """
        low = [node for node, each in decisions.items() if each.is_low]
        # What each node adds to the Casts that run and to the time that is saved, if those before it are 16-bit.
        more_casts, more_saved = [0.0] * (len(low) + 1), [*(self._saving(node, decisions[node]) for node in low), 0]
        for value, (first, last) in self._cast_spans(low, decisions).items():
            for index, sign in ((first, 1), (last, -1)):
                more_casts[index] += sign * self._runs(value.graph)
                more_saved[index] -= sign * self._traffic(value)
        casts, saved = (list(accumulate(each[:-1])) for each in (more_casts, more_saved))
        work = list(accumulate(map(self._work, low)))
        for index, node in reversed(list(enumerate(low))):
            is_loss = _LARGER * (saved[-1] - saved[index]) <= _LAUNCH * (casts[-1] - casts[index])
            if casts[index] <= most_casts and is_loss and 2 * work[index] >= work[-1] > 0:
                return low[index + 1 :]
            if node in kept or self._must_stay(node, decisions[node]):
                break
        return []

    def _cast_spans(self, low: list[ir.Node], decisions: Mapping[ir.Node, Decision]) -> dict[ir.Value, tuple[int, int]]:
        """Going through `low`: the place from which on each value is cast, and that from which it no longer is."""
        spans: dict[ir.Value, tuple[int, int]] = {}
        for index, node in enumerate(low):
            for value in () if op(node) in (*SHAPE_READERS, "Cast") else _low_reads(node, decisions[node]):
                if value in spans:
                    spans[value] = (spans[value][0], max(spans[value][1], index))
                elif weight(value) is None:
                    spans[value] = (index, len(low))
            for value in (node.outputs[each] for each in decisions[node].low_outputs):
                spans[value] = (index, len(low) if any(self._wide_reads(value, decisions)) else index)
        return spans

    def _may_widen(
        self, node: ir.Node, decision: Decision, decisions: Mapping[ir.Node, Decision], with_products: bool
    ) -> bool:
        """Not what a fusion may take in: a norm, or a layer's bias."""
        is_free = decision.rule == "follows" or (
            with_products and op(node) in _PRODUCTS and op(node) not in self.chosen
        )
        if not decision.is_low or not is_free or op(node) in (*_FUSED_LAUNCHES, *SHAPE_READERS, "If"):
            return False
        owners = (self.owners.of(value.graph) for value in node.outputs if value.is_graph_output())
        is_returned_low = any(owner is not None and decisions[owner].is_low for owner in owners)
        reads = (each for each in _low_reads(node, decision) if not with_products or scalar(each) is None)
        has_weights = op(node) != "Pad" and any(map(weight, reads))
        return not is_returned_low and not has_weights

    def _cost(self, casts: Iterable[ir.Value]) -> float:
        return math.fsum(self._runs(each.graph) * _LAUNCH + self._traffic(each) for each in casts)

    def _traffic(self, cast: ir.Value) -> float:
        return self._runs(cast.graph) * 3 * _SAVED_PER_ELEMENT * math.prod(self._dims(cast))

    def _weigh(self, region: list[ir.Node], decisions: Mapping[ir.Node, Decision]) -> _Region:
        gain, casts = 0.0, set()
        for node in region:
            decision = decisions[node]
            reads, results = _low_reads(node, decision), [node.outputs[index] for index in decision.low_outputs]
            if self._must_stay(node, decision):
                return _Region(region, math.inf, 0)
            casts |= {each for each in reads if weight(each) is None and not _is_made_low(each, decisions)}
            casts |= {each for each in results if any(self._wide_reads(each, decisions))}
            gain += self._saving(node, decision) + self._runs(node.graph) * _LAUNCH * _FUSED_LAUNCHES.get(op(node), 0)
        return _Region(region, gain - self._cost(casts), sum(self._runs(each.graph) for each in casts))

    def _must_stay(self, node: ir.Node, decision: Decision) -> bool:
        """Whether the user asked for it in 16 bits, or a size is not known."""
        values = _low_values(node, decision)
        return op(node) in self.chosen or any(each in self.low_io or not self._dims(each) for each in values)

    def _saving(self, node: ir.Node, decision: Decision) -> float:
        """What the node's own kernel saves in 16 bits."""
        if op(node) in (*RESHAPES, *SHAPE_READERS, "If"):
            return 0
        moved = sum(math.prod(self._dims(each)) for each in _low_values(node, decision))
        return self._runs(node.graph) * (self._work(node) + _SAVED_PER_ELEMENT * moved)

    def _work(self, node: ir.Node) -> int:
        return multiply_adds(node, lambda value: self._dims(value) or [1]) if op(node) in HEAVY else 0

    def _wide_reads(self, value: ir.Value, decisions: Mapping[ir.Node, Decision]) -> Iterator[bool]:
        for node, index in value.uses():
            yield op(node) not in (*SHAPE_READERS, "Cast") and index not in decisions[node].low_inputs
        if value.is_graph_output():
            owner = self.owners.of(value.graph)
            yield owner is None or not decisions[owner].is_low

    def _sizes(self, value: ir.Value | None) -> list[int]:
        """Empty if not even the rank is known."""
        seen = self.ranges[str(value.name)].shape if value is not None and value.name in self.ranges else ()
        is_fixed = value is not None and value.shape == seen
        if is_fixed or (dims := self.shapes[value]) is None:
            return list(seen) or [1] * is_fixed
        sizes = (substitute(dim, lambda _: _OPEN_SIZE) for dim in dims)
        assumed = [size if isinstance(size, int) else 0 for size in sizes]
        return list(max(assumed, seen or assumed, key=math.prod)) or [1]


def _is_light(node: ir.Node) -> bool:
    return op(node) in MOVEMENT or op(node) in ELEMENTWISE


def _joined(nodes: list[ir.Node], decisions: Mapping[ir.Node, Decision]) -> list[list[ir.Node]]:
    """The nodes in connected groups. The readers of one tensor share its Cast, so they are connected too."""
    reads = [(node, each) for node in nodes for each in _low_reads(node, decisions[node]) if weight(each) is None]
    last = {value: node for node, value in reads}
    return components(nodes, ((node, other) for node, value in reads for other in (value.producer(), last[value])))


def _low_reads(node: ir.Node, decision: Decision) -> list[ir.Value]:
    values = [node.inputs[index] for index in decision.low_inputs]
    values += [body.outputs[index] for body in bodies(node) for index in decision.low_outputs]
    values += [value for value in operands(node) if op(node) in (*SHAPE_READERS, "Cast") and is_tensor(value, FLOAT)]
    return [value for value in values if value is not None]


def _low_values(node: ir.Node, decision: Decision) -> list[ir.Value]:
    return [*_low_reads(node, decision), *(node.outputs[index] for index in decision.low_outputs)]


def _is_made_low(value: ir.Value, decisions: Mapping[ir.Node, Decision]) -> bool:
    return (maker := value.producer()) is not None and value.index() in decisions[maker].low_outputs
