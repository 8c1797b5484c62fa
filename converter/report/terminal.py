"""Plain text for a terminal or a log."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..spelling import printable

Data = Mapping[str, Any]

_GROUPS_SHOWN = 8


def _table(rows: Iterable[tuple[str, str]], indent: str = "") -> str:
    return "\n".join(printable(f"{indent}{label:<11}{text}") for label, text in rows)


def _first(texts: Sequence[str], most: int) -> str:
    return ", ".join(texts if len(texts) <= most else [*texts[:most], "..."])


def _counts(counts: Mapping[str, int], most: int = 4) -> str:
    return _first([f"{count} {name}" for name, count in counts.items()], most)


def _size(count: float) -> str:
    unit, factor = next((each for each in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if count >= each[1]), ("B", 1))
    return f"{count / factor:.3g} {unit}"


def _error(error: float | None) -> str:
    return "not finite, or another shape" if error is None else f"{error:.1e}"


def summary(data: Data) -> str:
    notes = [("Note", text) for text in data["notices"]]
    engine = [_engine_row(data["engine"])] if "engine" in data else []
    is_refused = "engine" in data and data["engine"]["status"] == "failed"  # Then that is the verdict.
    notes.append(("Overflow", data["overflow"]["text"]))
    return _table([*_conversion_rows(data), *notes, *(() if is_refused else _check_rows(data["check"])), *engine])


def _engine_row(engine: Data) -> tuple[str, str]:
    if engine["status"] != "built":
        return "FAILED" if engine["status"] == "failed" else "NO ENGINE", engine["why"]
    shapes = [f"{name} {'x'.join(map(str, dims))}" for name, dims in engine["shapes"].items() if dims]
    sizes = f" for {_first(shapes, 3)}" if shapes else ""
    parts = (("activations", engine["activation_bytes"]), ("weights", engine["weight_bytes"]))
    memory = ", ".join(f"{_size(count)} of {name}" for name, count in parts if count is not None)
    return "Engine", f"built by TensorRT-RTX{sizes}, and not run" + (f": {memory}" if memory else "")


def _conversion_rows(data: Data) -> Iterator[tuple[str, str]]:
    heavy, share = data["heavy_ops"], data["arithmetic_share"]
    before, after = data["bytes"]["before"], data["bytes"]["after"]
    work = "" if share is None else f" ({share:.1%} of the arithmetic)"
    if "weights_share" in data:
        yield "Weights", f"{data['weights_share']:.1%} stored in {data['dtype']}; all arithmetic is fp32"
    else:
        yield "Heavy ops", f"{heavy['low']} of {heavy['total']} in {data['dtype']}{work}, for {data['target']}"
    if data["fused"] or data["fusions_missed"]:
        missed = f" ({data['fusions_missed']} missed; 'amp-convert explain' says why)" if data["fusions_missed"] else ""
        yield "Fused", (_counts(data["fused"], 8).replace("com.microsoft.", "") or "nothing") + missed
    if data["rescaled"]:
        yield "Rescaled", f"{data['rescaled']} tensors, by powers of two"
    yield "Casts", str(data["casts"])
    yield "Size", f"{_size(before)} -> {_size(after)} ({after / before:.0%})"
    for index, group in enumerate(data["fp32"][:_GROUPS_SHOWN]):
        yield "" if index else "In fp32", f"{_counts(group['ops'])}: {group['reason']}"
    if len(data["fp32"]) > _GROUPS_SHOWN:
        yield "", f"and {len(data['fp32']) - _GROUPS_SHOWN} more reasons; 'amp-convert explain' has them all"


def _check_rows(check: Data) -> Iterator[tuple[str, str]]:
    is_failed = check["status"] == "failed"
    if check["first_bad_tensor"]:
        yield "First bad", f"{check['first_bad_tensor']!r} {check['why']}"
    yield from _listed("Try", check["remedies"])
    yield from _listed("Holds for", [] if is_failed else check["holds_for"])
    yield from _agreement_rows(check)
    if len(check["chaotic"]) < len(check["errors"]):
        label = {"passed": "Checked", "unchecked": "Compared", "failed": "FAILED"}[check["status"]]
        yield label, f"error {_error(check['error'])} (tolerance {check['tolerance']:g}) on {check['measured_on']}"
    elif is_failed:
        yield "FAILED", check["why"]
    if check["status"] == "unchecked":
        yield from _listed("UNCHECKED", check["missing"] or [check["why"]])


def _agreement_rows(check: Data) -> Iterator[tuple[str, str]]:
    """Of the worst output. Rounded down, so that only full agreement shows as such."""
    if cosine := check["cosine"]:
        name = min(cosine, key=cosine.get)
        yield "Agreement", f"cosine at least {math.floor(cosine[name] * 1e6) / 1e6:.6f} for {name!r}"
    if top1 := check["top1"]:
        name = min(top1, key=top1.get)
        yield "" if cosine else "Agreement", f"top1 the same in {math.floor(top1[name] * 1e3) / 10:g}% of {name!r}"


def _listed(label: str, texts: Sequence[str]) -> Iterator[tuple[str, str]]:
    more = [f"and {len(texts) - _GROUPS_SHOWN} more; --json has them all"] if len(texts) > _GROUPS_SHOWN else []
    return (("" if index else label, text) for index, text in enumerate([*texts[:_GROUPS_SHOWN], *more]))


def verdict(check: Data) -> str:
    outputs = [("Output", f"{name!r}: {_error(error)}") for name, error in check["errors"].items()]
    overflow = [("Overflow", check["overflow"]["text"])] if "overflow" in check else []
    return _table([*outputs, *overflow, *_check_rows(check)])


def node(row: Data) -> str:
    rows = [("Precision", row["precision"]), ("Because", f"{row['reason']} [{row['rule']}]")]
    if len(row["names"]) > 1:
        rows.append(("Folded", ", ".join(row["names"])))
    if row["range"]:
        ends = ("infinite" if end is None else f"{end:.4g}" for end in row["range"])
        rows.append(("Range", " to ".join(ends)))
    if row["bound"] is not None:
        rows.append(("Bound", f"{row['bound']:.4g} in magnitude, for any input within the stated ranges"))
    labels = {"rescaling": "Rescaling", "fusion": "Fusion", "change": "To change", "caution": "Caution"}
    rows += [(label, row[name]) for name, label in labels.items() if row[name]]
    return printable(f"{row['names'][-1]} ({row['op']})") + "\n" + _table(rows, indent="  ")
