"""The op lists as users hold them, and their form as a TOML file.

A printed file names every op, so the user's edits show only against the preset that was printed. That is the one in
format1.json, which never changes, with the differences under the file's [defaults] table. A reader finds the edits
against that preset and applies them to today's.
"""

import dataclasses
import json
import os
import re
import textwrap
import tomllib
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .conditions import Condition, merged
from .names import ListError, dtype_name, op_names, pick
from .presets import PRESETS
from .values import EXCLUSIVE, LISTS, PLAIN, Lists, checked, label

FORMAT = 1
TABLES = ("defaults", "lists", "replace", "move")

# The least that a list can gain or lose: (list, op), (fp32-params, op, input), (conditional-fp32, op, attribute, value)
Entry = tuple[str, ...]
ENTRY_LENGTHS = dict.fromkeys(map(label, LISTS), 2) | {"fp32-params": 3, "conditional-fp32": 4}
OP_SETS = (*PLAIN, "loss_outputs")

_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
# A key begins a line, a table's header or an entry of an inline table.
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*+(?:{_KEY_PART})[ \t]*+\.){{100}}", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class OpLists(Lists):
    """Start from `OpLists.preset()` or `OpLists.load()`. Each method that changes the lists returns new ones."""

    @staticmethod
    def load(path: str | os.PathLike[str], dtype: object = None, preset: str | None = None) -> "OpLists":
        """Read a list file. `dtype` and `preset` apply if the file names none, and must agree with it otherwise."""
        try:
            return _build(_document(Path(path).read_text(encoding="utf-8-sig")), dtype, preset)
        except OSError as error:
            raise ListError(f"cannot read the list file {path}: {error.strerror}; check the path") from None
        except UnicodeDecodeError:
            raise ListError(f"{path} is not UTF-8 text; save the list file as UTF-8") from None
        except ListError as error:
            raise ListError(f"{path}: {error}") from None

    def to_toml(self) -> str:
        """A list file that `load` turns into equal lists."""
        return _dump(self)


def parse(text: str) -> OpLists:
    """The lists in the text of a list file, as a plan holds it."""
    return _build(_document(text), None, None)


def _document(text: str) -> dict[str, Any]:
    remedy = "`amp-convert lists` prints a valid file"
    # The parser's time grows with the square of a dotted key's length.
    if _LONG_KEY.search(text):
        raise ListError(f"it is nested too deeply; {remedy}")
    try:
        document = tomllib.loads(text)
        repr(document)  # A message may have to show any part of it.
    except tomllib.TOMLDecodeError as error:
        raise ListError(f"it is not valid TOML: {error}; {remedy}") from None
    except RecursionError:
        raise ListError(f"it is nested too deeply; {remedy}") from None
    except ValueError:
        raise ListError(f"it has a number with too many digits; {remedy}") from None
    return document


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
    printed = _from_entries(_patched(_frozen(base), document["defaults"]), base)
    lists = _rebase(_restore(printed, document["lists"]), printed, base)
    return change(lists, document["replace"], document["move"])


def change(lists: OpLists, replace: dict[str, Any], move: dict[str, Any]) -> OpLists:
    """Replace, then move. The two come from one source, so an op that they put in different lists is a mistake."""
    replace, move = checked(replace), checked(move)
    checked({name: [*replace.get(name, ()), *move.get(name, ())] for name in EXCLUSIVE})
    return lists.replace(**replace).move(**move)


def _place(lists: Lists, op: str) -> object:
    return lists.kind(op), [each for each in lists.conditional_fp32 if each.op == op]


def _moved(lists: Lists, base: Lists, ops: Iterable[str]) -> frozenset[str]:
    return frozenset(op for op in ops if _place(lists, op) != _place(base, op))


def _restore(base: OpLists, table: dict[str, Any]) -> OpLists:
    """A printed file names every op, so only those that are away from their preset's place count as chosen."""
    table = _keyed(table, [*map(label, LISTS), "chosen"], "list")
    chosen = op_names(table.pop("chosen", []))
    lists = base.replace(**table)
    return dataclasses.replace(lists, chosen=_moved(lists, base, lists.chosen) | chosen)


