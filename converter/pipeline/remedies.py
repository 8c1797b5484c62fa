"""What to try after a miss, or after a result that had to leave heavy ops in fp32.

A choice of the user's is blamed, and the other type or a tolerance that needs repair is offered, only if the
conversion, made again so, does better.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from amp_lists import OpLists

from ..check.repair import MARGIN
from ..check.verdict import GIVE_DATA
from ..errors import InputError
from ..options import DEFAULT_TOLERANCE, Options
from ..precision.plan import REPAIRED, Constraints
from ..spelling import flag
from .checking import check
from .driver import variant
from .flags import choice_of, retyped
from .job import Job

_MERITS = {"bf16": "fp32's range", "fp16": "three more bits of precision"}
_USELESS_ERROR = 0.5


def find_remedies(job: Job) -> None:
    if job.checker is not None and not job.verdict.is_broken and (job.verdict.status == "failed" or _lost(job)):
        job.verdict = replace(job.verdict, remedies=tuple(_remedies(job)))


def unrepaired(job: Job) -> Constraints:
    """The job's constraints, less the nodes that repair holds in fp32."""
    held = {name: each for name, each in job.constraints.held.items() if each.rule != REPAIRED.rule}
    return replace(job.constraints, held=held)


def tolerance_without_repair(job: Job) -> float | None:
    """The round number at which no node would need repair. None if there is none that is of any use."""
    if job.repair_errors and job.criteria.tolerance < job.repair_errors[0] < _USELESS_ERROR:
        return _rounded_up(job.repair_errors[0])
    return None


def _rounded_up(number: float) -> float:
    """The next number of one digit."""
    unit = 10.0 ** math.floor(math.log10(number))
    return float(f"{(number // unit + 1) * unit:.1g}")


def _lost(job: Job) -> list[str]:
    """For each heavy op that the samples hold in fp32, the rule that does."""
    return [each.rule for each in job.plan.heavy if each.rule in ("range", "repair")]


def _remedies(job: Job) -> Iterator[str]:
    is_failed, lost, options = job.verdict.status == "failed", _lost(job), job.options
    for words, without in _suspects(options) if job.stored is None else ():
        check(trial := variant(job, options=without, constraints=unrepaired(job)))
        if trial.verdict.status != "failed" and (is_failed or len(_lost(trial)) < len(lost)):
            gain = "the model is within its tolerance" if is_failed else "more heavy ops are 16-bit"
            yield f"leave out {words}: then {gain}"
            return
    if job.stored is not None:
        yield "convert without --plan, so that the model is planned for these weights and samples"
    elif options.lists_only:
        yield "leave out --lists-only, so that the model can be rescaled and repaired"
    if not job.criteria.has_data:
        yield GIVE_DATA.replace(" or --range", "") if job.criteria.ranges else GIVE_DATA
    may_help = options.dtype == "bf16" or "range" in lost or (is_failed and "overflows" in job.verdict.why)
    if may_help and job.stored is None and (other := retyped(options)):
        yield from _other_type(job, other)
    if is_failed:
        yield from _tolerances(job)
    elif "repair" in lost and (tolerance := tolerance_without_repair(job)):
        yield f"give --tolerance {tolerance:g}, which needs no repair, if that much error will do"


def _tolerances(job: Job) -> Iterator[str]:
    """The tightest that repair reaches. Then the one that needs no repair, unless that is far worse."""
    error, default = job.verdict.error or 0, DEFAULT_TOLERANCE[job.options.dtype]
    loosest = _rounded_up(error) if 0 < error < _USELESS_ERROR else None
    trial = _tightest(job, below=loosest or _USELESS_ERROR)
    if trial is not None:
        kept = f"{trial.plan.low_heavy_ops} of {len(trial.plan.heavy)} heavy ops in {job.options.dtype}"
        yield f"give --tolerance {trial.criteria.tolerance:g}, which repair reaches with {kept}"
    if loosest and (trial is None or loosest <= default):
        yield f"give --tolerance {loosest:g}, if that much error will do"


def _tightest(job: Job, below: float) -> Job | None:
    """A conversion that passes near the least error that repair saw. The search differs with the tolerance."""
    if job.stored is not None or job.options.lists_only or not job.repair_errors:
        return None
    least = max(min(job.repair_errors) / MARGIN, job.criteria.tolerance)
    near = [_rounded_up(least * factor) for factor in (1, 3) if 0 < least < below]
    for tolerance in sorted({*near, DEFAULT_TOLERANCE[job.options.dtype]}):
        if job.criteria.tolerance < tolerance < below:
            trial = variant(job, constraints=replace(unrepaired(job), left_out=frozenset()))
            trial.criteria = replace(job.criteria, tolerance=tolerance)
            trial.start_checker()
            check(trial)
            if trial.verdict.errors and not trial.verdict.is_refused:
                return trial
    return None


def _other_type(job: Job, options: Options) -> Iterator[str]:
    """Offered if it does not miss, and has heavy ops in 16 bits: more of them, unless it mends a miss."""
    try:
        trial = variant(job, options=options, constraints=Constraints(job.constraints.ranges))
        if job.has_default_tolerance:
            trial.criteria = replace(job.criteria, tolerance=DEFAULT_TOLERANCE[options.dtype])
            trial.start_checker()
        if job.verdict.status == "failed" or trial.checker is None:
            check(trial)
        else:  # The result is good as it is, so advice is not worth a repair.
            trial.verdict = trial.checker.check(trial.model)
    except InputError:  # The model cannot have the opset that this type needs.
        return
    least = min(job.plan.low_heavy_ops, 1) if job.verdict.status == "failed" else job.plan.low_heavy_ops + 1
    if trial.verdict.errors and trial.verdict.status != "failed" and trial.plan.low_heavy_ops >= least:
        is_looser = (trial.verdict.error or 0) > job.criteria.tolerance
        looser = f" and a default tolerance of {trial.criteria.tolerance:g}" if is_looser else ""
        yield f"give --dtype {options.dtype}, which has {_MERITS[options.dtype]}{looser}"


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
    groups = [[each] for each in choices]
    for group in [*groups, choices] if len(choices) > 1 else groups:
        changes = {name: value for _, each in group for name, value in each.items()}
        yield " ".join(words for words, _ in group), replace(options, **changes)
