"""What to try after a miss, or after a result that had to leave heavy ops in fp32.

A choice of the user's is blamed only if the conversion, made again without it, does better.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from amp_lists import OpLists

from ..check.verdict import GIVE_DATA
from ..graph.facts import HEAVY
from ..options import Options
from ..plan.constraints import REPAIRED
from ..report.flags import choice_of, flag
from .job import Job, Step


def find(job: Job, retry: Sequence[Step]) -> None:
    """`retry` plans, makes and checks the model anew."""
    if job.checker is not None and not job.verdict.is_broken and (job.verdict.status == "failed" or _lost(job)):
        job.verdict = replace(job.verdict, remedies=tuple(_remedies(job, retry)))


def _lost(job: Job) -> list[str]:
    """For each heavy op that the samples hold in fp32, the rule that does."""
    return [each.rule for each in job.plan.decisions.values() if each.op in HEAVY and each.rule in ("range", "repair")]


def _remedies(job: Job, retry: Sequence[Step]) -> Iterator[str]:
    is_failed, lost, options = job.verdict.status == "failed", _lost(job), job.options
    for words, without in _suspects(options) if job.stored is None else ():
        trial = copy(job)
        held = {name: each for name, each in job.constraints.held.items() if each != REPAIRED}
        trial.options, trial.model, trial.constraints = without, job.planner.model, replace(job.constraints, held=held)
        for step in retry:
            step(trial)
        if trial.verdict.status != "failed" and (is_failed or len(_lost(trial)) < len(lost)):
            gain = "the model is within its tolerance" if is_failed else "more heavy ops are 16-bit"
            yield f"leave out {words}: then {gain}"
            return
    if job.stored is not None:
        yield "convert without --plan, so that the model is planned for these weights and samples"
    elif options.lists_only:
        yield "leave out --lists-only, so that the model can be rescaled and repaired"
    if job.criteria.samples is None:
        yield GIVE_DATA
    error = job.verdict.error or 0
    if options.dtype == "fp16" and ("range" in lost or (is_failed and "overflows" in job.verdict.why)):
        yield "give --dtype bf16, which has fp32's range"
    elif options.dtype == "bf16":
        yield "give --dtype fp16, which has three more bits of precision"
    if is_failed and 0 < error < 0.5:
        unit = 10.0 ** math.floor(math.log10(error))
        yield f"give --tolerance {(error // unit + 1) * unit:.1g}, if that much error will do"
    elif not is_failed and "repair" in lost:
        yield "give a larger --tolerance, so that the repair keeps fewer heavy ops in fp32"


def _suspects(options: Options) -> Iterator[tuple[str, Options]]:
    """Each choice that puts more in 16 bits than the defaults do, with the options that lack it. Then all together."""
    lists = options.lists
    choices: list[tuple[str, dict[str, Any]]] = []
    if options.io_dtype != "keep":
        choices.append((flag("--io-dtype", options.io_dtype), {"io_dtype": "keep"}))
    if options.low_io:
        choices.append((flag("--low-io", *options.low_io), {"low_io": ()}))
    if options.cache == "low":
        choices.append((flag("--cache", options.cache), {"cache": "keep"}))
    if lowered := sorted(lists.chosen - lists.fp32):
        defaults = OpLists.preset(lists.base, lists.dtype).move(fp32=lists.chosen & lists.fp32)
        choices.append((" ".join(each for op in lowered for each in choice_of(lists, op)), {"lists": defaults}))
    for group in [[each] for each in choices] + [choices] * (len(choices) > 1):
        changes = {name: value for _, each in group for name, value in each.items()}
        yield " ".join(words for words, _ in group), replace(options, **changes)
