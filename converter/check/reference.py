"""Choosing the trials, and running the original on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ..analysis.decoder import decoder_of
from ..analysis.roles import roles_of
from ..errors import CannotRunError, InputError
from ..graph.edit import Editor
from ..graph.nodes import key, op, walk
from ..runtime.cpu import Feed, Runner
from ..samples.feeder import Feeder, Stepper, around
from ..samples.generate import Generator, InputRanges, most_steps
from ..samples.given import Sample
from ..samples.sizes import SIZES, SampleShapes, Sizes, affordable
from .compare import Finding, Metric, finds_nothing, follows_padding, judge, real_tokens, with_other_padding
from .edges import LOUDER, louder
from .parts import Parts
from .trials import Coverage, Trial, run_trials

_MOST_FORCED = 8


@dataclass(frozen=True)
class Criteria:
    tolerance: float
    samples: Sequence[Sample] | None = None
    """The user's. With none, they are generated."""
    shapes: SampleShapes | None = None
    metric: Metric | None = None
    ranges: InputRanges | None = None
    seconds: float | None = None
    """The user's limit on one run."""
    feeder: Feeder | None = None
    libraries: tuple[str, ...] = ()
    """Of custom ops. They are code, so only the caller may name them: no model and no plan does."""


class Reference:
    def __init__(self, original: ir.Model, criteria: Criteria, runner: Runner, trials: Sequence[Trial] = ()) -> None:
        """`original` is an emulation. With `trials`, it chooses none."""
        self.original, self.criteria, self.runner = original, criteria, runner
        roles = roles_of(original)
        self.roles = {value: role for value, role in roles.items() if isinstance(value.type, ir.TensorType)}
        self.ifs = [node for node in walk(original.graph) if op(node) == "If"]
        self._iterates = any(op(node) in ("Loop", "Scan") for node in walk(original.graph))
        self._generator = Generator(roles, criteria.shapes or {}, criteria.ranges or {}, most_steps(original))
        decoder = decoder_of(original, roles)
        self._stepper = decoder and Stepper(decoder, self._generator, original, runner)
        self._model = model = original.clone()
        self._branches = {key(node): node for node in walk(model.graph) if op(node) == "If"}
        parts, editor = Parts(model), Editor(model)
        self.partitions = {str(value.name): parts.partition(value, editor) for value in list(model.graph.outputs)}
        self._coverage = Coverage(model, lambda value: op(value.producer()))
        self.trials: list[Trial] = []
        self.expected: list[Feed] = []
        if trials:
            self._try(trials)
            return
        if criteria.samples is not None:
            self._take(criteria.samples)
        if criteria.samples is None or criteria.ranges:
            self._generate()
        self._enter_branches()

    def _run(self, trials: Sequence[Trial]) -> list[Feed | CannotRunError]:
        return run_trials(trials, self._model, self._branches, self.runner)

    def _try(self, trials: Sequence[Trial]) -> list[CannotRunError]:
        """Keeps those that the original runs, and returns its refusals."""
        results = self._run(trials)
        for trial, result in zip(trials, results, strict=True):
            if isinstance(result, dict):
                self.trials.append(trial)
                self.expected.append(result)
        return [each for each in results if isinstance(each, CannotRunError)]

    def _take(self, samples: Sequence[Sample]) -> None:
        refusals = self._try([Trial(feed, is_given=True) for feed in samples])
        for name in (feed.name for feed in samples if all(feed is not each.feed for each in self.trials)):
            raise InputError(
                f"{name}: the original does not run on this sample; correct it or leave it out ({refusals[0]})"
            )
        if (stepper := self._stepper) and all(map(stepper.is_first, samples)):  # Then no cache has been read yet.
            unpadded = (each for each in samples if stepper.decoder.real(each, 1).all())
            self._try([Trial(each) for each in [stepper.after(next(unpadded, samples[0]), 1)] if each])

    def _samples(self, sizes: Sizes, first: int = 0, count: int | None = None) -> list[Feed]:
        """With a `count`, they are those at a second size."""
        feeder, found = self.criteria.feeder, list[Feed]()
        if feeder is not None and feeder.is_on_given_samples and count:
            return found
        for given in (feeder and feeder.give(sizes, self.runner)) or [{}]:
            usual = around(given, self._generator, sizes, first + len(found), count)
            found += (self._stepper and self._stepper.samples(usual, given, padded=not count)) or usual
        return found

    def _affordable(self, sizes: Sizes) -> Sizes:
        return affordable(self.original, self.roles, self._generator.shapes, sizes)

    def _generate(self) -> None:
        """Until the original runs on some, every branch is entered, and every output says something."""
        refusals, tried, accepted = [], [], 0
        steps = self._generator.most_steps if self._iterates else 0
        for sizes, other in SIZES:
            if sizes == SIZES[0][0] and steps:  # An error may build up along the axis that is stepped through.
                other = other._replace(tokens=min(steps, sizes.steps), signal=min(steps, sizes.steps))
            is_least = sizes.tokens == 1
            sizes, other = self._affordable(sizes), self._affordable(other)
            outline, other_outline = (_outline(self._generator.samples(each, count=1)[0]) for each in (sizes, other))
            if outline in tried or (accepted and is_least):
                continue
            samples = self._samples(sizes)
            if other_outline != outline:
                samples += self._samples(other, len(samples), 1)
            tried.append(outline)
            before = len(self.trials)
            refusals += self._try([Trial(each) for each in samples])
            self._drop_runaways(before)
            accepted += len(self.trials) > before
            if accepted == 2 or (accepted and not self._is_silent() and not self._coverage.unseen(self.expected)):
                break
        if not accepted:
            raise CannotRunError(f"the original refuses generated samples ({refusals[0]}); give --data or --shape")
        if self._is_silent() and not self.criteria.ranges and (loud := louder(self.trials[0].feed, self.roles)):
            self._try([Trial(loud)])

    def _drop_runaways(self, start: int) -> None:
        """A state that explodes or dies out has run for more steps than the model is meant for."""
        if self._iterates and not self._generator.ranges:
            runs = list(zip(self.trials[start:], self.expected[start:], strict=True))
            sound = [
                (trial, run) for trial, run in runs if not any(_has_run_away(run[name]) for name in self.partitions)
            ]
            if sound:
                self.trials[start:], self.expected[start:] = zip(*sound, strict=True)

    def _is_silent(self) -> bool:
        return any(each.silence for each in self.judge(self.expected).values())

    def _enter_branches(self) -> None:
        """By fainter or louder samples, else by force, else by generated samples."""
        if self._coverage.ways_in(self.expected):  # A branch for faint inputs should not be forced on loud ones.
            first = self.trials[0]
            scaled = (louder(first.feed, self.roles, factor) for factor in (1e-2, 1e-4, LOUDER))
            self._keep_useful([Trial(feed) for feed in scaled if feed])
        failed: list[object] = []
        for _ in range(_MOST_FORCED):
            if not (ways := [each for each in self._coverage.ways_in(self.expected) if each not in failed]):
                break
            # Many Ifs, as in a layer that is repeated, are forced at once.
            together = frozenset({name: side for way in reversed(ways) for name, side in way}.items())
            forced = ways[0] if together in failed else together
            self._keep_useful([each._replace(forced=forced) for each in self.trials if not each.forced][:4])
            failed.append(forced)
        if self.criteria.samples is not None and self._coverage.ways_in(self.expected):
            for sizes in (each for pair in SIZES[:3] for each in pair):
                try:
                    self._keep_useful([Trial(each) for each in self._generator.samples(self._affordable(sizes))])
                except CannotRunError:  # Nothing can be made up for this model.
                    return

    def _keep_useful(self, trials: Sequence[Trial]) -> None:
        """Keeps those that reach something new, with finite results."""
        for trial, result in zip(trials, self._run(trials), strict=True):
            if not isinstance(result, dict) or any(_has_nan(result[name]) for name in self.partitions):
                continue
            if len(self._coverage.unseen([*self.expected, result])) < len(self._coverage.unseen(self.expected)):
                self.trials.append(trial)
                self.expected.append(result)

    @cached_property
    def leading(self) -> list[int]:
        """The first trial, and each that was the first to reach something."""
        left = [len(self._coverage.unseen(self.expected[: count + 1])) for count in range(len(self.trials))]
        return [index for index, count in enumerate(left) if not index or count < left[index - 1]]

    @cached_property
    def is_all_zeros(self) -> bool:
        """Such trials judge nothing, whatever the biases make of them."""
        data = [each.feed[name] for each in self.trials for name in self._data]
        return bool(data) and all(isinstance(each, np.ndarray) and not each.any() for each in data)

    @cached_property
    def doubts(self) -> list[str]:
        """Why the trials may be too little evidence, though every output says something on them."""
        feeds, doubts = [each.feed for each in self.trials], []
        if self.is_all_zeros:
            doubts.append("the samples hold only zeros; give other --data")
        for name, (low, high) in (self.criteria.ranges or {}).items():
            seen = np.concatenate([feed[name].ravel() for feed in feeds])
            kind = next(role.kind for value, role in self.roles.items() if value.name == name)
            if (
                kind not in ("audio", "image")
                and max(seen.min(initial=high) - low, high - seen.max(initial=low)) > (high - low) / 100 + 0.5
            ):
                doubts.append(f"the original refuses the ends of the range of {name!r}; give a narrower --range")
        # A detector that finds nothing at all in a made-up sample does not take it for its kind of input.
        for name, partition in self.partitions.items() if self.criteria.samples is None else ():
            if any(finds_nothing(run[name], run.get(partition.labels), partition) for run in self.expected):
                doubts.append(
                    f"output {name!r} finds nothing in some generated samples, unlike in real ones; give --data"
                )
        return doubts

    def gaps(self, only: Sequence[int]) -> list[str]:
        """What these trials do not reach."""
        return self._coverage.gaps(self.expected[index] for index in only)

    def judge(self, actual: Sequence[Feed], only: Sequence[int] = ()) -> dict[str, Finding]:
        """Each output. `only` names the trials that `actual` is for, if they are not all."""
        indices, tolerance = only or range(len(self.trials)), self.criteria.tolerance
        first, *others = (each.feed for each in self.trials)
        must_vary = any(
            self._data and not any(np.array_equal(first[n], feed[n]) for n in self._data) for feed in others
        )

        def finding(name: str, real: Sequence[np.ndarray | None]) -> Finding:
            wanted, found = [self.expected[index][name] for index in indices], [run[name] for run in actual]
            labels = [self.expected[index].get(self.partitions[name].labels) for index in indices]
            return judge(wanted, found, tolerance, self.partitions[name], labels, real, must_vary=must_vary)

        findings = {name: finding(name, [None] * len(indices)) for name in self.partitions}
        for name in (name for name, each in findings.items() if each.error > tolerance and self._real):
            findings[name] = finding(name, [self._real.get((index, name)) for index in indices])
        return findings

    @cached_property
    def _data(self) -> list[str]:
        return [
            str(value.name) for value, role in self.roles.items() if role.kind in ("audio", "ids", "image", "other")
        ]

    @cached_property
    def _real(self) -> dict[tuple[int, str], np.ndarray]:
        """By trial and output: the tokens that are no padding, where that output has rows for padding."""
        found = enumerate(real_tokens(each.feed, self.roles) for each in self.trials)
        tokens = {index: real for index, real in found if real is not None}
        trials = [
            self.trials[i]._replace(feed=with_other_padding(self.trials[i].feed, self.roles, tokens[i])) for i in tokens
        ]
        results = zip(tokens, self._run(trials), strict=True)
        return {
            (index, name): tokens[index]
            for index, run in results
            for name in self.partitions
            if isinstance(run, dict) and follows_padding(self.expected[index][name], run[name], tokens[index])
        }


def _outline(feed: Feed) -> list[object]:
    return [each.tolist() if each.size == 1 and each.dtype.kind == "i" else each.shape for each in feed.values()]


def _has_run_away(result: object) -> bool:
    is_float = isinstance(result, np.ndarray) and result.dtype.kind == "f"
    return is_float and not 1e-4 < np.abs(np.asarray(result)).max(initial=0) < 1e4


def _has_nan(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind == "f" and bool(np.isnan(result).any())
