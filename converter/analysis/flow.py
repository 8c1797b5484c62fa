"""Following the data flow. Each walk visits a node once, however many starting points it has."""

from collections.abc import Callable, Container, Iterable

import onnx_ir as ir

from ..graph.nodes import FLOAT, SHAPE_READERS, bodies, op, operands, readers, walk
from ..ops import HEAVY, MOVEMENT, NORMS

Test = Callable[[ir.Node], bool]


def sources(node: ir.Node) -> list[ir.Value]:
    """What a node's results are made of: its inputs, and what its bodies return."""
    return [*operands(node), *(value for body in bodies(node) for value in body.outputs)]


def float_sources(node: ir.Node) -> list[ir.Value]:
    return [value for value in sources(node) if value.dtype == FLOAT]


def upstream(
    starts: Iterable[ir.Value | None], through: Test, follow: Callable[[ir.Node], list[ir.Value]] = float_sources
) -> dict[ir.Node, None]:
    """The nodes that lead to these values, as far back as `through` holds, as an ordered set."""
    found: dict[ir.Node, None] = {}
    pending = [value for value in starts if value is not None]
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in found and op(node) not in SHAPE_READERS and through(node):
            found[node] = None
            pending += follow(node)
    return found


def downstream(starts: Iterable[ir.Value], through: Test = lambda _: True) -> dict[ir.Node, None]:
    """The nodes that these values' contents lead to, as far as `through` holds, as an ordered set."""
    found: dict[ir.Node, None] = {}
    pending = list(starts)
    while pending:
        for node in readers(pending.pop()):
            if node not in found and through(node):
                found[node] = None
                pending += node.outputs
    return found


def learned(model: ir.Model) -> dict[ir.Node, None]:
    """The nodes that come after a heavy op."""
    return downstream(value for node in walk(model.graph) if op(node) in HEAVY for value in node.outputs)


def components(nodes: Iterable[ir.Node], links: Iterable[tuple[ir.Node | None, ir.Node | None]]) -> list[list[ir.Node]]:
    """The nodes in groups that the links join. A link to any other node joins nothing."""
    neighbours: dict[ir.Node | None, list[ir.Node]] = {node: [] for node in nodes}
    for one, other in links:
        if one is not None and other is not None and one in neighbours and other in neighbours:
            neighbours[one].append(other)
            neighbours[other].append(one)
    groups, seen = [], set()
    for start in filter(None, neighbours):
        if start not in seen:
            seen.add(start)
            groups.append(group := [start])
            for node in group:
                group += (fresh := [each for each in dict.fromkeys(neighbours[node]) if each not in seen])
                seen.update(fresh)
    return groups


def leading_to_layers(model: ir.Model, through: Container[str]) -> set[ir.Node]:
    """The heavy ops, and the nodes of these ops whose results go nowhere else."""
    found: set[ir.Node] = set()
    for node in reversed(list(walk(model.graph))):
        if op(node) in HEAVY or (op(node) in through and is_read_only_by(node, found)):
            found.add(node)
    return found


def is_read_only_by(node: ir.Node, nodes: set[ir.Node]) -> bool:
    return all(not value.is_graph_output() and nodes.issuperset(readers(value)) for value in node.outputs)


def feature_makers(model: ir.Model) -> set[ir.Node]:
    """The convolutions, and what follows them up to the next layer or norm."""
    layers = [node for node in walk(model.graph) if op(node) == "Conv"]
    return {*layers, *downstream((node.outputs[0] for node in layers), is_plain)}


def is_plain(node: ir.Node) -> bool:
    """Not a learned layer or a norm: where a rule that protects a computation takes it to begin."""
    return op(node) not in HEAVY and op(node) not in NORMS


class Owners:
    """The node that each body belongs to."""

    def __init__(self, model: ir.Model) -> None:
        self._owners = {body: node for node in walk(model.graph) for body in bodies(node)}

    def of(self, graph: ir.Graph | None) -> ir.Node | None:
        return None if graph is None else self._owners.get(graph)

    def returned_as(self, value: ir.Value) -> list[ir.Value]:
        """The results of an If for which one of its branches returns this value."""
        owner = self.of(value.graph) if value.is_graph_output() else None
        if owner is None or value.graph is None or op(owner) != "If":
            return []
        return [result for result, each in zip(owner.outputs, value.graph.outputs, strict=False) if each is value]

    def copies(self, value: ir.Value) -> dict[ir.Value, None]:
        """The value, and all that its entries are moved or cast into, as an ordered set."""
        found, pending = {value: None}, [value]
        for each in pending:
            moves = (
                node
                for node, index in each.uses()
                if op(node) == "Concat" or (op(node) in MOVEMENT | {"Cast"} and bool(index) == (op(node) == "Where"))
            )
            for result in (*(result for node in moves for result in node.outputs), *self.returned_as(each)):
                if result not in found:
                    found[result] = None
                    pending.append(result)
        return found


class Readers:
    """Who reads a value, where that is few nodes. Make one per pass.

    onnx-ir copies a value's whole list of readers for each question, which takes quadratic time on a wide fan-out.
    """

    MOST = 16

    def __init__(self) -> None:
        self._crowded: set[ir.Value] = set()

    def few(self, value: ir.Value) -> list[ir.Node] | None:
        """The nodes that read the value's contents. None if it is an output, or has too many for a pattern."""
        if value in self._crowded or len(value.uses()) > self.MOST:
            self._crowded.add(value)
            return None
        return None if value.is_graph_output() else readers(value)

    def only(self, value: ir.Value) -> ir.Node | None:
        nodes = self.few(value) or []
        return nodes[0] if len(nodes) == 1 and (value.is_initializer() or nodes[0].graph is value.graph) else None

    def is_private(self, value: ir.Value) -> bool:
        """Whether one input of one node is its only use."""
        return self.few(value) is not None and len(value.uses()) == 1


def is_scanned(node: ir.Node, index: int) -> bool:
    """Whether this input is a sequence that a Scan steps through. Its other inputs are states."""
    return op(node) == "Scan" and index >= len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0)
