"""What the user's names and globs select: the nodes to keep in fp32, and the inputs and outputs to make 16-bit."""

import difflib
import re
from collections.abc import Container
from fnmatch import fnmatchcase, translate

import onnx_ir as ir

from ..analysis.caches import Caches
from ..analysis.flow import Owners, downstream
from ..errors import InputError
from ..graph.nodes import FLOAT, bodies, is_tensor, op, origins, readers, walk
from ..graph.notes import ALIASES, DROPPED, EXCLUDED, PINNED
from ..options import Options
from ..spelling import escaped, unescaped


def _meant(pattern: str, names: set[str]) -> str:
    return pattern if pattern in names else unescaped(pattern)


def mark_choices(model: ir.Model, options: Options) -> None:
    """Note the pattern that excludes a node, and pin every chosen node, so that no later stage folds across it."""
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
    """Every name by which the user may select it."""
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


def low_interface(
    model: ir.Model, options: Options, caches: Caches, guarded: Container[ir.Node], faint: Container[ir.Node]
) -> set[ir.Value]:
    """`guarded` are the nodes that a safety rule protects, and `faint` those whose results would underflow.

    What the user names is 16-bit in spite of them.
    """
    floats = float_interface(model)
    values = {value for pattern in options.low_io for value in named(pattern, floats)}
    if options.cache != "keep":
        values.update(caches.values)
    if options.io_dtype == "low":
        losses = [node.outputs[0] for node in walk(model.graph) if op(node) in options.lists.loss_outputs]
        kept = {*losses, *(value for node in downstream(losses) for value in node.outputs)}
        kept.update(value for value in model.graph.outputs if value.producer() in faint)
        owners = Owners(model)
        for value in model.graph.inputs:
            if any(node in guarded for each in owners.copies(value) for node in readers(each)):
                kept.add(value)
        values |= set(floats) - kept
    values, opset = values.intersection(floats), model.opset_imports.get("", 13)
    if values and options.dtype == "bf16" and opset < 13:
        raise InputError(f"opset {opset} has no bf16 inputs or outputs: export the model at opset 13 or later")
    return values


def float_interface(model: ir.Model) -> list[ir.Value]:
    values = (*model.graph.inputs, *model.graph.outputs)
    return [value for value in values if is_tensor(value, FLOAT) and not value.is_initializer()]


def named(pattern: str, values: list[ir.Value]) -> list[ir.Value]:
    exact = [value for value in values if value.name == pattern]
    if found := exact or [value for value in values if fnmatchcase(str(value.name), pattern)]:
        return found
    names = list(dict.fromkeys(str(value.name) for value in values))
    known = ", ".join(names if len(names) <= 6 else [*names[:6], "..."]) or "none"
    raise InputError(f"--low-io: no float32 input or output matches {pattern!r}; there are {known}")
