"""The result of tuning."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ..check.verdict import Verdict
from ..conversion import Conversion
from ..pipeline.record import Record
from ..report import data, terminal
from .search import FP32, Row

_COLUMNS = (("against_ms", "{:.3f}"), ("ms", "{:.3f}"), ("speed_up", "{:.2f}x"), ("start_seconds", "{:.1f}"))


class Tuning(Conversion):
    """What `tune_model` returns: a conversion, with what each choice gained. `print` shows both."""

    def __init__(self, record: Record, on_device: Verdict, default_ms: float | None, rows: Sequence[Row]) -> None:
        super().__init__(record)
        self.on_device = on_device
        """The check of the result on the device."""
        self._default_ms, self._rows = default_ms, rows

    def summary(self) -> dict[str, Any]:
        options = self._record.plan.options
        tuning = {
            "card": options.card,
            "without": list(options.without),
            "settings": list(options.settings),
            "default_ms": self._default_ms,
            "choices": list(map(asdict, self._rows)),
            "fp32_is_fastest": any((each.choice, each.outcome) == (FP32, "faster") for each in self._rows),
            "check": data.verdict(self.on_device),
        }
        return super().summary() | {"tuning": tuning}

    def __str__(self) -> str:
        summary = self.summary()
        return "\n\n".join([terminal.summary(summary), *_paragraphs(summary["tuning"])])


def _paragraphs(tuning: dict[str, Any]) -> list[str]:
    card, rows = tuning["card"], tuning["choices"]
    notes = [] if tuning["without"] or tuning["settings"] else ["The default conversion is kept."]
    if late := sum(row["outcome"] == "out of time" for row in rows):
        notes.append(f"The budget left {late} untried; give a larger --budget.")
    if tuning["fp32_is_fastest"]:
        notes.append(f"fp32 is fastest on {card} at these sizes: for speed, serve the original.")
    width = max(len("Choice"), *(len(row["choice"]) for row in rows))
    lines = [f"{'Choice':{width}}  Before ms  After ms  Speed-up  Start s  Outcome"]
    for row in rows:
        before, ms, gain, start = ("" if row[name] is None else form.format(row[name]) for name, form in _COLUMNS)
        outcome = ": ".join(filter(None, (row["outcome"], row["why"])))
        lines.append(f"{row['choice']:{width}}  {before:>9}  {ms:>8}  {gain:>8}  {start:>7}  {outcome}".rstrip())
    check = f"{terminal.printable(f'On {card}:')}\n{terminal.verdict(tuning['check'] | {'holds_for': []})}"
    return [check, *("\n".join(map(terminal.printable, each)) for each in (notes, lines) if each)]
