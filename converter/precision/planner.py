"""Decide each node's precision. Nothing in the model changes.

The order of authority: what the schema, the target or a constant forbids; the user's choices; safety rules; the lists.
One pass forward gives every tensor a `State`. One pass backward settles what could be made in either type, by its
readers. Then `edges` moves Casts to where they cost least, and `Payoff` takes back the regions that do not repay
theirs. None of this depends on the order of the nodes.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property

import onnx_ir as ir

from ..analysis.caches import caches_of
from ..analysis.flow import float_sources
from ..graph.nodes import (
    COMPOSITE_DOMAIN,
    FLOAT,
    SHAPE_READERS,
    attribute,
    attributes,
    bodies,
    key,
    op,
    operands,
    opset_of,
    origins,
    rank,
    stands_for,
    walk,
    weight,
)
from ..graph.notes import EXCLUDED
from ..ops import DEQUANTISERS, ELEMENTWISE, HEAVY, RESHAPES
from ..options import Options
from ..targets import TARGETS
from ..transforms.fuse.attention.faults import faulty_attention
from ..transforms.fuse.low_weights import matrices
from ..transforms.widen import low_before
from .cost import CASTS_COST_MORE, FEWER_CASTS, Payoff
from .edges import move_casts, reads_low
from .fit import ConstantFit, negligible_biases, out_of_range
from .long_sums import LONG_SUMS, before_outliers, long_sums, with_pooled_sums
from .masks import find_masks
from .plan import REPAIRED, TOO_FAINT, Constraints, Decision, Plan, Refusal
from .quantised import READS_QUANTISED, dequantises_weight
from .rescale import scaled_ranges
from .roundable import roundable_values, rounded_sums, small_integers
from .rules import RANGE_RULES, RULES, Rule, sums
from .selection import low_interface
from .slots import ROUNDS_INSIDE, Slots, low_slots

_REARRANGING = (*RESHAPES, "Transpose")


class State(Enum):
    LOW = auto()
    FREE = auto()  # Can be made in either type: a constant that fits, or a mask made from bools.
    SOFT = auto()  # Made in fp32, but does not widen its readers.
    WIDE = auto()


class Planner:
    """Studies a model once, and then plans it as often as a repair needs."""

    def __init__(
        self,
        model: ir.Model,
        options: Options,
        constraints: Constraints,
        constants: ConstantFit,
        rules: Iterable[Rule] = (),
    ) -> None:
        """The model has had the constraints' scales applied."""
        self.model, self.options, self.constants, self.scales = model, options, constants, constraints.scales
        self.nodes = list(walk(model.graph))
        self.masks = find_masks(model, options.low)
        self.slots = {node: low_slots(node, model, options) for node in self.nodes if _has_floats(node)}
        self.soft, self.exact = set(self.masks.roundable), set(self.masks.flags)
        self.pins: dict[ir.Node, Refusal] = {}
        self._learnt, self.rounded_sums = self._pin(rules), set[ir.Node]()
        if not options.lists_only:
            target = TARGETS[options.target]
            ranges = scaled_ranges(with_pooled_sums(model, target, constraints.ranges), constraints.scales)
            for node, why in faulty_attention(model, target, fuses=options.fuse):
                if isinstance(self.slots.get(node), Slots) and op(node) not in options.lists.chosen:
                    self.slots[node] = Refusal(ROUNDS_INSIDE, why)
            self.rounded_sums = rounded_sums(model, target.wide_sums)
            for rule in RULES:
                exempt = self.rounded_sums if rule is sums else set()
                self._hold(rule.__name__, (finding for finding in rule(model) if finding[0] not in exempt))
            self._hold(LONG_SUMS, long_sums(model, target))
            self._learnt |= self._hold(LONG_SUMS, before_outliers(model, target, constraints.ranges))
            self._learnt |= self._hold("range", out_of_range(model, ranges, options.low, self.masks.limits))
            values = (*model.graph.inputs, *(value for node in self.nodes for value in node.outputs))
            seen = {value for value in values if value.name in constraints.roundable}
            self.soft |= roundable_values(model, ranges) | seen
            self.exact |= small_integers(model, ranges) | seen
        self.caches = caches_of(model)
        shares = {name for name, why in constraints.held.items() if why == TOO_FAINT}
        faint = {node for node in self.nodes if shares and any(each.output in shares for each in stands_for(node))}
        self.low_io = low_interface(model, options, self.caches, self._guarded(), faint)
        self.low_io |= low_before(model, options.low)
        self.payoff = Payoff(model, constraints.ranges, options.lists.chosen, self.low_io)

    def _pin(self, rules: Iterable[Rule]) -> set[ir.Node]:
        return {node for rule in rules for node in self._hold(getattr(rule, "__name__", "rule"), rule(self.model))}

    def _hold(self, rule: str, findings: Iterable[tuple[ir.Node, str]]) -> set[ir.Node]:
        """Returns the nodes that no earlier rule has named."""
        fresh = set()
        for node, reason in findings:
            if node not in self.pins:
                self.pins[node] = Refusal(rule, reason)
                fresh.add(node)
        return fresh

    def learnt(self, plan: Plan) -> dict[str, Refusal]:
        """The original nodes that the user's rules, the ranges or the weights hold in fp32 in this plan.

        Where one became several nodes and only some of them do not fit, the ranges and the weights must say so again.
        """
        held, fitting = dict[str, Refusal](), set[str]()
        for node in self.nodes:
            refusal = Refusal((decision := plan.decisions[key(node)]).rule, decision.reason)
            if refusal.rule == "constant" or (node in self._learnt and refusal == self.pins[node]):
                held |= {origin.output: refusal for origin in stands_for(node)}
            elif decision.precision != "unchanged":
                fitting.update(origin.output for origin in stands_for(node))
        measured = ("constant", "range", LONG_SUMS)
        return {name: why for name, why in held.items() if name not in fitting or why.rule not in measured}

    def widened(self, plan: Plan) -> set[str]:
        """The nodes that are fp32 for the sake of their arithmetic, and whose weights may be 16-bit."""
        rules = (REPAIRED.rule, CASTS_COST_MORE.rule, LONG_SUMS, ROUNDS_INSIDE, "kernel")
        nodes = (node for node in self.nodes if plan.decisions[key(node)].rule in rules)
        fitting = (node for node in nodes if not any(map(self.constants.misfit, matrices(node))))
        return set() if self.options.keep_fp32_weights else set(map(key, fitting))

    def _guarded(self) -> set[ir.Node]:
        lenient, chosen = {LONG_SUMS, *(rule.__name__ for rule in RANGE_RULES)}, self.options.lists.chosen
        return {node for node, pin in self.pins.items() if pin.rule not in lenient and op(node) not in chosen}

    def plan(self, held: Mapping[str, Refusal]) -> Plan:
        """`held` is as in `Constraints`."""
        low_inputs = self.low_io.intersection(self.model.graph.inputs)
        states = dict.fromkeys(low_inputs, State.LOW)
        decisions: dict[ir.Node, Decision] = {}
        free, low_ends, dequantised = [], set(self.low_io), set[ir.Value]()
        for node in self.nodes:
            state, rule, reason = self._judge(node, states, held)
            if not (self.options.lists_only or op(node) in self.options.lists.chosen or op(node) in SHAPE_READERS):
                is_reader = not dequantised.isdisjoint(node.inputs)
                if is_reader and state is not State.WIDE:
                    state, rule, reason = State.WIDE, *READS_QUANTISED
                if (op(node) in DEQUANTISERS and state in (State.SOFT, State.WIDE)) or (
                    is_reader and op(node) in _REARRANGING
                ):
                    dequantised.update(value for value in node.outputs if value.dtype == FLOAT)
            decision = decisions[node] = self._decision(node, state is State.LOW, rule, reason)
            if op(node) == "If" and state is State.LOW:
                decision = decisions[node] = replace(decision, low_outputs=self._low_results(node, states))
                low_ends.update(body.outputs[index] for body in bodies(node) for index in decision.low_outputs)
            if state is State.FREE:
                free.append(node)
            for index, value in enumerate(node.outputs):
                stays_fp32 = state is State.WIDE or (state is State.LOW and index not in decision.low_outputs)
                states[value] = (State.SOFT if value in self.soft else State.WIDE) if stays_fp32 else state
        for node in reversed(free):
            if all(reads_low(value, decisions, low_ends) for value in node.outputs):
                decisions[node] = self._decision(node, True, "follows", "it is read in 16 bits only")
        movable = [node for node in self.nodes if decisions[node].rule == "follows"]
        move_casts(movable, decisions, low_ends, self._decision, self.caches.pasts)
        is_weighed = not (self.options.lists_only or TARGETS[self.options.target].fuses_casts)
        losers, is_too_small = self.payoff.losers(decisions) if is_weighed else ([], False)
        decisions |= {node: self._decision(node, False, *CASTS_COST_MORE) for node in losers}
        for with_products in (True, False) if is_weighed else ():
            tails = self.payoff.forked_tails(decisions, with_products)
            decisions |= {node: self._decision(node, False, *FEWER_CASTS) for node in tails}
        return Plan(
            self.options,
            {key(node): decision for node, decision in decisions.items()},
            low_io=tuple(sorted(str(value.name) for value in self.low_io)),
            mask_limits={str(value.name): limit for value, limit in self.masks.limits.items()},
            scales=self.scales,
            is_too_small=is_too_small,
        )

    def _low_results(self, node: ir.Node, states: Mapping[ir.Value, State]) -> tuple[int, ...]:
        """Those of an If that are returned in 16 bits, or that no branch makes in fp32."""

        def is_low(index: int) -> bool:
            found = {states.get(body.outputs[index], State.WIDE) for body in bodies(node)}
            return node.outputs[index] in self.low_io or found - {State.FREE} == {State.LOW}

        slots = self.slots[node]
        return tuple(filter(is_low, slots.outputs)) if isinstance(slots, Slots) else ()

    def _decision(self, node: ir.Node, low: bool, rule: str, reason: str) -> Decision:
        slots = self.slots.get(node)
        decision = Decision(op(node), origins(node), "unchanged" if slots is None else "fp32", rule, reason)
        if low and isinstance(slots, Slots):
            return replace(decision, precision=self.options.dtype, low_inputs=slots.inputs, low_outputs=slots.outputs)
        return decision

    def _judge(
        self, node: ir.Node, states: Mapping[ir.Value, State], held: Mapping[str, Refusal]
    ) -> tuple[State, str, str]:
        name, lists, slots = op(node), self.options.lists, self.slots.get(node)
        if slots is None:
            return State.WIDE, "type", "it has no float32 data"
        if pattern := EXCLUDED.of(node):
            return State.WIDE, "excluded", f"excluded by {pattern!r}"
        is_chosen = name in lists.chosen
        holds = (held[origin.output] for origin in (stands_for(node) if held else ()) if origin.output in held)
        pin = None if is_chosen else next(holds, self.pins.get(node))
        if (refusal := pin or self._listed_fp32(node)) is not None:
            return State.WIDE, *refusal

        def state(value: ir.Value) -> State:
            if value in states:
                return states[value]
            if weight(value) is not None:
                return State.FREE
            return State.SOFT if value in self.soft else State.WIDE

        if isinstance(slots, Refusal):
            # Only a good kernel is missing: the values are no wider than they were.
            is_narrow = State.WIDE not in map(state, float_sources(node)) and not self.options.lists_only
            keeps_size = slots.rule == "kernel" or (slots.rule == ROUNDS_INSIDE and name in ELEMENTWISE | HEAVY)
            return State.SOFT if keeps_size and is_narrow else State.WIDE, *slots
        if name == "If":
            if self._low_results(node, states):
                return State.LOW, "follows", "its branches return 16-bit results"
            return State.WIDE, "follows", "a branch returns fp32"
        data = float_sources(node) if name in SHAPE_READERS | {"Cast"} else [node.inputs[i] for i in slots.inputs]
        found = [state(value) for value in data if value is not None]
        result, rule, reason = self._by_list(node, found)
        if result is not State.WIDE and (misfit := self.misfit(node)):
            return State.WIDE, "constant", f"a constant that it reads is {misfit[1]} for {self.options.dtype}"
        return result, rule, reason

    def _listed_fp32(self, node: ir.Node) -> Refusal | None:
        name, lists = op(node), self.options.lists
        is_chosen = name in lists.chosen
        if name in lists.loss_outputs:
            return Refusal("loss", "a loss is computed and returned in fp32")
        if condition := lists.condition_met(name, attributes(node), opset_of(node, self.model)):
            return Refusal("conditional-fp32", f"its {condition.attribute} is in the conditional-fp32 list")
        computes_in_fp32 = self.options.kernels.computes_in_fp32(name) or node.domain == COMPOSITE_DOMAIN
        may_follow = (
            computes_in_fp32 or node in self.rounded_sums or dequantises_weight(node) or self._is_emulated(name)
        )
        if lists.kind(name) == "fp32" and (is_chosen or self.options.lists_only or not may_follow):
            return Refusal("fp32", "you put it in the fp32 list" if is_chosen else "it is in the fp32 list")
        if lists.kind(name) is None and isinstance(self.slots[node], Slots):
            return Refusal("unlisted", "an op that is in no list keeps its types")
        return None

    def _is_emulated(self, name: str) -> bool:
        """A Softmax that sums in 16 bits may follow too: no term is over 1, and the check sees the sum."""
        return name in ("LogSoftmax", "Softmax") and TARGETS[self.options.target].sums_in_16_bits(name)

    def _by_list(self, node: ir.Node, found: list[State]) -> tuple[State, str, str]:
        name, kind = op(node), self.options.lists.kind(op(node))
        if kind == "lower-precision":
            return State.LOW, kind, "it is in the lower-precision list"
        if name == "Cast" and not found:
            if node.outputs[0] in self.exact:
                return State.FREE, "follows", "it is read in fp32"
            return State.WIDE, "cast", "the model's own Cast, of values that may not fit 16 bits"
        if name == "Gather" and found == [State.FREE] and (rank(node.inputs[0]) or 0) > 1 and weight(node.inputs[0]):
            if self.options.keep_fp32_weights:
                return State.SOFT, "weights", "the table stays fp32, and only the rows that are read are cast"
            return State.LOW, "table", "an embedding table is stored in 16 bits"
        if kind != "widest-type":
            # The data decides, not a parameter that comes with it.
            found = [next((state for state in found if state is not State.FREE), State.FREE)]
        if State.WIDE in found:
            return State.WIDE, "follows", "its widest input is fp32" if kind == "widest-type" else "its input is fp32"
        if State.LOW in found:
            is_wide_inside = kind == "fp32" and not self._is_emulated(name)
            inside = "its kernel computes in fp32 inside" if is_wide_inside else "it follows its 16-bit inputs"
            return State.LOW, "follows", inside
        if State.SOFT in found:
            return State.SOFT, "follows", "its input is fp32"
        return State.FREE, "follows", "it is read in fp32"

    def misfit(self, node: ir.Node) -> tuple[str, str] | None:
        """The name of a constant that the node cannot read in 16 bits, and why."""
        if not isinstance(slots := self.slots.get(node), Slots):
            return None
        values = [node.inputs[index] for index in slots.inputs] if op(node) != "Cast" else float_sources(node)
        tensors = {str(value.name): value.const_value for value in values if value and value not in self.masks.limits}
        if op(node) == "ConstantOfShape" and node.outputs[0] not in self.masks.limits:
            tensors[key(node)] = attribute(node, "value")
        for name, tensor in tensors.items():
            why = tensor is not None and self.constants.misfit(tensor, node)
            # If the sum is as small as the bias, its range keeps it in fp32.
            if why and not (why == "too small" and (node, name) in self._negligible_biases):
                return name, why
        return None

    @cached_property
    def _negligible_biases(self) -> set[tuple[ir.Node, str | None]]:
        return negligible_biases(self.model)


def _has_floats(node: ir.Node) -> bool:
    values = (*operands(node), *node.outputs, *(value for body in bodies(node) for value in body.outputs))
    return any(value.dtype == FLOAT for value in values)