def _rebase(edited: OpLists, printed: OpLists, today: OpLists) -> OpLists:
    """Today's preset, with the edits that turned `printed` into `edited`."""
    mine, old, new = _entries(edited), _entries(printed), _entries(today)
    placed = _moved(edited, printed, {entry[1] for entry in mine ^ old}) | set(filter(edited.kind, edited.chosen))

    def holds(entry: Entry) -> bool:
        name, op = entry[:2]
        if name in map(label, EXCLUSIVE):
            if op not in placed:
                return entry in new
            # An op stays in the user's list. If that is conditional-fp32, it gains the preset's new conditions.
            return entry in mine or (entry not in old and name == edited.kind(op))
        if name == "loss-outputs" and entry not in old and op in edited.chosen - edited.fp32:
            return entry in mine  # As in `move`: a new default must not make the op fp32 again.
        is_edit = (entry in mine) != (entry in old)
        return entry in (mine if is_edit else new)

    lists = _from_entries(filter(holds, mine | new), edited)
    emptied = {op: names for op, names in edited.fp32_params.items() if not names}
    return dataclasses.replace(lists, fp32_params={**emptied, **lists.fp32_params})


def _entries(lists: Lists) -> set[Entry]:
    return {
        *((label(name), op) for name in OP_SETS for op in getattr(lists, name)),
        *(("fp32-params", op, name) for op, names in lists.fp32_params.items() for name in names),
        *(("conditional-fp32", op, name, value) for op, name, values in lists.conditional_fp32 for value in values),
    }


def _from_entries(entries: Iterable[Entry], like: OpLists) -> OpLists:
    """Lists of these entries, with the type, preset name and chosen ops of `like`."""
    groups = _grouped(entries)
    fields: dict[str, Any] = {name: frozenset(groups.get((label(name),), ())) for name in OP_SETS}
    fields["fp32_params"] = {key[1]: frozenset(names) for key, names in groups.items() if key[0] == "fp32-params"}
    fields["conditional_fp32"] = merged(
        Condition(key[1], key[2], tuple(values)) for key, values in groups.items() if key[0] == "conditional-fp32"
    )
    return dataclasses.replace(like, **fields)


def _grouped(entries: Iterable[Entry]) -> dict[tuple[str, ...], list[str]]:
    """Each entry's last part, under the parts before it. Files hold entries so: `"fp32-params Resize" = ["roi"]`."""
    groups = defaultdict(list)
    for entry in sorted(entries):
        groups[entry[:-1]].append(entry[-1])
    return groups


def _ungrouped(table: object) -> set[Entry]:
    if isinstance(table, dict) and all(isinstance(items, list) for items in table.values()):
        entries = [(*key.split(" "), item) for key, items in table.items() for item in items]
        if all(isinstance(entry[-1], str) and len(entry) == ENTRY_LENGTHS.get(entry[0]) for entry in entries):
            return set(entries)
    raise ListError("its [defaults] table is damaged; put it back as it was printed, and edit [lists] instead")


def _patched(entries: set[Entry], changes: dict[str, Any]) -> set[Entry]:
    changes = _keyed(changes, ["added", "removed"], "defaults table")
    return (entries - _ungrouped(changes.get("removed", {}))) | _ungrouped(changes.get("added", {}))


def _frozen(lists: Lists) -> set[Entry]:
    """The preset of these lists as format 1 has it. For a preset that is newer, the default one stands in."""
    data = json.loads(Path(__file__).with_name("format1.json").read_bytes())
    changes = data["presets"].get(f"{lists.base} {lists.dtype}", data["presets"][f"default {lists.dtype}"])
    return _patched(_ungrouped(data["base"]), changes)


def _defaults_table(preset: Lists) -> list[str]:
    """No lines while the preset is as format 1 has it."""
    old, new = _frozen(preset), _entries(preset)
    lines = []
    for name, entries in (("added", new - old), ("removed", old - new)):
        if entries:
            lines += [f"[defaults.{name}]"]
            lines += [_array(json.dumps(" ".join(key)), items) for key, items in _grouped(entries).items()]
    note = "# Leave [defaults] as it is. It records the printed preset, which your edits are found against."
    return [note, *lines, ""] if lines else []


def _array(key: str, items: Iterable[Any]) -> str:
    quoted = [json.dumps(item, ensure_ascii=False) for item in sorted(items)]
    if len(line := f"{key} = [{', '.join(quoted)}]") <= 100:
        return line
    return "\n".join([f"{key} = [", textwrap.indent(",\n".join(quoted), "    ") + ",", "]"])


def _dump(lists: Lists) -> str:
    preset = lists.preset(lists.base, lists.dtype)
    dropped = _moved(lists, preset, lists.widest_type - lists.chosen)
    lines = [
        "# Op lists for amp-convert. Pass this file with --lists.",
        f"format = {FORMAT}",
        f'dtype = "{lists.dtype}"',
        f'preset = "{lists.base}"',
        "",
        *_defaults_table(preset),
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
