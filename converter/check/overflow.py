"""The proof that no 16-bit tensor of a model overflows, or the tensors for which there is none."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.bounds import Bounds
from ..analysis.flow import downstream
from ..analysis.roles import roles_of
from ..graph.metadata import DTYPE, marked_target
from ..graph.nodes import (
    FLOAT,
    FLOAT16,
    attribute,
    graphs_in,
    is_integer,
    is_low,
    is_tensor,
    op,
    operands,
    stands_for,
    walk,
    weight,
)
from ..options import LOW_TYPES, Options
from ..samples.generate import InputRanges
from ..targets import TARGETS, Target
from ..transforms.normalise import normalised_copy
from .verdict import Verdict

_NAMED = 3


class Unproved(NamedTuple):
    value: ir.Value
    excess: float
    """Its bound, as a multiple of the largest number that it can hold. Infinite if it has no bound."""
    inside: str = ""
    """What its kernel stores, if that is what may overflow."""


@dataclass(frozen=True)
class Proof:
    original: ir.Model
    model: ir.Model
    bounds: Bounds
    unproved: tuple[Unproved, ...]
    """In the order of the graph."""
    ranges: InputRanges
    masks: tuple[str, ...]
    """The inputs that are taken to hold zeros and ones."""

    @property
    def loose(self) -> list[Unproved]:
        """Those that have a bound, which is past the limit."""
        return [each for each in self.unproved if each.excess < math.inf]

    def summary(self, verdict: Verdict) -> dict[str, Any]:
        return {
            "proved": not self.unproved,
            "text": self._doubt(verdict) if self.unproved else self._claim(),
            "unproved": len(self.unproved),
            "first": self._name(self.unproved[0].value) if self.unproved else "",
            "ranges": {name: list(map(float, ends)) for name, ends in premises(self.ranges, self.masks).items()},
        }

    def _name(self, value: ir.Value) -> str:
        """The nearest that the original has."""
        graph = self.original.graph
        names = {each.name for each in (*graph.inputs, *(each for node in walk(graph) for each in node.outputs))}
        while value.name not in names and (node := value.producer()) is not None and operands(node):
            if (origin := stands_for(node)[-1].output) in names:
                return origin
            value = operands(node)[0]
        return str(value.name)

    def _claim(self) -> str:
        stated = [f"{name!r} from {low:g} to {high:g}" for name, (low, high) in self.ranges.items()]
        scope = f"inputs within their ranges: {', '.join(stated)}" if stated else "every input"
        masks = f" (with a mask of zeros and ones in {', '.join(map(repr, self.masks))})" if self.masks else ""
        return f"proved impossible for {scope}{masks}"

    def _doubt(self, verdict: Verdict) -> str:
        if all(each.value.dtype == ir.DataType.BFLOAT16 for each in self.unproved):
            return "not proved, but bf16 has nearly the whole range of fp32"
        first, count = self.unproved[0], len(self.unproved)
        subject, verb = ("1 tensor", "rests") if count == 1 else (f"{count} tensors", "rest")
        is_sampled = verdict.errors and verdict.status != "failed"
        state = f"{subject} {verb} on samples" if is_sampled else f"not ruled out for {subject}"
        start = f"{state}; the first is {self._name(first.value)!r}"
        if first.excess < math.inf:
            part = f"{first.inside} are" if first.inside.endswith("s") else f"{first.inside or 'size'} is"
            return f"{start}, whose {part} bounded only by {first.excess * _limit(first.value):.1e}"
        free = [each for each in self.model.graph.inputs if is_tensor(each, FLOAT, FLOAT16) and not weight(each)]
        names = [repr(each.name) for each in free if each.name not in self.ranges and _leads_to(each, first.value)]
        remedy = f" (a --range for {', '.join(names)} may give one)" if 0 < len(names) <= _NAMED else ""
        return f"{start}, which has no bound{remedy}"


def _leads_to(source: ir.Value, value: ir.Value) -> bool:
    return value is source or value.producer() in downstream([source])


def masks_of(original: ir.Model, ranges: InputRanges) -> tuple[str, ...]:
    roles = roles_of(original).items()
    found = (value for value, role in roles if role.kind == "mask" and role.is_proven and is_integer(value))
    return tuple(str(value.name) for value in found if value.name not in ranges)


def premises(ranges: InputRanges, masks: tuple[str, ...]) -> Mapping[str, tuple[float, float]]:
    return {**dict.fromkeys(masks, (0, 1)), **ranges}


def prove(original: ir.Model, model: ir.Model, target: Target, ranges: InputRanges) -> Proof:
    """Both models are normalised."""
    masks = masks_of(original, ranges)
    bounds = Bounds(model, target, premises(ranges, masks))
    return Proof(original, model, bounds, tuple(_unproved(model, bounds)), ranges, masks)


def prove_any(original: ir.Model, converted: ir.Model, ranges: InputRanges, provider: str | None) -> Proof:
    """For any converter's result. An infinite constant that the original lacks has overflowed already."""
    model = normalised_copy(converted)
    named = (each for each in TARGETS.values() if any(one.name == provider for one in each.providers))
    proof = prove(original, model, next(named, None) or marked_target(model) or TARGETS[Options.target], ranges)
    if DTYPE.of(model) or not (infinite := _infinities(model)):
        return proof
    own = {value.name: places for value, places in _infinities(original).items()}
    names = {name for graph in graphs_in(original.graph) for name in graph.initializers}

    def is_lost(value: ir.Value) -> bool:
        twins = [own.get(value.name, np.empty(0))] if value.name in names else own.values()
        return not any(np.array_equal(infinite[value], each) for each in twins)

    lost = filter(is_lost, infinite)
    return replace(proof, unproved=(*(Unproved(value, math.inf) for value in lost), *proof.unproved))


def _infinities(model: ir.Model) -> dict[ir.Value, np.ndarray]:
    """Where each constant that has any is infinite."""
    tensors = {value: weight(value) for graph in graphs_in(model.graph) for value in graph.initializers.values()}
    tensors |= {
        node.outputs[0]: attribute(node, "value") for node in walk(model.graph) if op(node) == "ConstantOfShape"
    }
    floats = ((value, each) for value, each in tensors.items() if each is not None and each.dtype.is_floating_point())
    return {value: places for value, each in floats if (places := np.isinf(each.numpy())).any()}


def _limit(value: ir.Value) -> float:
    return float((value.dtype or FLOAT16).max)


def _unproved(model: ir.Model, bounds: Bounds) -> Iterator[Unproved]:
    """The result of a custom op may have no known type, and so may be 16-bit."""
    for value in filter(is_low, model.graph.inputs):
        if bounds.peak(value) > _limit(value):  # Its stated range is wider than its type's.
            yield Unproved(value, bounds.peak(value) / _limit(value))
    for node in walk(model.graph):
        inside = bounds.inside.get(node, {})
        for value in node.outputs:
            if value.name and value.dtype in (*LOW_TYPES.values(), None):
                what, peak = max([("", bounds.peak(value)), *inside.items()], key=lambda item: item[1])
                if peak > _limit(value):
                    yield Unproved(value, peak / _limit(value), what if bounds.peak(value) <= _limit(value) else "")
                inside = {}
