"""A ramp that is cut to [0, 1], however it is written: `Clip(x + 3, 0, 6) / 6`, alone or as hard-swish's gate."""

import math

import onnx_ir as ir

from ...graph.nodes import (
    FLOAT,
    affine,
    attribute,
    is_tensor,
    op,
    operand,
    operand_orders,
    operands,
    other_operand,
    producer,
    scalar,
    scalar_beside,
    sole_reader,
    stands_for,
)
from ..driver import NearMiss, Rewrite
from .base import Canonicalization, made_from

_REACH = 3


class HardSigmoid(Canonicalization):
    kind, roots, phase = "hard sigmoid", ("Clip", "Max", "Min", "Relu"), 1

    def rewrite(self, node: ir.Node) -> Rewrite | None:
        if not is_tensor(node.outputs[0], FLOAT) or (cut := clipped(node)) is None:
            return None
        (x, low, high), nodes = cut, [node]
        if (earlier := x.producer()) is not None and sole_reader(x) is node and (cut := clipped(earlier)) is not None:
            x, low, high, nodes = cut[0], max(low, cut[1]), min(high, cut[2]), [earlier, node]
            if cut[1] > high or cut[2] < low:
                return None
        if low != 0 or not 0 < high < math.inf:
            return None
        slope, offset = 1.0, 0.0
        for _ in range(_REACH):
            if sole_reader(x) is not nodes[0] or (step := _line(x.producer())) is None:
                break
            nodes.insert(0, producer(x))
            x, slope, offset = step[0], slope * step[1], offset + slope * step[2]
        if not offset or (rest := _to_unit_height(node.outputs[0], high, x)) is None:
            return None
        nodes, gated = [*nodes, *rest[0]], rest[1]
        if any(each.graph is not node.graph for each in nodes):
            return None
        if len({origin.output in self.held for origin in stands_for(*nodes)}) > 1:
            raise NearMiss("the plan keeps only a part of it in fp32")
        add = self.builder.at(nodes[-1]).add
        gate = made_from(nodes, add("HardSigmoid", x, shape=x.shape, alpha=slope / high, beta=offset / high))
        return self.folded(nodes, nodes[-1], gate if gated is None else add("Mul", gated, gate))


def clipped(node: ir.Node) -> tuple[ir.Value, float, float] | None:
    """The operand, and the bounds that the node holds it to."""
    x, *others = operands(node)
    if op(node) == "Relu":
        return x, 0, math.inf
    if op(node) == "Clip":
        low, high = (
            attribute(node, name, default) if operand(node, index) is None else scalar(node.inputs[index])
            for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf))
        )
        return None if low is None or high is None else (x, low, high)
    for data, bound in operand_orders(node) if op(node) in ("Max", "Min") and len(others) == 1 else ():
        if (number := scalar_beside(bound, data)) is not None:
            return (data, number, math.inf) if op(node) == "Max" else (data, -math.inf, number)
    return None


def _line(node: ir.Node | None) -> tuple[ir.Value, float, float] | None:
    """The operand, slope and offset of arithmetic with one number."""
    found = affine(node, lambda constant: scalar_beside(constant, other_operand(node, constant)) if node else None)
    return found if found and found[1] and math.isfinite(found[1] + found[2]) else None


def _to_unit_height(value: ir.Value, height: float, x: ir.Value) -> tuple[list[ir.Node], ir.Value | None] | None:
    """The nodes that divide the ramp by its height, and what it is multiplied by on the way."""
    nodes: list[ir.Node] = []
    gated = None
    while not math.isclose(height, 1, rel_tol=2e-6):
        if len(nodes) > _REACH or (reader := sole_reader(value)) is None:
            return None
        if (step := _line(reader)) is not None and not step[2]:
            height *= step[1]
        elif op(reader) == "Mul" and gated is None and reader.inputs[0] is not reader.inputs[1]:
            gated = operands(reader)[reader.inputs[0] is value]
            if sole_reader(gated) is reader and (step := _line(gated.producer())) and step[0] is x and not step[2]:
                nodes.append(producer(gated))  # As in `x / 6 * Clip(x + 3, 0, 6)`.
                gated, height = x, height * step[1]
        else:
            return None
        nodes.append(reader)
        value = reader.outputs[0]
    return nodes, gated
