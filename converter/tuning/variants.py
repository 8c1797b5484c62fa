"""The default conversion with some choices made otherwise: opening, timing and verifying each on the device."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from ..check.checker import Checker, on_device
from ..check.verdict import Verdict
from ..errors import CannotRunError
from ..files.save import Scratch
from ..graph.metadata import mark_tuned
from ..graph.nodes import op, walk, weight
from ..pipeline import stages
from ..pipeline.driver import run, variant
from ..pipeline.job import Job
from ..runtime.device import Device
from ..serve.provider_options import hazard
from ..serve.session import Session
from ..serve.timing import WARM_UP, session_call
from ..targets import TARGETS
from .race import Call
from .search import Candidate

MOST_SAMPLES = 8
_STATUSES = ("passed", "unchecked", "failed")


def _without(candidate: Candidate) -> tuple[str, ...]:
    return tuple(each.without for each in candidate if each.without)


def _settings(candidate: Candidate) -> tuple[str, ...]:
    """A later value of a setting replaces an earlier one."""
    return tuple({each.setting.partition("=")[0]: each.setting for each in candidate if each.setting}.values())


class Variants:
    def __init__(self, original: Any, job: Job, provider: str | None, scratch: Scratch) -> None:
        if not job.trials:
            raise CannotRunError(f"a tuned model could not be verified, since {job.verdict.why}")
        self._original, self._job, self._provider = original, job, provider
        self._checker = Checker(job.original, job.criteria, scratch, job.trials).suited_to(job.model)
        given = [each.feed for each in self._checker.reference.trials if each.is_given and not each.forced]
        self._feeds = given[:MOST_SAMPLES] or self._checker.samples[:1]
        self._models: dict[tuple[str, ...], ir.Model] = {(): job.model.clone()}
        self._emulated: dict[tuple[str, ...], Verdict] = {(): job.verdict}
        self._device: Device | None = None
        self._gpu = ""
        self.on_device: dict[Candidate, Verdict] = {}

    def session(self, candidate: Candidate | None, stack: ExitStack) -> Session:
        model = self._original if candidate is None else self._model(candidate)
        for setting in _settings(candidate or ()):  # A later choice may have changed the graph under it.
            if self._device and (why := hazard(setting, model, self._device)):
                raise CannotRunError(f"it does not go with {setting}: {why}")
        session = Session(model, self._provider, cuda_graphs="auto", custom_ops=self._job.criteria.libraries)
        stack.callback(session._close)
        self._device, self._gpu = session._device, session._device.name
        return session

    def warmed(self, session: Session) -> Call:
        """A run of each sample."""
        calls = [session_call(session, session._model.interface.fit(feed)) for feed in self._feeds]

        def call() -> None:
            for each in calls:
                each()

        for _ in range(WARM_UP):
            call()
        return call

    def open(self, candidate: Candidate | None, stack: ExitStack) -> Call:
        return self.warmed(self.session(candidate, stack))

    def differs(self, first: Candidate, second: Candidate) -> bool:
        return _settings(first) != _settings(second) or _outline(self._model(first)) != _outline(self._model(second))

    def verify(self, candidate: Candidate) -> Verdict:
        self.on_device[candidate] = on_device(self._model(candidate), self._checker, self._provider)
        return self.on_device[candidate]

    def objection(self, candidate: Candidate) -> str:
        if objection := _objection(self.verify(candidate), self.on_device[()]):
            return objection
        if (without := _without(candidate)) not in self._emulated:
            self._emulated[without] = self._checker.check(self._model(candidate))
        return _objection(self._emulated[without], self._job.verdict)

    def job(self, candidate: Candidate) -> Job:
        job = self._variant(_without(candidate), _settings(candidate))
        caveats = (each.caveat for each in candidate if each.caveat)
        job.notices = tuple(dict.fromkeys((*job.notices, *caveats, *self._mismatch())))
        job.engine = None if _without(candidate) else job.engine
        return job

    def _mismatch(self) -> list[str]:
        target = TARGETS[self._job.options.target]
        if not self._device or not target.providers or self._device.provider in target.providers:
            return []
        return [
            f"The model is for {target.name}, but was timed on {self._gpu}. What won here may be slower there: "
            f"tune it with --provider {target.providers[0].name}."
        ]

    def _model(self, candidate: Candidate) -> ir.Model:
        """Its settings reach a Session as they will later: through its metadata."""
        if (without := _without(candidate)) not in self._models:
            self._models[without] = self._variant(without).model
        mark_tuned(model := self._models[without], self._gpu, _settings(candidate))
        return model

    def _variant(self, without: tuple[str, ...], settings: tuple[str, ...] = ()) -> Job:
        """Sealed with its emulated verdict, if it has one yet."""
        job = variant(self._job, options=replace(self._job.options, without=without, card=self._gpu, settings=settings))
        job.verdict = self._emulated.get(without, job.verdict)
        run(job, [stages.seal])
        if job.fusions.unshared and not self._job.fusions.unshared:
            raise CannotRunError("the cache would no longer be shared")
        return job


def _outline(model: ir.Model) -> list[tuple[str, list[Any]]]:
    return [
        (op(node), [each.shape for each in map(weight, node.inputs) if each is not None]) for node in walk(model.graph)
    ]


def _objection(verdict: Verdict, default: Verdict) -> str:
    if verdict.status == "failed":
        return verdict.why or f"it is off by {verdict.error:.2g} on {verdict.measured_on}"
    return verdict.why if _STATUSES.index(verdict.status) > _STATUSES.index(default.status) else ""
