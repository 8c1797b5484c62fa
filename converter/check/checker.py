"""Holding converted models against the original, on one set of trials: a conversion's own, or any converter's."""

from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ..errors import CannotRunError, InputError
from ..files.save import Scratch, saved_size
from ..graph.metadata import SharedCache, marked_shared_cache
from ..graph.nodes import is_tensor, producer, stands_for
from ..ops.base import STORED_AS
from ..runtime.cpu import Feed, all_ran
from ..runtime.emulation import MADE_BY, unmodelled
from ..runtime.execute import MissingKernelError
from ..runtime.memory import PIECE_BYTES, require_room
from ..runtime.providers import import_runtime
from ..samples.aimed import aimed_samples, aims_at
from ..serve.session import Session
from . import edges
from .judge import Judge
from .noise import Noise
from .overflow import Proof, prove_any
from .probes import RangeProbes, merged, observable
from .reference import Criteria
from .runner import TrialRunner, runnable
from .shares import faint_shares
from .trace import TensorError, error_by_tensor, first_bad
from .trials import Coverage, Trial
from .verdict import Verdict

_DISCRETE = [each for each in ir.DataType if each.is_integer() or each == ir.DataType.BOOL]


class Checker:
    """Runs the original when it is made, and raises CannotRunError if that is not possible here."""

    def __init__(self, original: ir.Model, criteria: Criteria, scratch: Scratch, trials: Sequence[Trial] = ()) -> None:
        """With `trials`, it chooses none."""
        import_runtime()
        require_room(original, scratch.folder)
        self._runner, self._tolerance = TrialRunner(original, criteria, scratch, trials), criteria.tolerance
        self.reference, self.judge = self._runner.reference, Judge(self._runner)
        self._noise = Noise(self._runner)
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
        return [each.feed for each in self.reference.trials if not each.forced and each.kind != "corner"]

    def calibrate(self, model: ir.Model, only: Container[str | None] | None = None) -> edges.Edges:
        """The ranges of a model's tensors on the trials, and beyond them."""
        trials, roles, model = self.reference.trials, self.reference.roles, runnable(model)
        probes = RangeProbes(model, [value for value in observable(model) if only is None or value.name in only])
        leading = {index: trials[index].feed for index in self.reference.leading}
        resized = {index: each for index, feed in leading.items() if (each := edges.resized(feed, roles))}
        louder = {index: made for index, feed in leading.items() if (made := edges.louder(feed, roles))}
        changed = [*((index, each.feed) for index, each in resized.items()), *louder.items()]
        results = self._runner.attempt(
            model, [*trials, *(trials[index]._replace(feed=feed) for index, feed in changed)]
        )
        seen = list(map(probes.read, all_ran(results[: len(trials)])))
        # The model may well refuse a changed sample.
        beyond = (probes.read(each) if isinstance(each, dict) else {} for each in results[len(trials) :])
        pairs = [
            (seen[index], after, change.settled(seen[index], after))
            for (index, change), after in zip(resized.items(), beyond, strict=False)
        ]
        grown = [edges.grown(model, *each) for each in pairs]
        faint = {name for each in pairs for name in faint_shares(model, *each)}
        loud = [(edges.loudest(leading[index], roles), seen[index], next(beyond)) for index in louder]
        limits = {str(each.name): float(dtype.max) for each in observable(model) if (dtype := STORED_AS.of(each))}
        usual = next((change.usual for *_, change in pairs), "")
        return edges.Edges(merged(seen), merged(grown), loud, edges.steepest(model), limits, usual, faint)

    def with_more_samples(self) -> "Checker | None":
        """For a result whose error is near the tolerance, and so may pass it on other samples of the same kind."""
        more = [trial for trial, _ in self.reference.sound(self.reference.further_trials())]
        return self._with_trials([*self.reference.trials, *more]) if more else None

    def with_overflows(self, proof: Proof) -> "Checker | None":
        """One with further samples on which the proof's model overflows, if aiming at its bounds finds any."""
        if not proof.loose:
            return None
        suited, aims = self.suited_to(proof.model), aims_at(proof.bounds, (each.value for each in proof.loose))
        feeds = aimed_samples(proof.original, suited.samples[0], aims, proof.ranges)
        try:
            found = self.reference.sound(Trial(each, kind="corner") for each in suited._overflowing(proof.model, feeds))
        except CannotRunError:  # Only a device runs it.
            return None
        return self._with_trials([*self.reference.trials, *(trial for trial, _ in found)]) if found else None

    def _overflowing(self, model: ir.Model, feeds: Sequence[Feed]) -> list[Feed]:
        if not feeds:
            return []
        emulated = runnable(model)
        probes = RangeProbes(emulated, [value for value in observable(emulated) if STORED_AS.of(value)])
        usual, *runs = self._runner.attempt(emulated, [Trial(feed) for feed in (self.samples[0], *feeds)])

        def infinite(run: Feed | CannotRunError) -> set[str]:
            seen = probes.made(run) if isinstance(run, dict) else {}
            return {name for name, each in seen.items() if not np.isfinite([each.low, each.high]).all()}

        masks = infinite(usual)
        return [feed for feed, run in zip(feeds, runs, strict=True) if infinite(run) - masks]

    def check(self, model: ir.Model) -> Verdict:
        """The verdict on its emulation. That has types of its own, so the model itself must also be seen to load."""
        if (suited := self.suited_to(model)) is not self:
            return suited.check(model)
        verdict = self._emulated(model, pinned=False)
        # An index or a flag hides how near it came to flipping.
        is_discrete = any(is_tensor(each, *_DISCRETE) for each in self.reference.original.graph.outputs)
        if (verdict.status != "passed" or is_discrete) and self._runner.decisions:
            own, verdict = verdict, self._emulated(model, pinned=True)
            if own.status == "failed" and own.error is not None:
                verdict = self._noise.weigh(own, verdict, model)
            verdict = replace(verdict, cosine=own.cosine, top1=own.top1)  # As the user will find them.
        if verdict.status != "failed":
            try:
                self._runner.cpu.load(model, optimise=saved_size(model) < PIECE_BYTES)
            except MissingKernelError:
                pass
            except CannotRunError as error:
                return self._broken(error)
        return verdict

    def _emulated(self, model: ir.Model, *, pinned: bool) -> Verdict:
        coverage = Coverage(emulated := runnable(model), MADE_BY.of)
        try:
            actual = self._runner.run(emulated, self._runner.prepare(emulated, pinned=pinned))
        except MissingKernelError as error:
            return Verdict.unchecked(self._tolerance, f"the CPU cannot run the result ({error}); use verify --provider")
        except CannotRunError as error:
            return self._broken(error)
        gaps = [
            f"the rounding inside a 16-bit {kind} is not emulated; "
            f"use {'--no-fuse' if is_fused else f'--fp32 {kind}'}, or verify --provider"
            for kind, is_fused in unmodelled(emulated, self.reference.original)
        ]
        unreached = coverage.gaps(actual, self.reference.criteria.more_data)
        verdict = self.judge.verdict(actual, "emulated on the CPU", [*unreached, *gaps], pinned=pinned)
        return replace(verdict, unjudged=_unjudged(emulated, verdict.unjudged, coverage.unseen(actual)))

    def _broken(self, error: CannotRunError) -> Verdict:
        return Verdict("failed", self._tolerance, why=f"the original runs, but the result does not: {error}")

    def trace(self, model: ir.Model) -> list[TensorError]:
        """On the trial where the model does worst."""
        if (suited := self.suited_to(model)) is not self:
            return suited.trace(model)
        runner, emulated = self._runner, runnable(model)
        trials = runner.prepare(emulated, pinned=True)
        findings = (self.reference.judge([run], [index]) for index, run in enumerate(runner.run(emulated, trials)))
        worst = trials[int(np.argmax([max((each.error for each in found.values()), default=0) for found in findings]))]
        original = self.reference.original.clone()
        return error_by_tensor(original, emulated, lambda each: all_ran(runner.attempt(each, [worst]))[0])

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


