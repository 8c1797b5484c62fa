"""Lists as a TOML file."""

import dataclasses
import json
import os
import textwrap
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .names import ListError, dtype_name, op_names, pick
from .oplists import EXCLUSIVE, LISTS, PLAIN, OpLists, checked, label
from .presets import PRESETS

FORMAT = 1
TABLES = ("lists", "replace", "move")


def load(path: str | os.PathLike[str], dtype: object, preset: str | None) -> OpLists:
    try:
        return _build(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")), dtype, preset)
    except OSError as error:
        raise ListError(f"cannot read the list file {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise ListError(f"{path} is not UTF-8 text; save the list file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ListError(f"{path} is not valid TOML: {error}; `amp-convert lists` prints a valid file") from None
    except ListError as error:
        raise ListError(f"{path}: {error}") from None


def parse(text: str) -> OpLists:
    """The lists in the text of a list file, as a plan holds it."""
    return _build(tomllib.loads(text), None, None)


def _keyed(table: dict[str, Any], known: Iterable[str], what: str) -> dict[str, Any]:
    names = list(known)
    keyed = {pick(key, names, what): value for key, value in table.items()}
    if len(keyed) < len(table):
        raise ListError(f"one {what} is given in two spellings; join the two")
    return keyed


def _agreed(what: str, in_file: str | None, asked: str | None, default: str) -> str:
    if in_file and asked and in_file != asked:
        raise ListError(f"its {what} is {in_file}, but {asked} was asked for; ask for {in_file} or use another file")
    return in_file or asked or default


def _build(document: dict[str, Any], dtype: object, preset: str | None) -> OpLists:
    if str(document.get("format", FORMAT)) != str(FORMAT):
        raise ListError(f"its format is {document['format']!r}, and this version reads {FORMAT}; upgrade amp-convert")
    document = _keyed(document, ["format", "dtype", "preset", *TABLES, *map(label, LISTS)], "key")
    if stray := [name for name in map(label, LISTS) if name in document]:
        raise ListError(f"{stray[0]} is outside a table; put it under [move] to add to it, or under [replace]")
    if str(document.get("format")) != str(FORMAT):
        raise ListError(f"it has no format version; start it with the line `format = {FORMAT}`")
    for name in TABLES:
        if not isinstance(document.setdefault(name, {}), dict):
            raise ListError(f"{name} must be a table; write [{name}] on a line, with the lists below it")

    dtypes = [None if each is None else dtype_name(each) for each in (document.get("dtype"), dtype)]
    presets = [None if each is None else pick(each, PRESETS, "preset") for each in (document.get("preset"), preset)]
    base = OpLists.preset(
        _agreed("preset", presets[0], presets[1], "default"), _agreed("dtype", dtypes[0], dtypes[1], "fp16")
    )
    return change(_restore(base, document["lists"]), document["replace"], document["move"])


def change(lists: OpLists, replace: dict[str, Any], move: dict[str, Any]) -> OpLists:
    """Replace, then move. The two come from one source, so an op that they put in different lists is a mistake."""
    replace, move = checked(replace), checked(move)
    checked({name: [*replace.get(name, ()), *move.get(name, ())] for name in EXCLUSIVE})
    return lists.replace(**replace).move(**move)


def _place(lists: OpLists, op: str) -> object:
    return lists.kind(op), [each for each in lists.conditional_fp32 if each.op == op]


def _moved(lists: OpLists, base: OpLists, ops: Iterable[str]) -> frozenset[str]:
    return frozenset(op for op in ops if _place(lists, op) != _place(base, op))


def _restore(base: OpLists, table: dict[str, Any]) -> OpLists:
    """A printed file names every op, so only those that are away from their preset's place count as chosen."""
    table = _keyed(table, [*map(label, LISTS), "chosen"], "list")
    chosen = op_names(table.pop("chosen", []))
    lists = base.replace(**table)
    return dataclasses.replace(lists, chosen=_moved(lists, base, lists.chosen) | chosen)


def _array(key: str, items: Iterable[Any]) -> str:
    quoted = [json.dumps(item, ensure_ascii=False) for item in sorted(items)]
    if len(line := f"{key} = [{', '.join(quoted)}]") <= 100:
        return line
    return "\n".join([f"{key} = [", textwrap.indent(",\n".join(quoted), "    ") + ",", "]"])


def dump(lists: OpLists) -> str:
    dropped = _moved(lists, OpLists.preset(lists.base, lists.dtype), lists.widest_type - lists.chosen)
    lines = [
        "# Op lists for amp-convert. Pass this file with --lists.",
        f"format = {FORMAT}",
        f'dtype = "{lists.dtype}"',
        f'preset = "{lists.base}"',
        "",
        "[lists]",
        "# Your choices outrank the safety rules. They are these ops, and any that you move to another list below.",
        _array("chosen", lists.chosen),
    ]
    if dropped:
        # Named in a list, they would count as chosen when the file is read again.
        note = f"These ops are widest-type, because no list names them: {' '.join(sorted(dropped))}"
        lines += textwrap.wrap(note, 100, initial_indent="# ", subsequent_indent="# ")
    lines += [_array(label(name), getattr(lists, name) - dropped) for name in PLAIN]
    lines += [_array("conditional-fp32", lists.conditional_fp32), _array("loss-outputs", lists.loss_outputs)]
    lines += ["", "[lists.fp32-params]"]
    lines += [_array(json.dumps(op), names) for op, names in sorted(lists.fp32_params.items())]
    return "\n".join(lines) + "\n"
