"""From a model's results to a verdict."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

from ..analysis.flow import sources, upstream
from ..errors import CannotRunError
from ..graph.builder import Builder
from ..graph.edit import Editor
from ..graph.nodes import FLOAT, is_tensor, op, producer, stands_for, walk
from ..ops import HEAVY
from ..runtime.cpu import Feed
from ..runtime.distance import CHAOS, NUDGE, all_finite
from ..samples.sample import ARRAYS, Sample
from .agreement import measure_of, measured
from .compare import Finding, real_tokens
from .edges import tried
from .runner import TrialRunner
from .trials import Trial
from .verdict import Verdict


class Judge:
    def __init__(self, runner: TrialRunner) -> None:
        self._runner, self._reference, self._criteria = runner, runner.reference, runner.reference.criteria

    def verdict(
        self, actual: Sequence[Feed], where: str, gaps: Sequence[str], only: Sequence[int] = (), *, pinned: bool = False
    ) -> Verdict:
        """`gaps` say what did not run. `only` names the trials that `actual` is for, if they are not all."""
        tolerance, reference = self._criteria.tolerance, self._reference
        findings = self._findings(actual, only, pinned=pinned)
        errors = self._errors(findings, actual, only)
        missed = [name for name, error in errors.items() if error > tolerance]
        # A miss that a flipped decision may explain is no chaos, and nor is an overflow.
        suspects = missed if missed and (pinned or not self._runner.decisions) else ()
        chaotic = tuple(
            name
            for name in suspects
            if all_finite(run.get(name) for run in actual) and self._sensitivity.get(name, 0) > max(tolerance, CHAOS)
        )
        give = f"give {self._criteria.more_data}"
        remedy = f"{give} on which it varies" if self._criteria.samples is None else give
        silent = [
            f"output {name!r} {each.silence} on the samples; {remedy}"
            for name, each in findings.items()
            if each.silence
        ]
        silent += [
            f"output {each.name!r} is a distance, which may be far smaller and more sensitive on real inputs; {give}"
            for each in reference.distances
        ]
        chaos = f"is chaotic, past the tolerance in fp32 too; {give} on which it is not, or a metric of your own"
        missing = (*(silent or reference.doubts), *(f"output {name!r} {chaos}" for name in chaotic), *gaps)
        trials, has_failed = [reference.trials[index] for index in only] or reference.trials, len(missed) > len(chaotic)
        unless_failed: Literal["unchecked", "passed"] = "unchecked" if missing else "passed"
        stretches = (each.worst_stretch for name, each in findings.items() if name not in chaotic)
        return Verdict(
            "failed" if has_failed else unless_failed,
            tolerance,
            errors,
            f"{_counted(trials)}, {where}" + (", with the original's decisions" if pinned else ""),
            chaotic,
            why="" if has_failed else next(iter(missing), ""),
            missing=missing,
            holds_for=tuple(tried([each.feed for each in trials], reference.roles)),
            unjudged=self._unjudged(findings, chaotic) if silent or chaotic or reference.is_all_zeros else (),
            cosine=self._agreement("cosine", findings, actual, only),
            top1=self._agreement("top1", findings, actual, only),
            worst_stretch=max(stretches, default=0.0) if self._criteria.metric is None else 0.0,
        )

    def _agreement(
        self, kind: str, findings: dict[str, Finding], actual: Sequence[Feed], only: Sequence[int]
    ) -> dict[str, float]:
        """An output that overflows has none, even if its top class is kept."""
        reference, found = self._reference, {}
        indices = only or range(len(reference.trials))
        for value in reference.original.graph.outputs:
            name, measure = str(value.name), measure_of(value)
            if measure is not None and measure.name == kind and findings[name].error < math.inf:
                real = [real_tokens(reference.trials[index].feed, reference.roles) for index in indices]
                expected = [reference.expected[index][name] for index in indices]
                found[name] = measured(measure, expected, [run[name] for run in actual], real)
        return {name: each for name, each in found.items() if each is not None}

    def _unjudged(self, findings: dict[str, Finding], chaotic: Sequence[str]) -> tuple[str, ...]:
        """The original's nodes that lead to nothing on which the trials are evidence."""
        graph, judged = self._reference.original.graph, set[str]()
        if not (self._reference.is_all_zeros or "metric" in chaotic):
            judged = {tensor for name, each in findings.items() if name not in chaotic for tensor in each.judged}
        ends = (value for node in walk(graph) for value in node.outputs if value.name in judged)
        vouched_for, live = (upstream(each, lambda _: True, sources) for each in (ends, graph.outputs))
        doubted = upstream(self._reference.distances, lambda _: True, sources)
        nodes = (node for node in live if node not in vouched_for or node in doubted)
        return tuple(each.output for each in stands_for(*nodes))

    def _findings(self, actual: Sequence[Feed], only: Sequence[int], *, pinned: bool) -> dict[str, Finding]:
        findings = self._reference.judge(actual, only)
        if not pinned or (decided := self._runner.decisions) is None:
            return findings
        # What follows from the decisions alone is now given, so its evidence is in what they were made from.
        for value in self._reference.original.graph.outputs:
            if not decided.parts.part(value).is_computed:
                findings[str(value.name)] = Finding(findings[str(value.name)].error)
        inner = dict(decided.judge(actual, self._criteria.tolerance))
        worst = sorted(inner, key=lambda name: inner[name].error)[-1:]
        silent = [name for name, each in inner.items() if each.silence][:1]
        judged = tuple(tensor for each in inner.values() for tensor in each.judged)
        return findings | {name: inner[name]._replace(judged=judged) for name in (*worst, *silent)}

    def _errors(self, findings: dict[str, Finding], actual: Sequence[Feed], only: Sequence[int]) -> dict[str, float]:
        if (metric := self._criteria.metric) is None:
            return {name: each.error for name, each in findings.items()}
        expected = [self._reference.expected[index] for index in only] or self._reference.expected
        pairs = zip(expected, actual, strict=True)
        values = [float(metric(*({name: run[name] for name in findings} for run in pair))) for pair in pairs]
        return {"metric": max(math.inf if math.isnan(value) else value for value in values)}

    @cached_property
    def _sensitivity(self) -> dict[str, float]:
        """The errors of the original itself, when each heavy op's result is changed in its last bits."""
        model = self._reference.original.clone()
        builder = Builder(Editor(model))
        for node in [node for node in walk(model.graph) if op(node) in HEAVY]:
            for value in [value for value in node.outputs if value.name and is_tensor(value, FLOAT)]:
                nudged = builder.after(value).add("Mul", value, NUDGE)
                builder.editor.replace(value, nudged)
                producer(nudged).replace_input_with(0, value)
        try:
            actual = self._runner.run(model, self._runner.prepare(model, pinned=True))
        except CannotRunError:  # That leaves a miss a miss.
            return {}
        return self._errors(self._findings(actual, (), pinned=True), actual, ())


def _counted(trials: Sequence[Trial]) -> str:
    """A batch of the user's counts as the sentences, pictures or rows that it holds."""
    counts: Counter[tuple[str, str]] = Counter()
    for trial in (each for each in trials if not each.forced):
        if isinstance(trial.feed, Sample):
            counts["given" if trial.is_given else "built-in", trial.feed.unit] += trial.feed.count
        else:
            counts["given" if trial.is_given else "generated", ARRAYS] += 1
    parts = [f"{count} {source} {unit}{'s' * (count != 1)}" for (source, unit), count in counts.items()]
    if counts.keys() == {("given", ARRAYS), ("generated", ARRAYS)}:
        parts = [f"{counts['given', ARRAYS]} given and {counts['generated', ARRAYS]} generated samples"]
    forced = sum(bool(each.forced) for each in trials)
    return " and ".join([*parts, f"{forced} with a branch forced"] if forced else parts)
