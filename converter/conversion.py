"""The result of a conversion."""

import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from .check.verdict import Verdict
from .files import save as files
from .files.atomic import check_target
from .files.blame import blaming
from .files.load import source_of
from .graph.nodes import walk
from .pipeline.job import Job
from .pipeline.plan_file import dump_plan
from .precision.plan import Plan
from .progress import stage
from .report import data, terminal
from .report.formats import renderer
from .spelling import entry_point, for_python

AnyPath = str | os.PathLike[str]


class Conversion:
    """What `convert_model` returns; `print` shows its summary.

    Weights are read from the original when they are needed, so leave that as it is until the result is saved.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._source = source_of(job.original)
        self._output: str | None = None

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The converted model, with its weights in memory. Past 2 GB, use `save`."""
        with blaming(self._job.original):  # A folded weight is computed only now.
            return files.to_proto(self._job.model)

    @property
    def plan(self) -> Plan:
        return self._job.plan

    @property
    def check(self) -> Verdict:
        return self._for_caller(self._job.verdict)

    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        return for_python(self._summary(), self._users_text)

    def explain(self, *nodes: str) -> list[dict[str, Any]]:
        """What `explain --json` prints: a row for each node that these names or globs match, or for every node."""
        return for_python(data.nodes(self._job, nodes), self._users_text)

    def save(self, path: AnyPath) -> None:
        """Write the model whole or not at all, with a data file beside it if the original had one or it must."""
        with entry_point(path), stage("Writing"), blaming(self._job.original):
            files.save(self._job.model, path, self._source)
        self._output = os.fspath(path)

    def save_plan(self, path: AnyPath) -> None:
        """Write the plan, which `convert_model(plan=...)` repeats."""
        job = self._job
        with entry_point(path):
            self._write(path, dump_plan(job.original, job.model, job.options, job.constraints, job.verdict))

    def save_report(self, path: AnyPath) -> None:
        """Write a report: a self-contained page for a name that ends in .html, or its data for one in .json."""
        with entry_point(path):
            self._write(path, renderer(Path(path))(self._details | {"output": self._output}))

    @cached_property
    def _details(self) -> dict[str, Any]:
        return data.details(self._job)

    def _write(self, path: AnyPath, text: str) -> None:
        check_target(Path(path), self._source.files)
        files.write_whole(path, text.encode())

    def _summary(self) -> dict[str, Any]:
        with blaming(self._job.original):
            return data.summary(self._job)

    def _text(self) -> str:
        return terminal.summary(self._summary())

    def __str__(self) -> str:
        return for_python(self._text(), self._users_text)

    @cached_property
    def _users_text(self) -> list[str]:
        return names_in(self._job.original)

    def _for_caller(self, verdict: Verdict) -> Verdict:
        return Verdict(**for_python(asdict(verdict), self._users_text))


def names_in(model: ir.Model) -> list[str]:
    """Those of its nodes and tensors that could be taken for a flag in a message."""
    nodes = list(walk(model.graph))
    values = (*model.graph.inputs, *(value for node in nodes for value in node.outputs))
    names = (*(node.name for node in nodes), *(value.name for value in values))
    return [name for name in names if name and "--" in name]