def verify(original: ir.Model, converted: ir.Model, criteria: Criteria, provider: str | None = None) -> Verdict:
    """Check any converter's output. It emulates the converted model, or runs it on `provider`."""
    for side in ("inputs", "outputs"):
        wanted, found = (_names(getattr(model.graph, side)) for model in (original, converted))
        if odd := (wanted ^ found if side == "inputs" else wanted - found):
            raise InputError(f"only one model has {min(odd)!r} among its {side}; give a model and its own conversion")
    proof = prove_any(original, converted, criteria.ranges or {}, provider)
    with Scratch() as scratch:
        checker = Checker(original, criteria, scratch).suited_to(converted)
        verdict = _verified(converted, checker.with_overflows(proof) or checker, provider)
    return replace(verdict, overflow=proof.summary(verdict))


def _verified(converted: ir.Model, checker: Checker, provider: str | None) -> Verdict:
    verdict = checker.check(converted) if provider is None else on_device(converted, checker, provider)
    if verdict.status == "failed":
        return checker.diagnose(converted, verdict)
    try:
        edges = checker.calibrate(converted)
    except CannotRunError:  # Only the device runs it.
        return verdict
    return replace(verdict, holds_for=(*verdict.holds_for, *edges.statements(edges.limits)))


def on_device(converted: ir.Model, checker: Checker, provider: str | None) -> Verdict:
    """There no branch can be forced, and no decision pinned."""
    session = Session(converted, provider, cuda_graphs=0, custom_ops=checker.reference.criteria.libraries)
    trials = checker.reference.trials
    plain = [index for index, each in enumerate(trials) if not each.forced]
    actual = [session.run(trials[index].feed) for index in plain]
    return checker.judge.verdict(actual, f"run on {session.provider}", checker.reference.gaps(plain), plain)


def _unjudged(emulated: ir.Model, doubted: Collection[str], unseen: Sequence[ir.Value]) -> tuple[str, ...]:
    """Of the original's nodes that are computed in 16 bits: the doubted, and those that did not run."""
    if not doubted and not unseen:
        return ()
    low = {each: stands_for(producer(each)) for each in observable(emulated) if MADE_BY.of(each) not in ("", "Cast")}
    idle, doubted = {*unseen, *(each.graph for each in unseen if each.graph is not emulated.graph)}, set(doubted)
    found = (
        origin.output
        for value, origins in low.items()
        for origin in origins
        if origin.output in doubted or value in idle or value.graph in idle
    )
    return tuple(dict.fromkeys(found))


def _names(values: list[ir.Value]) -> set[str]:
    return {str(value.name) for value in values if not value.is_initializer()}
