"""The flags that would change a decision.

A way into 16 bits is offered only if the planner, asked, takes it, and if it overrules nothing that the check found.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

import onnx_ir as ir

from amp_lists.signatures import versions

from ..analysis.flow import float_sources, upstream
from ..errors import InputError
from ..graph.nodes import SHAPE_READERS, bodies, key, operands, origins, stands_for, walk
from ..graph.notes import EXCLUDED
from ..ops import HEAVY
from ..options import Options
from ..pipeline import stages
from ..pipeline.driver import variant
from ..pipeline.flags import choice_of, retyped
from ..pipeline.job import Job
from ..pipeline.remedies import tolerance_without_repair, unrepaired
from ..precision.plan import REPAIRED, UNJUDGED, Decision, Plan
from ..precision.rules import RULES
from ..precision.selection import names_of
from ..spelling import flag, unescaped
from ..transforms.fuse.shared_cache import SharedAttention

# Each exclusion that is left out on its own costs one more plan.
_FEW_EXCLUSIONS = 8


class Advice(NamedTuple):
    change: str = ""
    """Empty if no flag can change the precision."""
    caution: str = ""


class _Change(NamedTuple):
    options: Options
    given: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = " ".join(self.given), f"leave out {' '.join(self.dropped)}" if self.dropped else ""
        return ", and ".join(filter(None, parts))


class Adviser:
    def __init__(self, job: Job) -> None:
        self._job, self._options = job, job.options
        self._exclusion_costs, self._what_if = ExclusionCosts(job), WhatIf(job)
        self._nodes = {key(node): node for node in walk(job.prepared.graph)}
        self._guards = {rule.__name__ for rule in RULES} | {each.rule for each in job.constraints.held.values()}
        self._outcome, self._caution = cache(self._plan_by_name), cache(self._side_effects)
        self._lowered, self._retyped = cache(_lowered), cache(_retyped)

    def advice(self, output: str) -> Advice:
        decision = self._job.plan.decisions[output]
        if decision.op in SHAPE_READERS:  # They take either type as it comes.
            return Advice()
        if decision.is_low:
            if self._repaired and decision.op in HEAVY and self._job.plan.low_heavy_ops == 1:
                return Advice()  # A repair that leaves no heavy op in 16 bits is refused.
            return Advice(str(self._exclusion(decision)), self._exclusion_costs.caution(output))
        # What the op's schema forbids, no flag allows.
        if decision.precision != "fp32" or decision.rule == "schema":
            return Advice()
        if output in self._repaired:
            return self._without_repair
        if (change := self._search(output, _Change(self._options), decision, {decision.rule})) is None:
            return Advice()
        return self._inclusion(output, change) or Advice(str(change), self._caution(change.options))

    @cached_property
    def _repaired(self) -> set[str]:
        """The nodes that are fp32 only for the repair's sake: those that it holds, and those that follow them."""
        job = self._job
        if all(each.rule != REPAIRED.rule for each in job.constraints.held.values()):
            return set()
        before = job.planner.plan(unrepaired(job).held).decisions
        return {name for name, each in job.plan.decisions.items() if not each.is_low and before[name].is_low}

    @cached_property
    def _without_repair(self) -> Advice:
        if (tolerance := tolerance_without_repair(self._job)) is None:
            return Advice()
        caution = f"It undoes the whole repair, and the error is then about {self._job.repair_errors[0]:.2g}."
        return Advice(flag("--tolerance", f"{tolerance:g}"), caution)

    @cached_property
    def _refused_ops(self) -> set[str]:
        """The ops of which the check needs some node in fp32. --low would take that node too."""
        decisions, needed = self._job.plan.decisions, set(self._repaired)
        # A node that a rule widens too may still carry the repair's digits.
        for name, node in self._nodes.items() if needed else ():
            makers = (key(maker) for value in float_sources(node) if (maker := value.producer()) is not None)
            if decisions[name].precision == "fp32" and not needed.isdisjoint(makers):
                needed.add(name)
        return {each.op for name, each in decisions.items() if name in needed or each.rule in ("range", UNJUDGED.rule)}

    def _search(self, output: str, start: _Change, now: Decision, met: set[str]) -> _Change | None:
        """One step that makes the node 16-bit or, failing that, steps that each get it past another rule."""
        onward = []
        for step in self._steps(output, start.options, now):
            change = _Change(step.options, start.given + step.given, start.dropped + step.dropped)
            if (after := self._decided(output, change.options)) is None:
                continue
            if after.is_low:
                return change
            if after.rule not in met:
                onward.append((change, after))
        found = (self._search(output, change, after, met | {after.rule}) for change, after in onward)
        return next(filter(None, found), None)

    def _steps(self, output: str, options: Options, now: Decision) -> Iterator[_Change]:
        """First those that undo a choice or remove a cause, then the one that overrules, then the sweeping ones."""
        if options.exclude and (pattern := EXCLUDED.of(self._nodes[output])):
            own = tuple(each for each in options.exclude if unescaped(each) != unescaped(pattern))
            for kept in dict.fromkeys([own, ()] if len(options.exclude) <= _FEW_EXCLUSIONS else [()]):
                dropped = [unescaped(each) for each in options.exclude if each not in kept]
                words = [flag("--exclude", each) for each in dropped]
                yield _Change(
                    replace(options, exclude=kept),
                    dropped=tuple(words) if len(words) <= _FEW_EXCLUSIONS else ("every --exclude",),
                )
            if now.rule == "excluded":
                return
        if options.keep_fp32_weights:
            yield _Change(replace(options, keep_fp32_weights=False), dropped=("--keep-fp32-weights",))
        # Where fp16 needed repair, the coarser type is no way out.
        may_retype = options.dtype == self._options.dtype and not (self._repaired and options.dtype == "fp16")
        other = self._retyped(options) if may_retype else None
        if other and now.rule == "range":
            yield other
        is_lowered = options.lists.kind(now.op) == "lower-precision" and now.op in options.lists.chosen
        if not is_lowered and now.op not in self._refused_ops:
            yield from self._lowered(options, now.op)
        if options.lists_only:
            yield _Change(replace(options, lists_only=False), dropped=("--lists-only",))
        kernels, opset = options.kernels, options.opset or self._job.prepared.opset_imports.get("", 1)
        if now.rule == "kernel" and options.opset == self._options.opset:
            later = range(opset + 1, kernels.max_opset + 1)
            able = (n for n in later if all(kernels.supports(op, n, options.dtype) for op in (now.op, "Cast")))
            if first := next(able, None):
                yield _Change(replace(options, opset=first), (flag("--opset", first),))
        if other:
            yield other

    def _decided(self, output: str, options: Options) -> Decision | None:
        """Under other options the node may be folded into another, so it is also looked for by its name."""
        by_output, by_name = self._outcome(options)
        return by_output.get(output) or by_name.get(self._job.plan.decisions[output].nodes[-1])

    def _plan_by_name(self, options: Options) -> tuple[Mapping[str, Decision], Mapping[str, Decision]]:
        decisions = {} if (plan := self._what_if.plan(options)) is None else plan.decisions
        return decisions, {name: each for each in decisions.values() for name in each.nodes}

    def _side_effects(self, options: Options) -> str:
        before = self._job.plan.decisions
        effects = [f"It makes the whole model {options.dtype}."] if options.dtype != self._options.dtype else []
        wide = (name for name, each in before.items() if each.precision == "fp32")
        moved = [before[name] for name in wide if (after := self._decided(name, options)) and after.is_low]
        if len(moved) > 1 and not effects:
            effects.append(f"It moves {len(moved)} nodes to 16 bits, not only this one.")
        low = (name for name, each in before.items() if each.is_low and each.op in HEAVY)
        if lost := sum(not after.is_low for name in low if (after := self._decided(name, options))):
            effects.append(f"It puts {lost} heavy op{'s' if lost > 1 else ''} back in fp32.")
        chosen = options.lists.chosen - self._options.lists.chosen
        if guarded := Counter(each.reason for each in moved if each.op in chosen and each.rule in self._guards):
            where = "1 node" if guarded.total() == 1 else f"{guarded.total()} nodes"
            effects.append(
                f"It overrules a safeguard at {where} ({guarded.most_common(1)[0][0]}), and may break the model."
            )
        return " ".join(effects)

    def _inclusion(self, output: str, change: _Change) -> Advice | None:
        """Where a glob excludes an op that is 16-bit whatever its inputs are, that one node can be taken back."""
        before = self._job.plan
        names = before.decisions[output].nodes
        is_enough = replace(change.options, exclude=self._options.exclude) == self._options
        if not is_enough or output not in self._includable or (plan := self._all_included) is None:
            return None
        after, node = plan.decisions.get(output), self._nodes[output]
        if after is None or not after.is_low or (after.rule, after.nodes) != ("lower-precision", names):
            return None
        # A new scale may have to pass through the others, which stay excluded.
        tensors = (str(value.name) for value in (*operands(node), *node.outputs))
        is_alone = all(plan.scales.get(name) == before.scales.get(name) for name in tensors)
        return Advice(flag("--include", *names)) if is_alone else None

    @cached_property
    def _includable(self) -> dict[str, tuple[str, ...]]:
        return {
            output: each.nodes
            for output, each in self._job.plan.decisions.items()
            if each.rule == "excluded"
            and self._options.lists.kind(each.op) == "lower-precision"
            and self._excluded.isdisjoint(each.nodes)
        }

    @cached_property
    def _all_included(self) -> Plan | None:
        """One plan for all of them, since one for each would take as long as a conversion each."""
        names = dict.fromkeys(name for each in self._includable.values() for name in each)
        return self._what_if.plan(replace(self._options, include=(*self._options.include, *names)))

    def _exclusion(self, decision: Decision) -> _Change:
        """Of all the nodes that were folded: without one of them, the rest would fold again."""
        names = decision.nodes
        included = tuple(flag("--include", name) for name in map(unescaped, self._options.include) if name in names)
        stem = _stem(names) if len(names) > 2 and not self._options.include else ""
        if stem and not set(stem) & set("*?[") and self._count_starting_with(stem) == len(names):
            names = (f"{stem}*",)
        return _Change(self._options, (flag("--exclude", *names),), included)

    def _count_starting_with(self, stem: str) -> int:
        return bisect_left(self._names, stem + chr(0x10FFFF)) - bisect_left(self._names, stem)

    @cached_property
    def _names(self) -> list[str]:
        nodes = walk(self._job.original.graph)
        return sorted({name for node in nodes for name in names_of(node)})

    @cached_property
    def _excluded(self) -> set[str]:
        return set(map(unescaped, self._options.exclude))


