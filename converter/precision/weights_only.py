"""Weights that are stored in 16 bits for arithmetic in fp32.

Each is read through a Cast, which a runtime computes once, when it loads the model. The rest of the graph stays as it
is, so the runtime's own fusions find what they would in the original.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ..errors import InputError
from ..graph.builder import Builder
from ..graph.edit import Editor, sweep
from ..graph.nodes import (
    FLOAT,
    SHAPE_READERS,
    attribute,
    attributes,
    is_tensor,
    key,
    op,
    operands,
    opset_of,
    origins,
    size,
    stands_for,
    walk,
    weight,
)
from ..graph.notes import EXCLUDED
from ..ops import MOVEMENT
from ..options import Options
from ..spelling import flag
from ..targets.onnx import TARGET
from .fit import ConstantFit
from .plan import Decision, Plan, Refusal
from .planner import Planner
from .rules import RANGE_RULES, RULES, Rule

RULE = "weights-only"
# Constants under this size, and vectors up to this length, such as biases, are a negligible part of a file.
_FEWEST, _LONGEST_VECTOR = 256, 1 << 16
# ONNX Runtime computes no larger result at load. It would cast such a weight in every run.
MOST_FOLDED_BYTES = 1 << 30


def with_weights_only(options: Options) -> Options:
    """The options of a conversion that stores only the weights in 16 bits. Its result is for any runtime."""
    conflicts = {
        flag("--target", options.target): options.target not in (Options.target, TARGET.name),
        "--io-dtype low": options.io_dtype != Options.io_dtype,
        "--low-io": bool(options.low_io),
        flag("--cache", options.cache): options.cache != Options.cache,
        "--keep-fp32-weights": options.keep_fp32_weights,
        "--lists-only": options.lists_only,
    }
    if given := " and ".join(words for words, is_given in conflicts.items() if is_given):
        raise InputError(f"--weights-only changes nothing but how weights are stored; leave out either that or {given}")
    return replace(options, target=TARGET.name)


class WeightPlanner(Planner):
    """A node counts as 16-bit if a weight of its own is. A weight stays fp32 if any of its readers needs that."""

    def __init__(self, model: ir.Model, options: Options, constants: ConstantFit, rules: Iterable[Rule] = ()) -> None:
        self.model, self.options, self.constants = model, options, constants
        self.nodes, self.pins = list(walk(model.graph)), {}
        self.weights = _weights_by_reader(model)
        self._learnt = self._pin(rules)
        for rule in (each for each in RULES if each not in RANGE_RULES):
            self._hold(rule.__name__, rule(model))

    def plan(self, held: Mapping[str, Refusal]) -> Plan:
        own = {node: refusal for node in self.weights if (refusal := self._refusal(node, held))}
        kept = {
            value: Refusal(refusal.rule, f"it shares a weight with a node that keeps it in fp32: {refusal.reason}")
            for node, refusal in own.items()
            for value in self.weights[node]
        }
        for value in dict.fromkeys(value for values in self.weights.values() for value in values):
            if value not in kept and (why := self._unfit(value)):
                kept[value] = Refusal(RULE, why)
        decisions = {}
        for node in self.nodes:
            values = self.weights.get(node, [])
            decision = Decision(op(node), origins(node), "unchanged", RULE, "it reads no large float32 weight")
            if low := [value for value in values if value not in kept]:
                how = "scaled by powers of two and stored" if any(map(self._scaling, low)) else "stored"
                reason = f"its weights are {how} in {self.options.dtype}, and it computes in fp32"
                inputs = tuple(index for index, value in enumerate(node.inputs) if value in low)
                decision = replace(decision, precision=self.options.dtype, reason=reason, low_inputs=inputs)
            elif values:
                rule, reason = own.get(node) or kept[values[0]]
                decision = replace(decision, precision="fp32", rule=rule, reason=reason)
            decisions[key(node)] = decision
        return Plan(self.options, decisions)

    def _refusal(self, node: ir.Node, held: Mapping[str, Refusal]) -> Refusal | None:
        name, lists = op(node), self.options.lists
        if pattern := EXCLUDED.of(node):
            return Refusal("excluded", f"excluded by {pattern!r}")
        if condition := lists.condition_met(name, attributes(node), opset_of(node, self.model)):
            return Refusal("conditional-fp32", f"its {condition.attribute} is in the conditional-fp32 list")
        if name in lists.chosen:
            return Refusal("fp32", "you put it in the fp32 list") if lists.kind(name) == "fp32" else None
        return next((held[each.output] for each in stands_for(node) if each.output in held), self.pins.get(node))

    def _scaling(self, value: ir.Value) -> tuple[np.ndarray, ...]:
        return self.constants.exponents(_tensor(value)) or ()

    def _unfit(self, value: ir.Value) -> str:
        tensor = _tensor(value)
        if tensor.nbytes > MOST_FOLDED_BYTES and not _is_only_looked_up(value):
            return "its weight is over 1 GiB, so the runtime would cast it in every run"
        if self.constants.exponents(tensor) is None:
            return f"its weight spans more magnitudes than {self.options.dtype} holds, even when scaled"
        if any(op(node) == "Equal" for node in value.consumers()):
            return "its weight is compared exactly"
        # Each entry counts by itself here, however small it is beside the others.
        each_matters = any(op(node) in ("Div", "Log", "Pow", "Reciprocal") for node in value.consumers())
        if each_matters and self.constants.summary(tensor).least < float(self.constants.limits.smallest_normal):
            return f"its weight has entries that are too small for {self.options.dtype}"
        return ""


def _tensor(value: ir.Value) -> ir.TensorProtocol:
    assert value.const_value is not None
    return value.const_value


def _is_worth_storing(value: ir.Value) -> bool:
    if (tensor := weight(value)) is None or not is_tensor(value, FLOAT) or value.is_graph_output():
        return False
    is_vector = tensor.size in tensor.shape.numpy()
    return tensor.size > _LONGEST_VECTOR if is_vector else tensor.size >= _FEWEST


def _weights_by_reader(model: ir.Model) -> dict[ir.Node, list[ir.Value]]:
    """A node also reads a weight that was only transposed, cut or reshaped on the way."""
    sources = {value: [value] for value in model.graph.initializers.values() if _is_worth_storing(value)}
    found = {}
    for node in (node for node in walk(model.graph) if op(node) not in SHAPE_READERS):
        if values := list(dict.fromkeys(each for value in operands(node) for each in sources.get(value, ()))):
            found[node] = values
            if op(node) in MOVEMENT and all(value in sources or weight(value) for value in operands(node)):
                sources |= dict.fromkeys(node.outputs, values)
    return found


def _is_only_looked_up(table: ir.Value) -> bool:
    return all(op(node) == "Gather" and attribute(node, "axis", 0) == 0 for node in table.consumers())


def elements_read(model: ir.Model) -> dict[str, int]:
    """What keeping each node's weights in fp32 costs, for the repair."""
    counts = {key(node): sum(size(each) or 0 for each in values) for node, values in _weights_by_reader(model).items()}
    return defaultdict(int, counts)


