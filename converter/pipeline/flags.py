"""Options as the flags that give them, whether they came from the command, from Python or from a plan."""

import shlex
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np

from amp_lists import OpLists
from amp_lists.values import PLAIN

from ..check.reference import Criteria
from ..options import DEFAULT_TOLERANCE, LOW_TYPES, Options
from ..spelling import MOVES, flag

_FROM_TUNING = ("without", "card", "settings")


def choice_of(lists: OpLists, op: str) -> list[str]:
    """The flags by which the user placed an op."""
    if op not in lists.chosen:
        return []
    moves = [flag(MOVES[name], op) for name in PLAIN if op in getattr(lists, name)]
    conditions = (each for each in lists.conditional_fp32 if each.op == op)
    return moves + [f"--fp32-if {shlex.quote(f'{op}:{name}=' + ','.join(values))}" for _, name, values in conditions]


def choices_on_preset(lists: OpLists, dtype: str) -> OpLists:
    """The lists that --preset and the flags of `choice_of` give."""
    moves = {name: getattr(lists, name) & lists.chosen for name in PLAIN}
    conditions = [each for each in lists.conditional_fp32 if each.op in lists.chosen]
    return OpLists.preset(lists.base, dtype).move(**moves, conditional_fp32=conditions)


def retyped(options: Options) -> Options | None:
    """What the other --dtype gives. None for lists from a file, which has a type of its own."""
    if options.lists != choices_on_preset(options.lists, options.dtype):
        return None
    dtype = next(each for each in LOW_TYPES if each != options.dtype)
    return replace(options, dtype=dtype, lists=choices_on_preset(options.lists, dtype))


def flags(options: Options, criteria: Criteria) -> Iterator[str]:
    """Those that are not at their defaults."""
    lists = options.lists
    for field in (each for each in fields(Options) if each.name not in ("lists", *_FROM_TUNING)):
        name, value = field.name.replace("_", "-"), getattr(options, field.name)
        if isinstance(field.default, bool):
            if bool(value) != field.default:
                yield f"--{name}" if value else f"--no-{name}"
        elif value != field.default:
            yield from (flag(f"--{name}", each) for each in (value if isinstance(value, tuple) else [value]))
    if lists.base != "default":
        yield flag("--preset", lists.base)
    if lists == choices_on_preset(lists, lists.dtype):
        yield from (each for op in sorted(lists.chosen) for each in choice_of(lists, op))
    else:
        yield "(lists of your own, from --lists or --replace)"
    for name, sizes in (criteria.shapes or {}).items():
        yield flag("--shape", f"{name}={'x'.join(map(str, np.ravel(sizes)))}")
    yield from (flag("--range", f"{name}={low:g}:{high:g}") for name, (low, high) in (criteria.ranges or {}).items())
    if criteria.tolerance != DEFAULT_TOLERANCE[options.dtype]:
        yield flag("--tolerance", criteria.tolerance)
    if criteria.seconds is not None:
        yield flag("--time-limit", criteria.seconds)
