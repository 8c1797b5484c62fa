"""Checking any converter's output against its original."""

from dataclasses import replace

import onnx_ir as ir

from ..errors import CannotRunError, InputError
from ..files.save import Scratch
from ..serve.session import Session
from .checker import Checker
from .reference import Criteria
from .verdict import Verdict


def verify(original: ir.Model, converted: ir.Model, criteria: Criteria, provider: str | None = None) -> Verdict:
    """Emulates the converted model, or runs it on `provider`."""
    for side in ("inputs", "outputs"):
        wanted, found = (_names(getattr(model.graph, side)) for model in (original, converted))
        if odd := (wanted ^ found if side == "inputs" else wanted - found):
            raise InputError(f"only one model has {min(odd)!r} among its {side}; give a model and its own conversion")
    with Scratch() as scratch:
        checker = Checker(original, criteria, scratch).suited_to(converted)
        verdict = checker.check(converted) if provider is None else on_device(converted, checker, provider)
        if verdict.status == "failed":
            return checker.diagnose(converted, verdict)
        try:
            edges = checker.calibrate(converted)
        except CannotRunError:  # Only the device runs it.
            return verdict
        return replace(verdict, holds_for=(*verdict.holds_for, *edges.statements(edges.limits)))


def on_device(converted: ir.Model, checker: Checker, provider: str | None) -> Verdict:
    """There no branch can be forced, and no decision pinned."""
    session = Session(converted, provider, cuda_graphs=0, custom_ops=checker.reference.criteria.libraries)
    trials = checker.reference.trials
    plain = [index for index, each in enumerate(trials) if not each.forced]
    actual = [session.run(trials[index].feed) for index in plain]
    return checker.judge.verdict(actual, f"run on {session.provider}", checker.reference.gaps(plain), plain)


def _names(values: list[ir.Value]) -> set[str]:
    return {str(value.name) for value in values if not value.is_initializer()}
