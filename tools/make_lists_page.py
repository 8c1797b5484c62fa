"""Rewrite the generated half of docs/lists.md from the data in amp_lists/."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from amp_lists import OpLists, defaults
from amp_lists.presets import PRESETS

PAGE = Path(__file__).parent.parent / "docs" / "lists.md"
MARK = "<!-- tools/make_lists_page.py writes the rest of this page. -->\n"


def names(ops: Iterable[str]) -> str:
    return ", ".join(sorted(ops, key=lambda op: ("." in op, op))).replace("com.microsoft.", "ms.")


def table(title: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield f"\n### {title}\n"
    for row in [header, ("---",) * len(header), *rows]:
        yield f"| {' | '.join(row)} |"


def differences(lists: OpLists) -> Iterator[tuple[str, ...]]:
    default = OpLists.preset("default", lists.dtype)
    moved = defaultdict(list)
    for op in defaults.LISTED:
        if lists.kind(op) != default.kind(op):
            moved[str(lists.kind(op))].append(op)
    return ((lists.dtype, kind, names(ops)) for kind, ops in sorted(moved.items()))


def lines() -> Iterator[str]:
    default = OpLists.preset()
    yield "\n## The default lists\n\n`ms.` stands for `com.microsoft.`."
    grouped = {
        "lower-precision": defaults.LOWER_PRECISION,
        "neutral": defaults.NEUTRAL,
        "fp32": defaults.FP32,
        "fp32 for fp16, neutral for bf16": defaults.FP32_IN_FP16,
        "widest-type": defaults.WIDEST_TYPE,
    }
    for title, groups in grouped.items():
        yield from table(title, ("Why", "Ops"), ((why, names(defaults.ops(ops))) for why, ops in groups.items()))
    conditions = ((each.op, each.attribute, ", ".join(each.values)) for each in default.conditional_fp32)
    yield from table("conditional-fp32", ("Op", "Attribute", "Values"), conditions)
    params = ((names([op]), ", ".join(inputs.split())) for op, inputs in defaults.FP32_PARAMS.items())
    yield from table("fp32-params", ("Op", "Inputs"), params)
    yield f"\n### loss-outputs\n\n{names(default.loss_outputs)}"
    yield "\n## Where the presets differ from the default"
    for name, dtypes in PRESETS.items():
        if name != "default":
            rows = (row for dtype in dtypes for row in differences(OpLists.preset(name, dtype)))
            yield from table(name, ("Type", "List", "Ops"), rows)


def page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
