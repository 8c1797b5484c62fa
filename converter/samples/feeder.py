"""Samples that come from running a model, since noise is nothing that a decoder's cache or its encoder's states hold.

A `Feeder` is the model that runs before this one. A `Stepper` runs a decoder as it is used: step by step.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from ..analysis.decoder import Decoder
from ..analysis.roles import roles_of
from ..runtime.cpu import Feed, Runner
from ..runtime.emulation import emulate
from .generate import Generator
from .sample import ARRAYS, Sample, spread
from .sizes import SIZES, Sizes, axis_names, fixed_size

# Each leads to several steps of a decoder, with scores for every token of every row.
_MOST_ARRAYS, _MOST_PREPARED, _MOST_ROWS = 64, 4, 2


@dataclass(frozen=True)
class Feeder:
    name: str
    model: ir.Model
    links: Mapping[str, str]
    """For each input of the next model that it gives: which of its own outputs, or inputs, that is."""
    samples: Sequence[Sample] | None = None
    """The user's."""
    before: "Feeder | None" = None

    @property
    def is_on_given_samples(self) -> bool:
        return self.samples is not None or (self.before is not None and self.before.is_on_given_samples)

    @cached_property
    def _runnable(self) -> ir.Model:
        return emulate(self.model)

    def starting_from(self, samples_of: Callable[[ir.Model], Sequence[Sample]]) -> "Feeder | None":
        """With these samples for the first model of the chain, if there are any."""
        if self.before is not None:
            before = self.before.starting_from(samples_of)
            return before and replace(self, before=before)
        samples = samples_of(self.model)
        return replace(self, samples=samples) if samples else None

    def _few(self, samples: Sequence[Sample]) -> list[Feed]:
        if samples[0].unit == ARRAYS:
            return [*spread(samples, _MOST_ARRAYS)]
        has_batch = all(len(value.shape or ()) > 1 and not fixed_size(value, 0) for value in roles_of(self.model))
        rows = slice(_MOST_ROWS) if has_batch else ...
        return [{name: each[rows] for name, each in feed.items()} for feed in spread(samples, _MOST_PREPARED)]

    def give(self, sizes: Sizes, runner: Runner) -> list[Feed]:
        """The next model's inputs, for some of the user's samples or else a generated one, if it runs on that."""
        if self.samples is not None:
            feeds = self._few(self.samples)
        else:
            generator = Generator(roles_of(self._runnable), {}, {})
            earlier = [{}] if self.before is None else self.before.give(sizes, runner)
            feeds = [around(given, generator, sizes, count=1)[0] for given in earlier]
        runs = zip(feeds, runner.attempt(self._runnable, feeds), strict=True)
        found = (feed | results for feed, results in runs if isinstance(results, dict))
        return [{name: each[link] for name, link in self.links.items()} for each in found]


def around(given: Feed, generator: Generator, sizes: Sizes, first: int = 0, count: int | None = None) -> list[Feed]:
    """Generated samples that have these inputs, and sizes to match."""
    if given:
        sizes = sizes._replace(batch=len(next(iter(given.values()))))
        generator = replace(
            generator, shapes={**generator.shapes, **{name: each.shape for name, each in given.items()}}
        )
    types = {str(value.name): value.dtype.numpy() for value in generator.roles if value.dtype}
    typed = {name: each.astype(types[name], copy=False) for name, each in given.items()}
    return [sample | typed for sample in generator.samples(sizes, first, count)]


def as_first_step(feed: Feed, decoder: Decoder) -> Feed:
    """A decoder's sample may be a prompt, with no cache."""
    shape = np.shape(feed.get(str(decoder.tokens[0].name), ()))
    if len(shape) < 2 or any(value.name in feed for value in decoder.growing):
        return feed
    real = decoder.real(feed | {str(decoder.tokens[0].name): np.empty(shape[:1])}, shape[1])
    if real.shape != shape[:2]:
        real = np.ones(shape[:2], bool)
    return decoder.empty(shape[0]) | decoder.derived(real, shape[1]) | feed


