"""A decoder whose past and present may be one buffer. Either every layer takes that form, or none does."""

from collections.abc import Iterable

import onnx_ir as ir

from ....analysis.caches import Caches
from ....analysis.flow import upstream
from ....analysis.shapes import shapes_of
from ....analysis.shapes.dims import unknowns
from ....graph.guards import is_size_guard
from ....graph.metadata import SharedCache
from ....graph.nodes import label, op, operands, readers, walk
from ....ops.attention import GROUP_QUERY_ATTENTION
from ...driver import NearMiss, Outcome
from .grouped import SharedAttention
from .guard import guard

__all__ = ["SharedAttention", "guard", "require_possible", "shared_form"]

_GRID_LIMIT = 65535


def require_possible(model: ir.Model, caches: Caches) -> None:
    if not caches.growing:
        raise NearMiss("it has no past that it returns with the new tokens behind it")
    if any(op(node) == GROUP_QUERY_ATTENTION for node in walk(model.graph)):
        raise NearMiss("its attention is GroupQueryAttention already, which is left as it is")
    if any(node.graph is not model.graph for value in caches.growing for node in readers(value)):
        raise NearMiss("its cache is read inside a branch, which no CUDA graph can hold")
    if model.opset_imports.get("", 0) < 11:
        raise NearMiss("that needs --opset 11")


def shared_form(model: ir.Model, fusion: SharedAttention, outcomes: Iterable[Outcome]) -> SharedCache:
    """After all fusions. Raises NearMiss if a buffer that is not full would change the results."""
    if misses := [each for each in outcomes if each.kind == fusion.kind and each.why]:
        raise NearMiss(f"at {misses[0].nodes[0]}, {misses[0].why}")
    steps, pasts = fusion.steps, fusion.caches.growing
    for value in pasts:
        nodes = readers(value)
        if [op(node) for node in nodes] != [GROUP_QUERY_ATTENTION] or any(each.uses() for each in nodes[0].outputs[1:]):
            raise NearMiss(f"{value.name!r} is not the cache of one plain attention alone")
    shapes = shapes_of(model)
    axes = {steps.mask: 1} | dict.fromkeys(pasts, 2)
    lengths = {number for value, axis in axes.items() for number in unknowns((shapes[value] or ())[axis])}
    casts = [node for node in readers(steps.mask) if op(node) == "Cast"]
    own = next((node for node in casts if list(map(op, readers(node.outputs[0]))) == ["ReduceSum"]), None)
    if others := [node for node in readers(steps.mask) if node is not own]:
        raise NearMiss(f"{label(others[0])} reads the mask too")
    guards = upstream((node.inputs[1] for node in model.graph if is_size_guard(node)), lambda _: True, operands)
    for node in (each for each in walk(model.graph) if each not in guards):
        sizes = (
            each for value in operands(node) if value not in fusion.totals for each in shapes.elements(value) or ()
        )
        is_arithmetic = None not in (shapes.elements(node.outputs[0]) or [None])
        if not is_arithmetic and any(each is not None and lengths.intersection(unknowns(each)) for each in sizes):
            raise NearMiss(f"{label(node)} needs the length of the cache, which a shared buffer does not show")
    positions = tuple(str(value.name) for value in steps.positions) if fusion.takes_positions else ()
    longest = min(fusion.longest)
    below_sm80 = min(longest, _GRID_LIMIT) if fusion.is_wide else longest
    return SharedCache(str(steps.mask.name), str(steps.tokens.name), str(pasts[0].name), positions, longest, below_sm80)
