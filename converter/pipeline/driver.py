"""The static stages of a job, in order, and running them again for a variant of it."""

from collections.abc import Iterable
from copy import copy
from dataclasses import fields, replace

from ..files.blame import blaming
from ..options import Options
from ..precision.plan import Constraints
from . import stages, weights_only, widening
from .debug import instrumented
from .job import Job, Stage

PREPARE = (
    stages.copy_original,
    stages.raise_opset,
    stages.mark_choices,
    stages.decompose,
    stages.simplify,
    stages.canonicalize,
    stages.legalize,
    stages.raise_for_composites,
)
PLAN = (widening.free_outputs, stages.choose_scales, stages.rescale, stages.study, stages.decide)
BUILD = (stages.copy_prepared, stages.cast, stages.fuse, stages.finalize)
# No stage of PREPARE reads these options, but for the ops that the user has moved to a list.
_READ_LATER = {"lists", "io_dtype", "low_io", "cache", "fuse", "without", "card", "settings"}


def run(job: Job, steps: Iterable[Stage], prefix: str = "") -> None:
    for usual in steps:
        step = weights_only.INSTEAD.get(usual, usual) if job.options.weights_only else usual
        with instrumented(prefix + step.__name__, job), blaming(job.original):
            step(job)


def variant(
    job: Job, *, options: Options | None = None, constraints: Constraints | None = None, until: Stage = stages.finalize
) -> Job:
    """A copy of a planned job with other options or constraints, run again from the first stage that they affect.

    The job itself is not changed, and the copy is not checked.
    """
    other = copy(job)
    other.options, other.constraints = options or job.options, constraints or job.constraints
    other.model, first = job.prepared, _first_affected(job, other.options)
    steps: list[Stage] = [*PREPARE, *PLAN, *BUILD]
    if other.options == job.options and other.constraints.scales != job.constraints.scales:
        first = PREPARE[0]
        steps.remove(stages.choose_scales)  # They are taken as they are, as in a replay of the plan.
    elif first is PREPARE[0]:
        # These depend on the type and on the folds, and are found again.
        held = {name: each for name, each in other.constraints.held.items() if each.rule not in ("range", "constant")}
        other.constraints = replace(other.constraints, scales={}, held=held)
    run(other, steps[steps.index(first) : steps.index(until) + 1], "variant: ")
    return other


def _first_affected(job: Job, options: Options) -> Stage:
    changed = {each.name for each in fields(Options) if getattr(options, each.name) != getattr(job.options, each.name)}
    # Moving an op to a list keeps its nodes out of folds, which matters only if one of them came from a fold.
    moved = options.lists.chosen - job.options.lists.chosen
    if changed - _READ_LATER or any(len(each.nodes) > 1 and each.op in moved for each in job.plan.decisions.values()):
        return PREPARE[0]
    return stages.study if changed - {"fuse"} else stages.decide
