"""Questions about nodes and values."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from ..options import LOW_TYPES
from .notes import ORIGINS, Origin

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
TYPE_NAMES = {FLOAT: "fp32"} | {dtype: name for name, dtype in LOW_TYPES.items()}

COMPOSITE_DOMAIN = "amp_convert"  # See ops/composites.py.
_COMPOSITE_OPSET = 23
COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]  # The Transposes that move an image's channels.

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
SHAPE_READERS = frozenset({"Shape", "Size"})
MASKING = -1e4  # A score set this low or lower has no weight beside one that is not.


def op(node: ir.Node | None) -> str:
    """The name that the op lists use: `MatMul`, `com.microsoft.BiasGelu`. Empty for no node."""
    if node is None:
        return ""
    return node.op_type if node.domain in ("", COMPOSITE_DOMAIN) else f"{node.domain}.{node.op_type}"


def opset_of(node: ir.Node, model: ir.Model) -> int:
    return _COMPOSITE_OPSET if node.domain == COMPOSITE_DOMAIN else model.opset_imports.get(node.domain, 1)


def key(node: ir.Node) -> str:
    """What a plan knows a node by: its first output's name, since a node may have none of its own."""
    return next((value.name for value in node.outputs if value.name), "")


def stands_for(*nodes: ir.Node) -> tuple[Origin, ...]:
    """The nodes of the user's model that these came from."""
    found = (ORIGINS.of(node) or [Origin(node.name or key(node), key(node))] for node in nodes)
    return tuple(dict.fromkeys(origin for each in found for origin in each))


def origins(*nodes: ir.Node) -> tuple[str, ...]:
    """The names of those nodes."""
    return tuple(dict.fromkeys(origin.name for origin in stands_for(*nodes)))


def label(node: ir.Node) -> str:
    """The node, in a message."""
    return f"{op(node)} {origins(node)[0]}"


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: each.value for name, each in node.attributes.items()}


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input, or None if it is left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def operand_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands, and for an op that commutes, the two swapped as well."""
    first, second = operands(node)
    return [(first, second), (second, first)] if op(node) in ("Add", "Max", "Min", "Mul") else [(first, second)]


def other_operand(node: ir.Node, value: ir.Value | None) -> ir.Value:
    """Of a node that has two."""
    return operands(node)[1 if node.inputs[0] is value else 0]


def bodies(node: ir.Node) -> Iterator[ir.Graph]:
    for each in node.attributes.data.values():  # Every pass comes here, and the dict is far quicker than its wrapper.
        if each.type == _GRAPH:
            yield each.as_graph()
        elif each.type == _GRAPHS:
            yield from each.as_graphs()


def walk(graph: ir.Graph) -> Iterator[ir.Node]:
    """Every node, each after all that it depends on: a body's nodes come before the node that owns the body."""
    for node in graph:
        if node.attributes.data:
            for body in bodies(node):
                yield from walk(body)
        yield node


def graphs_in(graph: ir.Graph) -> list[ir.Graph]:
    """The graph, and after it all the bodies in it."""
    inner = (each for node in graph if node.attributes.data for body in bodies(node) for each in graphs_in(body))
    return [graph, *inner]


def values_of(*graphs: ir.Graph) -> Iterator[ir.Value]:
    """The inputs, initializers and results of these graphs, without those of their bodies."""
    for graph in graphs:
        yield from dict.fromkeys([*graph.inputs, *graph.initializers.values()])
        yield from (value for node in graph for value in node.outputs)


def is_tensor(value: ir.Value | None, *dtypes: ir.DataType) -> bool:
    """Whether the value is a plain tensor (no sequence or optional) of one of these types."""
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype in dtypes


def is_integer(value: ir.Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_integer()


def is_low(value: ir.Value | None) -> bool:
    """Whether it is an fp16 or bf16 tensor."""
    return is_tensor(value, *LOW_TYPES.values())


def is_transpose(node: ir.Node | None, order: list[int]) -> bool:
    return node is not None and op(node) == "Transpose" and list(attribute(node, "perm", ())) == order


def weight(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The value's tensor, unread, if it is a constant. An initializer that the caller may override is not one."""
    return None if value is None or value.is_graph_input() else value.const_value


def array(value: ir.Value | None, limit: int = 1 << 16) -> np.ndarray | None:
    """The contents of a constant of at most `limit` elements."""
    tensor = weight(value)
    return tensor.numpy() if tensor is not None and tensor.size <= limit else None


def scalar(value: ir.Value | None) -> float | None:
    """The number in a one-element constant."""
    contents = array(value, limit=1)
    return float(contents.item()) if contents is not None and contents.size == 1 else None


def scalar_beside(value: ir.Value | None, other: ir.Value) -> float | None:
    """Like `scalar`, but not for a constant of higher rank, which would broadcast the other operand to that rank."""
    most = rank(other)
    return scalar(value) if (rank(value) or 0) <= (1 if most is None else most) else None


def affine(node: ir.Node | None, read: Callable[[ir.Value], Any] = array) -> tuple[ir.Value, Any, Any] | None:
    """x, the scale and the shift, if the node is arithmetic of x with a constant. `read` gives that one's numbers."""
    name = op(node)
    for place in {"Add": (1, 0), "Div": (1,), "Mul": (1, 0), "Sub": (1, 0)}.get(name, ()):
        assert node is not None
        x, numbers = operands(node)[1 - place], read(operands(node)[place])
        if numbers is None or (name == "Div" and not np.all(numbers)):
            continue
        if name in ("Div", "Mul"):
            return x, numbers if name == "Mul" else 1 / numbers, 0
        if name == "Sub" and place == 0:
            return x, -1, numbers
        return x, 1, numbers if name == "Add" else -numbers
    return None


def squared(node: ir.Node | None) -> ir.Value | None:
    """x, if the node is `x * x` or `x ** 2`."""
    if node is None or op(node) not in ("Mul", "Pow"):
        return None
    x, other = operands(node)
    return x if (other is x if op(node) == "Mul" else scalar_beside(other, x) == 2) else None


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def size(value: ir.Value | None) -> int | None:
    """The number of elements, if every axis is static."""
    return (
        math.prod(value.shape.numpy())
        if value is not None and value.shape is not None and value.shape.is_static()
        else None
    )


def readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that read the value's contents, not just its shape."""
    return [node for node in value.consumers() if op(node) not in SHAPE_READERS]


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the value's contents, if there is no other and the value is no graph's output."""
    nodes = readers(value)
    return nodes[0] if len(nodes) == 1 and not value.is_graph_output() else None


def producer(value: ir.Value | None) -> ir.Node:
    """For a value that is known to have one."""
    node = None if value is None else value.producer()
    assert node is not None
    return node


def reduced_axes(node: ir.Node) -> Any:
    """Those that a reduction lists, in an attribute or a constant input as the opset has it. Otherwise None."""
    return attribute(node, "axes", array(operand(node, 1)))
