"""The model that runs before this one, as an encoder does before its decoder. The check takes its inputs from there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from ..analysis.roles import roles_of
from ..runtime.cpu import Feed, Runner
from ..runtime.emulation import emulate
from .generate import Generator
from .sizes import Sizes


@dataclass(frozen=True)
class Feeder:
    name: str
    model: ir.Model
    links: Mapping[str, str]
    """For each input of the next model that it gives: which of its own outputs, or inputs, that is."""
    samples: Sequence[Feed] | None = None
    """The user's."""
    before: "Feeder | None" = None

    @property
    def is_on_given_samples(self) -> bool:
        return self.samples is not None or (self.before is not None and self.before.is_on_given_samples)

    @cached_property
    def _runnable(self) -> ir.Model:
        return emulate(self.model)

    def give(self, sizes: Sizes, runner: Runner) -> list[Feed]:
        """For each of the user's samples, or else for one of these sizes. None if it does not run on them."""
        feeds = self.samples
        if feeds is None:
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
