"""The steps that only the replay of a stored plan needs."""

from typing import NoReturn

from ..errors import InputError
from ..graph.nodes import key, stands_for
from ..precision.rescale import inexact_at
from .job import Job
from .stored import digest


def adopt(job: Job) -> None:
    if job.stored is not None:
        job.constraints = job.stored.constraints(job.original)


def require_fit(job: Job) -> None:
    if job.stored is None:
        return
    if difference := job.stored.difference(job.original, job.model):
        _refuse(difference)
    if tensor := inexact_at(job.model, job.constraints.scales):
        _refuse(f"its scale for {tensor!r} would change what the model computes")


def require_weights_fit(job: Job) -> None:
    """Other weights must fit 16 bits wherever the plan's own did."""
    if job.stored is None:
        return
    for node in job.planner.nodes:
        is_held = any(origin.output in job.constraints.held for origin in stands_for(node))
        if job.plan.decisions[key(node)].rule == "constant" and not is_held:
            if (misfit := job.planner.misfit(node)) and digest(job.original) != job.stored.input_digest:
                _refuse(f"{misfit[0]!r} is now {misfit[1]} for {job.options.dtype}")
            return


def _refuse(cause: str) -> NoReturn:
    raise InputError(f"the plan does not fit: {cause}; convert this model without --plan")