def low_weights(model: ir.Model, plan: Plan) -> list[ir.Value]:
    """Those that the plan stores in 16 bits."""
    inputs = (node.inputs[index] for node in walk(model.graph) for index in plan.decisions[key(node)].low_inputs)
    return list(dict.fromkeys(filter(None, inputs)))


def store_weights(model: ir.Model, plan: Plan, constants: ConstantFit) -> None:
    """Apply a plan. A weight's name goes to the fp32 tensor that is made of it."""
    builder = Builder(editor := Editor(model))
    for value in low_weights(model, plan):
        stored = _Stored.of(value, plan.options, constants, editor)
        if _tensor(value).nbytes <= MOST_FOLDED_BYTES:
            name, value.name = value.name, editor.name(f"{value.name}_replaced")
            restored = stored.restored(builder.after(value))
            restored.name = name
            value.replace_all_uses_with(restored)
            continue
        for lookup in value.consumers():
            editor.replace(lookup.outputs[0], stored.rows(lookup, builder).restored(builder.at(lookup)))
    sweep(model)


class _Stored(NamedTuple):
    """A weight is its 16-bit entries times these factors, each of which runs along one axis."""

    entries: ir.Value
    factors: list[ir.Value]

    @classmethod
    def of(cls, value: ir.Value, options: Options, constants: ConstantFit, editor: Editor) -> "_Stored":
        exponents = constants.exponents(_tensor(value)) or ()

        def scaled(contents: np.ndarray) -> np.ndarray:
            for each in exponents:
                contents = np.ldexp(contents, -each)
            return contents

        entries = editor.derive(scaled, [value], f"{value.name}_{options.dtype}", dtype=options.low)
        factors = (np.ldexp(np.float32(1), each) for each in reversed(exponents))
        return cls(entries, [editor.constant(each, f"{value.name}_scale") for each in factors])

    def rows(self, lookup: ir.Node, builder: Builder) -> "_Stored":
        def taken(value: ir.Value) -> ir.Value:
            has_rows = len(_tensor(value).shape) == len(_tensor(self.entries).shape)
            return builder.at(lookup).add("Gather", value, lookup.inputs[1]) if has_rows else value

        return _Stored(taken(self.entries), list(map(taken, self.factors)))

    def restored(self, builder: Builder) -> ir.Value:
        name, shape = f"{self.entries.name}_fp32", self.entries.shape
        result = builder.add("Cast", self.entries, name=name, shape=shape, to=FLOAT)
        for factor in self.factors:
            result = builder.add("Mul", result, factor, name=name, shape=shape)
        return result
