"""The plan that other options would give, from the ranges that a conversion has seen. Nothing is run."""

from dataclasses import replace

from ..check.reference import Criteria
from ..errors import InputError
from ..options import Options
from ..pipeline import PREPARE, run, stages
from ..pipeline.job import Job
from ..pipeline.record import Record
from ..precision.constants import ConstantFit
from ..precision.constraints import Constraints
from ..precision.plan import Plan


class WhatIf:
    def __init__(self, record: Record) -> None:
        self._record, given = record, record.plan.options
        self._criteria = record.criteria or Criteria(record.verdict.tolerance)
        self._constants: dict[str, ConstantFit] = {}
        self._folded = {each.op for each in record.plan.decisions.values() if len(each.nodes) > 1}
        self._prepared: dict[Options, Job | None] = {given: self._job(given)}

    def __call__(self, options: Options) -> Plan | None:
        # Choosing an op keeps its nodes out of folds. Unless one of them came from a fold, they stay as they are.
        lists = self._record.plan.options.lists
        graph = (
            replace(options, lists=lists) if self._folded.isdisjoint(options.lists.chosen - lists.chosen) else options
        )
        if graph not in self._prepared:
            self._prepared[graph] = self._prepare(options)
        if (job := self._prepared[graph]) is None:
            return None
        job.options = options
        run(job, (stages.study, stages.decide))
        return job.plan

    def _job(self, options: Options) -> Job:
        record = self._record
        job = Job(record.original, record.prepared, options, self._criteria, constraints=record.constraints)
        job.constants = self._constants.setdefault(options.dtype, job.constants)
        return job

    def _prepare(self, options: Options) -> Job | None:
        job, known = self._job(options), self._record.constraints
        # These two depend on the type and on the scales, and the planner finds them again.
        held = {name: each for name, each in known.held.items() if each.rule not in ("range", "constant")}
        job.model, job.constraints = job.original.clone(), Constraints(known.ranges, {}, held, known.roundable)
        try:
            run(job, (*PREPARE, stages.rescale))
        except InputError:  # The opset cannot be raised.
            return None
        return job