@dataclass(frozen=True)
class Stepper:
    decoder: Decoder
    generator: Generator
    model: ir.Model
    runner: Runner

    def samples(self, usual: Sequence[Feed], given: Feed, *, padded: bool) -> list[Feed]:
        """Three steps at the sizes of `usual`, of which the first is padded on the left; and one padded on the right.

        `given` comes from the models before this one. None are returned if the model has no such steps.
        """
        decoder, base = self.decoder, usual[0]
        (batch, new), cache = base[str(decoder.tokens[0].name)].shape[:2], str(decoder.growing[0].name)
        if cache in given:
            past = given[cache].shape[-2]
            start = self._step(base, np.ones((batch, past), bool), new, 0)
        else:
            past = (base[cache].shape[-2] if self._is_past_sized else 0) or new
            start = self._step(base | decoder.empty(batch), np.ones((batch, 0), bool), past, 0)
        firsts = [start]
        if padded and decoder.mask is not None and cache not in given:
            real = decoder.real(start, 0)
            real[-1, : real.shape[1] // 4] = False
            firsts = [start | decoder.derived(each, real.shape[1]) for each in (real, real[:, ::-1])]
        if (second := self.after(firsts[0], new)) is None:
            return []
        # An input that picks among a few values gets each of them.
        picks = [str(value.name) for value, role in self.generator.roles.items() if role.values]
        variants = [second | {name: each[name] for name in picks} for each in usual[1:]] if picks else []
        return [second, *variants, *filter(None, [self.after(second, 1)]), *firsts]

    @property
    def _is_past_sized(self) -> bool:
        """Whether the user gave a size for the cache. If not, the prompt has as many tokens as a step."""
        names = (name for value in self.decoder.growing for name in (value.name, *axis_names(value)[1:]))
        return any(name in self.generator.shapes for name in names)

    def after(self, feed: Feed, new: int) -> Feed | None:
        """The next step, with made-up tokens on the caches that this one returns."""
        decoder, (results,) = self.decoder, self.runner.attempt(self.model, [feed])
        if not isinstance(results, dict):
            return None
        caches = decoder.fed_back(results, is_first=self.is_first(feed))
        if not (cache := caches[str(decoder.growing[0].name)]).size:
            return None
        step = self._step(feed | caches, decoder.real(feed, cache.shape[-2]), new, cache.shape[-2])
        return step | self._likeliest(step, results)

    def _likeliest(self, step: Feed, results: Feed) -> Feed:
        """A lone token is the model's own choice, as in use. One that it would never write can be all but chaotic."""
        ids = self.decoder.tokens[0]
        made_up, words = step[str(ids.name)], self.generator.roles[ids].rows
        for scores in (results[str(value.name)] for value in self.model.graph.outputs):
            if isinstance(scores, np.ndarray) and scores.ndim == 3 and scores.shape[::2] == (made_up.size, words):
                return {str(ids.name): scores[:, -1].argmax(-1).reshape(made_up.shape).astype(made_up.dtype)}
        return {}

    def is_first(self, feed: Feed) -> bool:
        flags = self.decoder.flags.items()
        return not feed[str(self.decoder.growing[0].name)].size or any(
            feed[str(value.name)].item() != on_past for value, on_past in flags
        )

    def _step(self, feed: Feed, real: np.ndarray, new: int, seed: int) -> Feed:
        tokens = self.decoder.tokens
        if isinstance(declared := (tokens[0].shape or (0, new))[1], int) and declared > 0:
            new = declared
        shapes = {str(value.name): [len(real), new, *feed[str(value.name)].shape[2:]] for value in tokens}
        maker = replace(self.generator, roles={value: self.generator.roles[value] for value in tokens}, shapes=shapes)
        (fresh,) = maker.samples(SIZES[0][0], first=seed + len(real), count=1)
        return feed | fresh | self.decoder.derived(np.pad(real, ((0, 0), (0, new)), constant_values=True), new)
