"""Running any model on the original's trials: with the same branches forced, random draws and, if asked, decisions."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import onnx_ir as ir

from ..errors import CannotRunError
from ..files.save import Scratch, saved_size
from ..graph.nodes import key, op, origins, walk
from ..ops import RANDOM
from ..runtime.cpu import LONG, Feed, Runner, all_ran
from ..runtime.emulation import emulate
from ..runtime.execute import LoadError
from ..runtime.traits import has_custom_ops
from ..runtime.worker import TimeLimitError
from . import decisions
from .reference import Criteria, Reference
from .trials import Trial, run_trials, twins


def runnable(model: ir.Model) -> ir.Model:
    """An emulation in which each random op draws the same numbers as its twin in the other model."""
    model = emulate(model)
    # Numbered by name, since the two models may have their nodes in different orders.
    random = sorted((node for node in walk(model.graph) if op(node) in RANDOM), key=origins)
    for seed, node in enumerate(random, start=1):
        node.attributes.add(ir.AttrFloat32("seed", float(seed)))
    for node in walk(model.graph):
        if op(node) == "Dropout" and len(node.inputs) > 2:  # Only in training mode is it random.
            node.attributes.add(ir.AttrInt64("seed", 1))
    return model


class TrialRunner:
    def __init__(self, original: ir.Model, criteria: Criteria, scratch: Scratch, trials: Sequence[Trial]) -> None:
        # Only a Loop can go on for ever, and on made-up inputs it well may.
        loops = any(op(node) == "Loop" for node in walk(original.graph))
        seconds = (30 if criteria.samples is None else 300) + saved_size(original) / 1e7 if loops else LONG
        self.cpu = Runner(scratch, criteria.seconds or seconds, libraries=criteria.libraries)
        try:
            self.reference = Reference(runnable(original), criteria, self.cpu, trials)
        except LoadError as error:
            remedy = "check it with amp-convert verify, on a build of ONNX Runtime that has its ops"
            if has_custom_ops(original):
                remedy = "give the library of its custom ops with --custom-ops"
            raise CannotRunError(f"the original does not run on the CPU ({error}); {remedy}") from error
        except TimeLimitError as error:
            remedy = f"give {criteria.more_data}, or a longer --time-limit"
            raise CannotRunError(f"the original was stopped: {error}; {remedy}") from error
        # A result that loops far longer than the original will not end.
        self._impatient = replace(self.cpu, seconds=criteria.seconds or (15 + 30 * self.cpu.slowest if loops else LONG))

    def attempt(
        self, model: ir.Model, trials: Sequence[Trial], runner: Runner | None = None
    ) -> list[Feed | CannotRunError]:
        branches = twins(self.reference.ifs, self.reference.original, model)
        return run_trials(trials, model, branches, runner or self.cpu)

    def prepare(self, model: ir.Model, *, pinned: bool) -> list[Trial]:
        """The trials for this emulation, which is changed to take the decisions if they are pinned."""
        if not pinned or (decided := self.decisions) is None:
            return self.reference.trials
        decisions.pin(model, decided.matching(twins(decided.nodes.values(), self.reference.original, model), model))
        # The decisions are those of one step, so that step starts from the original's states.
        trials = enumerate(self.reference.trials)
        return [each._replace(feed=each.feed | decided.given(index), lead_in=None) for index, each in trials]

    def run(self, model: ir.Model, trials: Sequence[Trial]) -> list[Feed]:
        return all_ran(self.attempt(model, trials, self._impatient))

    @cached_property
    def decisions(self) -> decisions.Decisions | None:
        """The original's. None if it makes none, or if the user's metric is to judge what comes of them."""
        original = self.reference.original
        for in_loops in (True, False) if self.reference.criteria.metric is None else ():
            if not (nodes := decisions.deciding_nodes(original, in_loops=in_loops)):
                break
            model, names = original.clone(), set(map(key, nodes))
            decisions.expose(model, {key(node): node for node in walk(model.graph) if key(node) in names})
            # A loop cannot show what changes its shape from step to step.
            with suppress(CannotRunError):
                return decisions.Decisions(original, nodes, all_ran(self.attempt(model, self.reference.trials)))
        return None
