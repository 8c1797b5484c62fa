"""Choosing the trials, and running the original on them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import onnx_ir as ir

from ..analysis.decoder import decoder_of
from ..analysis.distances import distance_outputs
from ..analysis.roles import roles_of
from ..errors import CannotRunError, InputError
from ..graph.edit import Editor
from ..graph.nodes import key, op, walk
from ..runtime.cpu import Feed, Runner
from ..runtime.traits import weight_bytes
from ..runtime.worker import TimeLimitError
from ..samples.corners import SMALL_MODEL, Corners
from ..samples.features import narrowed, raw_features
from ..samples.feeder import Feeder, Stepper, around
from ..samples.generate import Generator, InputRanges, most_steps
from ..samples.levels import ignored_changes
from ..samples.prose import prose_samples
from ..samples.sample import ARRAYS, Sample, spread
from ..samples.sizes import SIZES, SampleShapes, Sizes, affordable, last_resorts
from ..samples.streams import long_stream
from ..spelling import warn
from .agreement import is_over_tokens
from .compare import Finding, Metric, finds_nothing, follows_padding, judge, real_tokens, with_other_padding
from .edges import LOUDER, louder, positive
from .parts import Parts
from .trials import Coverage, Trial, run_trials

_MOST_FORCED = 8
_RAW_SAMPLES = 8
# The results of all trials are held and compared at once. So many numbers are allowed for those of the built-in text,
# of the user's sentences, pictures or sound, and of the arrays that the user chose.
_PROSE_RESULTS, _MEDIA_RESULTS, _ARRAY_RESULTS = 1 << 23, 1 << 26, 1 << 28
_FEW_ARRAYS = 4
_FURTHER, _FURTHER_NUMBERS = 32, 1 << 19  # Samples, and the numbers in their inputs and results.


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

    @property
    def has_data(self) -> bool:
        return self.samples is not None or (self.feeder is not None and self.feeder.is_on_given_samples)

    @property
    def more_data(self) -> str:
        """How a message asks for samples. What the check lacks is not in those that it has."""
        return "other --data" if self.has_data else "--data"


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
        for name in (str(value.name) for value in original.graph.outputs if is_over_tokens(value, original)):
            self.partitions[name] = self.partitions[name]._replace(is_logits=True)
        self._coverage = Coverage(model, lambda value: op(value.producer()))
        self.trials: list[Trial] = []
        self.expected: list[Feed] = []
        self._sizes: Sizes | None = None
        """Of the samples that were generated, if the user gave none."""
        if trials:
            self._try(trials)
            return
        if criteria.samples is not None:
            self._take(criteria.samples)
        generated = self._generate() if criteria.samples is None or criteria.ranges else None
        self._sizes = generated[1] if generated and criteria.samples is None else None
        self._enter_branches()
        with suppress(TimeLimitError):  # A loop need not end on inputs that it was not meant for.
            if generated:
                self._add_features(*generated)
                self._add_corners(*generated)
            if generated and not criteria.ranges:
                self._add_prose(generated[1])
            self._add_stream()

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

    def _within(self, samples: Sequence[Sample], most: int) -> list[Sample]:
        """As many as give about `most` numbers, going by the results of the first."""
        least = _FEW_ARRAYS if samples and samples[0].unit == ARRAYS else 1
        if len(samples) <= least or not isinstance(run := self._run([Trial(samples[0])])[0], dict):
            return list(samples)
        growth = _numbers(run[name] for name in self.partitions) / _numbers(samples[0].values())
        total = growth * sum(_numbers(each.values()) for each in samples)
        return spread(samples, max(int(len(samples) * most / total), least))

    def _take(self, given: Sequence[Sample]) -> None:
        unit = given[0].unit
        samples = self._within(given, _ARRAY_RESULTS if unit == ARRAYS else _MEDIA_RESULTS)
        if len(samples) < len(given):
            used, total = (sum(each.count for each in group) for group in (samples, given))
            warn(f"the results are large, so the check takes {used} of {total} {unit}s, evenly spaced")
        refusals = self._try([Trial(feed, is_given=True) for feed in samples])
        taken = {id(each.feed) for each in self.trials}
        for name in (feed.name for feed in samples if id(feed) not in taken):
            raise InputError(
                f"{name}: the original does not run on this sample; correct it or leave it out ({refusals[0]})"
            )
        self._try([Trial(each) for each in self._next_step(samples)])

    def _next_step(self, samples: Sequence[Sample]) -> list[Feed]:
        """One on a cache, if these are all a decoder's prompts."""
        if not (stepper := self._stepper) or not samples or not all(map(stepper.is_first, samples)):
            return []
        unpadded = (each for each in samples if stepper.decoder.real(each, 1).all())
        return [each for each in [stepper.after(next(unpadded, samples[0]), 1)] if each]

    def _add_prose(self, sizes: Sizes) -> None:
        """Real text: for this model, or for the first of those that feed it."""
        feeder, feeds = self.criteria.feeder, list[Feed]()
        if feeder is None:
            samples = self._within(prose_samples(self.original), _PROSE_RESULTS)
            feeds = [*samples, *self._next_step(samples)]
        elif not feeder.is_on_given_samples and (feeder := feeder.starting_from(lambda each: prose_samples(each)[:1])):
            feeds = self._around(feeder.give(sizes, self.runner), sizes)
        self._keep_sound(Trial(each, kind="text") for each in feeds)

    def _samples(self, sizes: Sizes, first: int = 0, count: int | None = None) -> list[Feed]:
        """With a `count`, they are those at a second size."""
        feeder = self.criteria.feeder
        if feeder is not None and feeder.is_on_given_samples and count:
            return []
        return self._around((feeder and feeder.give(sizes, self.runner)) or [{}], sizes, first, count)

    def _around(self, fed: Sequence[Feed], sizes: Sizes, first: int = 0, count: int | None = None) -> list[Feed]:
        """Samples for each set of inputs that an earlier model gave."""
        found: list[Feed] = []
        for given in fed:
            usual = around(given, self._generator, sizes, first + len(found), count)
            found += (self._stepper and self._stepper.samples(usual, given, padded=not count)) or usual
        return found

    def _affordable(self, sizes: Sizes) -> Sizes:
        return affordable(self.original, self.roles, self._generator.shapes, sizes)

    def _generate(self) -> tuple[Feed, Sizes]:
        """Until the original runs on some, every branch is entered, and every output says something.

        Returns the first that it ran on, with its sizes.
        """
        refusals, tried, accepted = [], [], list[tuple[Feed, Sizes]]()
        steps = self._generator.most_steps if self._iterates else 0
        for sizes, other in chain(SIZES, last_resorts(self.original, self.roles, self._generator.shapes)):
            if accepted and (sizes, other) not in SIZES:
                break
            if sizes == SIZES[0][0] and steps:  # An error may build up along the axis that is stepped through.
                other = other._replace(tokens=min(steps, sizes.steps), signal=min(steps, sizes.steps))
            sizes, other = self._affordable(sizes), self._affordable(other)
            outline, other_outline = (_outline(self._generator.samples(each, count=1)[0]) for each in (sizes, other))
            if outline in tried:
                continue
            samples = self._samples(sizes)
            if other_outline != outline:
                samples += self._samples(other, len(samples), 1)
            tried.append(outline)
            before = len(self.trials)
            refusals += self._try([Trial(each) for each in samples])
            self._drop_runaways(before)
            if len(self.trials) > before:
                first = self.trials[before].feed
                accepted.append((first, sizes if _outline(first) != other_outline else other))
            if len(accepted) == 2 or (accepted and not self._is_silent() and not self._coverage.unseen(self.expected)):
                break
        if not accepted:
            raise CannotRunError(f"the original refuses generated samples ({refusals[0]}); give --data or --shape")
        if self._is_silent() and not self.criteria.ranges and (loud := louder(self.trials[0].feed, self.roles)):
            self._try([Trial(loud)])
        return accepted[0]

    def further_trials(self) -> list[Trial]:
        """More generated samples like the first, if they cost next to nothing."""
        if self._sizes is None or self._stepper or self._iterates or self.criteria.feeder is not None:
            return []
        numbers = _numbers([*self.trials[0].feed.values(), *self.expected[0].values()])
        count = min(_FURTHER, _FURTHER_NUMBERS // numbers) if weight_bytes(self.original) < SMALL_MODEL else 0
        return [Trial(each) for each in self._generator.samples(self._sizes, len(self.trials), count)] if count else []

    def _add_features(self, usual: Feed, sizes: Sizes) -> None:
        """Samples of the raw features that the graph scales or ignores. Or positive ones, if all others gave NaN."""
        if self.criteria.feeder is not None or self._stepper:
            return
        free = {value: role for value, role in self.roles.items() if value.name not in self._generator.ranges}
        ignored = ignored_changes(
            self.original,
            free,
            usual,
            draw=lambda: self._generator.samples(sizes, len(self.trials), 1)[0],
            run=lambda feeds: self._run([Trial(each) for each in feeds]),
        )
        self._keep_sound(Trial(usual | each, kind="level") for each in ignored)
        # The scale of a signal is told by its filter's gain for a level, which a high-pass filter lacks.
        filtered = {name for each in ignored for name in each}
        scalable = {value: role for value, role in free.items() if role.kind != "audio" or value.name not in filtered}
        if spreads := raw_features(self.original, scalable, usual, self.runner):
            feeds = replace(self._generator, spreads=spreads).samples(sizes, count=_RAW_SAMPLES)
            trials = [Trial(each, kind="features") for each in feeds]
            if narrow := narrowed(spreads, self.original):
                feeds = replace(self._generator, spreads=spreads | narrow).samples(sizes, count=2)
                trials += [Trial(each, kind="level") for each in feeds]
            self._keep_sound(trials)
        if all(any(_has_nan(run[name]) for name in self.partitions) for run in self.expected):
            feeds = [positive(each.feed, free) for each in self.trials if not each.forced and not each.is_given]
            self._keep_sound(Trial(each, kind="features") for each in feeds)

    def _add_corners(self, usual: Feed, sizes: Sizes) -> None:
        """All cases are tried together, since loading the model costs more than running it."""
        fed = self.criteria.feeder.links if self.criteria.feeder else ()
        corners = Corners(self.original, self._generator, usual, sizes, fixed={*fed, *self._generator.ranges})
        tried = [each.feed for each in self.trials]
        cases = [corners.past_windows(tried, lambda longer: self._samples(longer, count=1)), corners.extreme_rows()]
        if not self._stepper:
            cases += [*corners.of_contents(), *([] if fed else corners.of_sizes(tried))]
        while offers := [(case, feeds) for case in cases if (feeds := next(case, None)) is not None]:
            trials = (Trial(feed, kind="corner") for _, feeds in offers for feed in feeds)
            kept = self._keep_sound(trials, may_run_away=self._iterates)
            cases = [case for case, feeds in offers if kept.isdisjoint(map(id, feeds))]

    def sound(self, trials: Iterable[Trial], *, may_run_away: bool = False) -> list[tuple[Trial, Feed]]:
        """Those that the original runs with no NaN, each with its results."""
        trials, found, is_unsound = list(trials), [], _has_run_away if may_run_away else _has_nan
        for trial, run in zip(trials, self._run(trials), strict=True):
            if isinstance(run, dict) and not any(is_unsound(run[name]) for name in self.partitions):
                found.append((trial, run))
        return found

    def _keep_sound(self, trials: Iterable[Trial], *, may_run_away: bool = False) -> set[int]:
        """Returns the ids of the feeds that it kept."""
        found = self.sound(trials, may_run_away=may_run_away)
        self.trials += [trial for trial, _ in found]
        self.expected += [run for _, run in found]
        return {id(trial.feed) for trial, _ in found}

    def _add_stream(self) -> None:
        """An error that one step hides builds up in a state that is fed back."""
        if self._stepper:
            return
        given, first = [each.feed for each in self.trials if each.is_given and not each.forced], self.trials[0].feed
        results = {name: self.expected[0][name] for name in self.partitions}
        found = long_stream(self.original, self._generator, self.runner, first, results, given)
        if found is not None:
            self._try([Trial(found[0], kind="corner", lead_in=found[1])])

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
            for sizes in (each for pair in SIZES for each in pair):
                try:
                    self._keep_useful([Trial(each) for each in self._generator.samples(self._affordable(sizes))])
                except CannotRunError:  # Nothing can be made up for this model.
                    return

    def _keep_useful(self, trials: Sequence[Trial]) -> None:
        """Keeps those that reach something new, with finite results."""
        for trial, result in self.sound(trials):
            if len(self._coverage.unseen([*self.expected, result])) < len(self._coverage.unseen(self.expected)):
                self.trials.append(trial)
                self.expected.append(result)

    @cached_property
    def leading(self) -> list[int]:
        """The first trial, and each that was the first to reach something."""
        return self._coverage.first_to_reach(self.expected)

    @property
    def is_thin(self) -> bool:
        """Whether the trials are only a few sentences, pictures or rows of the user's."""
        counts = [each.feed.count if isinstance(each.feed, Sample) else 1 for each in self.trials]
        return self.criteria.samples is not None and sum(counts) < _FEW_ARRAYS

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
            runs = (run for trial, run in zip(self.trials, self.expected, strict=True) if trial.kind == "usual")
            if any(finds_nothing(run[name], run.get(partition.labels), partition) for run in runs):
                doubt = f"output {name!r} finds nothing in some generated samples, unlike in real ones"
                doubts.append(f"{doubt}; give {self.criteria.more_data}")
        return doubts

    @cached_property
    def distances(self) -> list[ir.Value]:
        """The outputs that only real inputs can judge."""
        return [] if self.criteria.has_data else distance_outputs(self.original)

    def gaps(self, only: Sequence[int]) -> list[str]:
        """What these trials do not reach."""
        return self._coverage.gaps((self.expected[index] for index in only), self.criteria.more_data)

    def judge(self, actual: Sequence[Feed], only: Sequence[int] = ()) -> dict[str, Finding]:
        """Each output. `only` names the trials that `actual` is for, if they are not all."""
        indices, tolerance = only or range(len(self.trials)), self.criteria.tolerance
        runs, first = dict(zip(indices, actual, strict=True)), self.trials[0].feed
        others = (each.feed for each in self.trials if each.kind == "usual")
        must_vary = bool(self._data) and any(
            not any(np.array_equal(first[name], feed[name]) for name in self._data) for feed in others
        )
        by_kind: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            by_kind[self.trials[index].kind].append(index)
        corners = by_kind.pop("corner", [])

        def among(group: list[int], name: str, real: Mapping[tuple[int, str], np.ndarray]) -> Finding:
            wanted, found = [self.expected[index][name] for index in group], [runs[index][name] for index in group]
            labels = [self.expected[index].get(self.partitions[name].labels) for index in group]
            tokens = [real.get((index, name)) for index in group]
            return judge(wanted, found, tolerance, self.partitions[name], labels, tokens, must_vary=must_vary)

        def finding(name: str, real: Mapping[tuple[int, str], np.ndarray]) -> Finding:
            """Large results of one kind must not hide another's errors. Corner cases can only show a miss."""
            own = [among(group, name, real) for group in by_kind.values() or [corners]]
            # Corner cases are too few to give a scale of their own.
            every = [*own, among([*by_kind.get("usual", ()), *corners], name, real)] if corners else own
            error, stretch = max(each.error for each in every), max(each.worst_stretch for each in every)
            return min(own, key=lambda each: bool(each.silence))._replace(error=error, worst_stretch=stretch)

        findings = {name: finding(name, {}) for name in self.partitions}
        doubted = [name for name, each in findings.items() if max(each.error, each.worst_stretch) > tolerance]
        for name in doubted if doubted and self._real else ():
            findings[name] = finding(name, self._real)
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


def _numbers(tensors: Iterable[object]) -> int:
    return max(sum(each.size for each in tensors if isinstance(each, np.ndarray)), 1)


def _outline(feed: Feed) -> list[object]:
    return [each.tolist() if each.size == 1 and each.dtype.kind == "i" else each.shape for each in feed.values()]


def _has_run_away(result: object) -> bool:
    is_float = isinstance(result, np.ndarray) and result.dtype.kind == "f"
    return is_float and not 1e-4 < np.abs(np.asarray(result)).max(initial=0) < 1e4


def _has_nan(result: object) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind == "f" and bool(np.isnan(result).any())
