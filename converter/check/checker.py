"""Holding converted models against the original, on one set of trials."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ..errors import CannotRunError, InputError
from ..files.save import Scratch, saved_size
from ..graph.metadata import SharedCache, marked_shared_cache
from ..graph.nodes import is_tensor
from ..runtime.cpu import Feed, all_ran
from ..runtime.emulation import MADE_BY
from ..runtime.execute import MissingKernelError
from ..runtime.inside import STORED_AS, UNEMULATED
from ..runtime.pieces import PIECE_BYTES, largest_piece
from ..runtime.providers import import_runtime
from ..samples.memory import require_room
from . import edges
from .coverage import Coverage
from .judge import Judge
from .probes import RangeProbes, merged, observable
from .reference import Criteria
from .runner import Rig, runnable
from .trace import TensorError, error_by_tensor, first_bad
from .trials import Trial
from .verdict import Verdict

_DISCRETE = [each for each in ir.DataType if each.is_integer() or each == ir.DataType.BOOL]


class Checker:
    """Runs the original when it is made, and raises CannotRunError if that is not possible here."""

    def __init__(self, original: ir.Model, criteria: Criteria, scratch: Scratch, trials: Sequence[Trial] = ()) -> None:
        """With `trials`, it chooses none."""
        import_runtime()
        require_room(largest_piece(original), saved_size(original), scratch.folder)
        self._rig, self._tolerance = Rig(original, criteria, scratch, trials), criteria.tolerance
        self.reference, self.judge = self._rig.reference, Judge(self._rig)
        self._with_trials = partial(Checker, original, criteria, scratch)
        self._narrower: dict[SharedCache, Checker] = {}

    def suited_to(self, model: ir.Model) -> "Checker":
        """One with just the trials that the model says it takes."""
        if (form := marked_shared_cache(model)) is None:
            return self
        refusals = [form.refusal(each.feed) for each in self.reference.trials]
        if all(refusals):
            raise InputError(
                f"a shared cache takes none of the samples: {refusals[0]}; give other --data, or use --cache low"
            )
        if any(refusals) and form not in self._narrower:
            taken = zip(self.reference.trials, refusals, strict=True)
            self._narrower[form] = self._with_trials([trial for trial, refusal in taken if not refusal])
        return self._narrower.get(form, self)

    @property
    def samples(self) -> list[Feed]:
        return [each.feed for each in self.reference.trials if not each.forced]

    def calibrate(self, model: ir.Model, only: Container[str | None] | None = None) -> edges.Edges:
        """The ranges of a model's tensors on the trials, and beyond them."""
        trials, roles, model = self.reference.trials, self.reference.roles, runnable(model)
        probes = RangeProbes(model, [value for value in observable(model) if only is None or value.name in only])
        resized = {
            index: each for index in self.reference.leading if (each := edges.resized(trials[index].feed, roles))
        }
        louder = {index: feed for index in self.reference.leading if (feed := edges.louder(trials[index].feed, roles))}
        changed = [*((index, each.feed) for index, each in resized.items()), *louder.items()]
        results = self._rig.attempt(model, [*trials, *(trials[index]._replace(feed=feed) for index, feed in changed)])
        seen = list(map(probes.read, all_ran(results[: len(trials)])))
        # The model may well refuse a changed sample.
        beyond = (probes.read(each) if isinstance(each, dict) else {} for each in results[len(trials) :])
        grown = [edges.grown(model, seen[index], next(beyond), change) for index, change in resized.items()]
        loud = [(edges.loudest(trials[index].feed, roles), seen[index], next(beyond)) for index in louder]
        limits = {str(each.name): float(dtype.max) for each in observable(model) if (dtype := STORED_AS.of(each))}
        return edges.Edges(merged(seen), merged(grown), loud, edges.steepest(model), limits)

    def check(self, model: ir.Model) -> Verdict:
        """The verdict on its emulation. That has types of its own, so the model itself must also be seen to load."""
        if (suited := self.suited_to(model)) is not self:
            return suited.check(model)
        verdict = self._emulated(model, pinned=False)
        # An index or a flag hides how near it came to flipping.
        is_discrete = any(is_tensor(each, *_DISCRETE) for each in self.reference.original.graph.outputs)
        if (verdict.status != "passed" or is_discrete) and self._rig.decisions:
            own, verdict = verdict, self._emulated(model, pinned=True)
            if own.status == "failed" and own.error is not None:
                verdict = replace(verdict, measured_on=f"{verdict.measured_on} ({own.error:.1e} with its own)")
        if verdict.status != "failed":
            try:
                self._rig.runner.load(model, optimise=saved_size(model) < PIECE_BYTES)
            except MissingKernelError:
                pass
            except CannotRunError as error:
                return self._broken(error)
        return verdict

    def _emulated(self, model: ir.Model, *, pinned: bool) -> Verdict:
        coverage = Coverage(emulated := runnable(model), MADE_BY.of)
        try:
            actual = self._rig.run(emulated, self._rig.prepare(emulated, pinned=pinned))
        except MissingKernelError as error:
            return Verdict.unchecked(self._tolerance, f"the CPU cannot run the result ({error}); use verify --provider")
        except CannotRunError as error:
            return self._broken(error)
        gaps = [
            f"the rounding inside a 16-bit {kind} is not emulated; use --fp32 {kind}, or verify --provider"
            for kind in UNEMULATED
            if kind in map(MADE_BY.of, observable(emulated))
        ]
        return self.judge.verdict(actual, "emulated on the CPU", [*coverage.gaps(actual), *gaps], pinned=pinned)

    def _broken(self, error: CannotRunError) -> Verdict:
        return Verdict("failed", self._tolerance, why=f"the original runs, but the result does not: {error}")

    def trace(self, model: ir.Model) -> list[TensorError]:
        """On the trial where the model does worst."""
        if (suited := self.suited_to(model)) is not self:
            return suited.trace(model)
        rig, emulated = self._rig, runnable(model)
        trials = rig.prepare(emulated, pinned=True)
        findings = (self.reference.judge([run], [index]) for index, run in enumerate(rig.run(emulated, trials)))
        worst = trials[int(np.argmax([max((each.error for each in found.values()), default=0) for found in findings]))]
        original = self.reference.original.clone()
        return error_by_tensor(original, emulated, lambda each: all_ran(rig.attempt(each, [worst]))[0])

    def diagnose(self, model: ir.Model, verdict: Verdict) -> Verdict:
        """Add the first bad tensor to a failure."""
        try:
            step = None if verdict.is_broken else first_bad(self.trace(model), verdict.tolerance)
        except CannotRunError:  # Only a device runs it, or its probes take a loop past the time limit.
            step = None
        if step is None:
            return verdict
        reach = f" (it reaches {step.peak:.3g} in the original)" if step.peak else ""
        why = f"overflows{reach}" if step.overflows else f"is off by {step.error:.2g}"
        return replace(verdict, first_bad_tensor=step.tensor, why=why)
