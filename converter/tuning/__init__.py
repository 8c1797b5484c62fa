"""Finding what is fastest on the device at hand, and showing what each choice gained."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from ..check.verdict import Verdict
from ..conversion import Conversion
from ..files.save import Scratch
from ..pipeline.job import Job
from ..progress import stage
from ..report import data, terminal
from ..spelling import printable
from .choices import choices_for
from .race import Clock
from .search import FP32, Row, Search
from .variants import Variants

DEFAULT_BUDGET = 300.0
_COLUMNS = (("against_ms", "{:.3f}"), ("ms", "{:.3f}"), ("speed_up", "{:.2f}x"), ("start_seconds", "{:.1f}"))


class Tuning(Conversion):
    """What `tune_model` returns: a conversion, with what each choice gained. `print` shows both."""

    def __init__(self, job: Job, on_device: Verdict, default_ms: float | None, rows: Sequence[Row]) -> None:
        super().__init__(job)
        self._on_device, self._default_ms, self._rows = on_device, default_ms, rows

    @property
    def on_device(self) -> Verdict:
        """The check of the result on the device."""
        return self._for_caller(self._on_device)

    def _summary(self) -> dict[str, Any]:
        options = self._job.options
        tuning = {
            "card": options.card,
            "without": list(options.without),
            "settings": list(options.settings),
            "default_ms": self._default_ms,
            "choices": list(map(asdict, self._rows)),
            "fp32_is_fastest": any((each.choice, each.outcome) == (FP32, "faster") for each in self._rows),
            "check": data.verdict(self._on_device),
        }
        return super()._summary() | {"tuning": tuning}

    def _text(self) -> str:
        summary = self._summary()
        return "\n\n".join([terminal.summary(summary), *_paragraphs(summary["tuning"])])


def tune(original: Any, job: Job, provider: str | None, deadline: float, clock: Clock) -> Tuning:
    """`job` is the default conversion of `original`."""
    with Scratch() as scratch, ExitStack() as held:
        with stage("Running the default"):
            variants, start = Variants(original, job, provider, scratch), clock()
            session = variants.session((), held)
            default, choices = variants.warmed(session), choices_for(job, session)
            variants.verify(())
        search = Search(variants, deadline, clock)
        search.run(default, held, choices, clock() - start)
        return Tuning(variants.job(search.best), variants.on_device[search.best], search.default_ms, search.rows)


def _paragraphs(tuning: dict[str, Any]) -> list[str]:
    gpu, rows = tuning["card"], tuning["choices"]
    notes = [] if tuning["without"] or tuning["settings"] else ["The default conversion is kept."]
    if late := sum(row["outcome"] == "out of time" for row in rows):
        notes.append(f"The budget left {late} untried; give a larger --budget.")
    if tuning["fp32_is_fastest"]:
        notes.append(f"fp32 is fastest on {gpu} at these sizes: for speed, serve the original.")
    width = max(len("Choice"), *(len(row["choice"]) for row in rows))
    lines = [f"{'Choice':{width}}  Before ms  After ms  Speed-up  Start s  Outcome"]
    for row in rows:
        before, ms, gain, start = ("" if row[name] is None else form.format(row[name]) for name, form in _COLUMNS)
        outcome = ": ".join(filter(None, (row["outcome"], row["why"])))
        lines.append(f"{row['choice']:{width}}  {before:>9}  {ms:>8}  {gain:>8}  {start:>7}  {outcome}".rstrip())
    check = f"{printable(f'On {gpu}:')}\n{terminal.verdict(tuning['check'] | {'holds_for': []})}"
    return [check, *("\n".join(map(printable, each)) for each in (notes, lines) if each)]
