"""Mark the nodes that the user made a choice about, so that no later stage folds across that choice."""

import difflib
import re
from fnmatch import translate

import onnx_ir as ir

from ..errors import InputError
from ..graph.nodes import bodies, op, origins, walk
from ..graph.notes import ALIASES, DROPPED, EXCLUDED, PINNED
from ..options import Options

_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|U0010[0-9a-f]{4}|[nrt])")
# A flag's value is split at commas and stripped, and a page or a terminal may show several spaces as one.
_FRAGILE = re.compile(r",|^ | \Z|(?<= ) ")


def escaped(name: str) -> str:
    """The name in a form that survives being shown, copied and given to a flag."""
    name = _ESCAPE.sub(lambda match: rf"\x5c{match[0][1:]}", name)
    name = "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)
    return _FRAGILE.sub(lambda match: rf"\x{ord(match[0]):02x}", name)


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


def _meant(pattern: str, names: set[str]) -> str:
    return pattern if pattern in names else unescaped(pattern)


def mark_choices(model: ir.Model, options: Options) -> None:
    """Note the pattern that excludes a node, and pin every chosen node."""
    nodes = list(walk(model.graph))
    names = {name for node in nodes for name in names_of(node)}
    names.update(each.name for each in DROPPED.of(model.graph))
    exclude, include = ([_meant(each, names) for each in given] for given in (options.exclude, options.include))
    if both := set(exclude) & set(include):
        raise InputError(f"{min(both)!r} is both excluded and included. Give it once.")
    matches: dict[str, str] = {}
    # The most specific pattern comes last and wins: a node's own name, then the glob with the most literal characters.
    ranked = sorted((*include, *exclude), key=lambda each: (each in names, _literal_length(each)))
    for pattern in ranked:
        matches |= dict.fromkeys(matching(pattern, names), pattern)
    order = {pattern: index for index, pattern in enumerate(ranked)}
    inherited: dict[ir.Node, str | None] = {}
    for node in reversed(nodes):
        label = origins(node)[0]
        found = [matches[name] for name in names_of(node) if name in matches]
        choice = label if label in order else max(found, key=order.__getitem__, default=inherited.get(node))
        inherited |= {inner: choice for body in bodies(node) for inner in body}
        if choice is not None and choice in exclude:
            EXCLUDED.set(node, choice)
        if choice in exclude or op(node) in options.lists.chosen:
            PINNED.set(node, True)


def names_of(node: ir.Node) -> tuple[str, ...]:
    """All that it answers to."""
    return (*origins(node), *ALIASES.of(node))


def _literal_length(pattern: str) -> int:
    return len(re.sub(r"\[.*?\]|[*?]", "", pattern))


def matching(pattern: str, names: set[str]) -> list[str]:
    pattern = _meant(pattern, names)
    found = [pattern] if pattern in names else list(filter(re.compile(translate(pattern)).match, names))
    if found:
        return found
    if whole := sorted(name for name in names if pattern in map(str.strip, name.split(","))):
        hint = f"Did you mean '{escaped(whole[0])}'? In a flag, a plain comma separates names."
    elif any(pattern in name for name in names):
        hint = f"Did you mean '*{pattern}*'?"
    elif near := difflib.get_close_matches(pattern, sorted(names), n=1):
        hint = f"Did you mean {near[0]!r}?"
    else:
        hint = "'amp-convert explain MODEL' lists the names."
    raise InputError(f"No node matches {pattern!r}. {hint}")
