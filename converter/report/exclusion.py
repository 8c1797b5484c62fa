"""What else --exclude does to a 16-bit node. It is read off the finished conversion: a plan for each is too dear."""

from collections import defaultdict
from functools import cached_property

import onnx_ir as ir

from ..analysis.flow import float_sources
from ..graph.nodes import bodies, key, origins, stands_for, walk
from ..pipeline.record import Record
from ..precision.selection import names_of
from ..transforms.fuse.shared_cache import SharedAttention


class ExclusionCosts:
    def __init__(self, record: Record) -> None:
        self._record, self._decisions = record, record.plan.decisions
        self._nodes = {key(node): node for node in walk(record.prepared.graph)}
        self._fusions = {name: each for each in record.fusions.outcomes if each.op for name in each.nodes}

    def caution(self, output: str) -> str:
        names = self._decisions[output].nodes
        effects = []
        if (count := len({each for name in names for each in self._named[name]})) > 1:
            effects.append(f"It names {count} nodes that are 16-bit, not only this one.")
        if fusion := next(filter(None, map(self._fusions.get, names)), None):
            effects.append(f"It may undo the fusion into {fusion.op}.")
        if output in self._needed_to_share:
            effects.append("The cache may no longer be shared, in any layer.")
        return " ".join(effects)

    @cached_property
    def _named(self) -> defaultdict[str, set[str]]:
        """The 16-bit nodes that each name takes: those that answer to it, and all in their bodies."""
        low = (each for each in self._nodes.values() if self._decisions[key(each)].is_low)
        planned = {origin.output: key(node) for node in low for origin in stands_for(node)}
        named: defaultdict[str, set[str]] = defaultdict(set)
        for node in walk(self._record.original.graph):
            taken = (key(each) for each in (node, *(inner for body in bodies(node) for inner in walk(body))))
            moved = {planned[each] for each in taken if each in planned}
            for name in names_of(node):
                named[name] |= moved
        return named

    @cached_property
    def _needed_to_share(self) -> set[str]:
        """The nodes of the attention ops that append to the cache, and those whose fp32 results would widen them."""
        inside = {name for name, each in self._fusions.items() if each.kind == SharedAttention.kind}
        pending: list[ir.Node] = [node for node in self._nodes.values() if inside.intersection(origins(node))]
        found: set[str] = set()
        while pending:
            if (name := key(node := pending.pop())) not in found:
                found.add(name)
                if self._decisions[name].rule == "follows":
                    pending += (maker for value in float_sources(node) if (maker := value.producer()) is not None)
        return found