def _stem(names: Sequence[str]) -> str:
    first, last = min(names), max(names)
    return first[: next((index for index, char in enumerate(first) if char != last[index]), len(first))]


def _lowered(options: Options, op: str) -> list[_Change]:
    if not versions(op):  # No flag takes the name of an unknown op.
        return []
    lists = options.lists.move(lower_precision=[op])
    return [_Change(replace(options, lists=lists), (flag("--low", op),), tuple(choice_of(options.lists, op)))]


def _retyped(options: Options) -> _Change | None:
    return None if (other := retyped(options)) is None else _Change(other, (flag("--dtype", other.dtype),))


class ExclusionCosts:
    """What else excluding a 16-bit node does. It is read off the conversion, since a plan for each is too dear."""

    def __init__(self, job: Job) -> None:
        self._job, self._decisions = job, job.plan.decisions
        self._nodes = {key(node): node for node in walk(job.prepared.graph)}
        self._fusions = {name: each for each in job.fusions.outcomes if each.op for name in each.nodes}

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
        for node in walk(self._job.original.graph):
            taken = (key(each) for each in (node, *(inner for body in bodies(node) for inner in walk(body))))
            moved = {planned[each] for each in taken if each in planned}
            for name in names_of(node):
                named[name] |= moved
        return named

    @cached_property
    def _needed_to_share(self) -> set[str]:
        """The nodes of the attention ops that append to the cache, and those whose fp32 results would widen them."""
        inside = {name for name, each in self._fusions.items() if each.kind == SharedAttention.kind}
        results = (node.outputs[0] for node in self._nodes.values() if inside.intersection(origins(node)))

        def widening(node: ir.Node) -> list[ir.Value]:
            return float_sources(node) if self._decisions[key(node)].rule == "follows" else []

        return set(map(key, upstream(results, lambda _: True, widening)))


class WhatIf:
    """The plan that other options would give, from the ranges that a conversion has seen. No model is run."""

    def __init__(self, job: Job) -> None:
        self._job, self._prepared = job, {job.options: job}

    def plan(self, options: Options) -> Plan | None:
        """None if the model cannot be converted with them."""
        # Preparing the graph is the dear part, and options that differ only in their lists can often share it.
        lists = self._job.options.lists
        alike = replace(options, lists=lists)
        try:
            job = variant(self._prepared.get(alike, self._job), options=options, until=stages.decide)
        except InputError:  # The opset cannot be raised.
            return None
        if options.lists.chosen == lists.chosen:
            self._prepared.setdefault(alike, job)
        return job.plan
