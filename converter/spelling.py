"""How a message names an option: as a flag on the command line, and as an argument to a Python caller.

Write every message with flags. It stays so while an entry point runs, and in plans and reports, and is respelled only
as it reaches a Python caller: in an error, a warning, or a result. Quoted text and the user's own names never change.
"""

import os
import re
import shlex
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

Caller = Literal["python", "command"]

# Each op list, with the flag that moves ops to it.
MOVES = {
    "lower_precision": "--low",
    "fp32": "--fp32",
    "neutral": "--neutral",
    "widest_type": "--widest",
    "conditional_fp32": "--fp32-if",
}

_NUMBER, _WORD = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?", r"[a-z][\w-]*"
_NAMES = r"""(?:'[^']*'|"'")+|\S+?(?=[,:] [a-z]|\s|$)"""  # As `flag` writes them.
# Each flag: its argument, and the values that may follow it in a message.
_ARGUMENTS = {
    "--no-check": ("check=False", ""),
    "--no-fuse": ("fuse=False", ""),
    "--force": ("force=True", ""),
    "--require-check": ("require_check=True", ""),
    "--lists-only": ("lists_only=True", ""),
    "--keep-fp32-weights": ("keep_fp32_weights=True", ""),
    "--weights-only": ("weights_only=True", ""),
    "--data": ("data=", ""),
    "--shape": ("shapes=", ""),
    "--range": ("ranges=", ""),
    "--plan": ("plan=", ""),
    "--only": ("only=", ""),
    "--custom-ops": ("custom_ops=", ""),
    "--budget": ("budget=", _NUMBER),
    "--opset": ("opset=", _NUMBER),
    "--time-limit": ("time_limit=", _NUMBER),
    "--tolerance": ("tolerance=", _NUMBER),
    "--dtype": ("dtype=", "fp16|bf16"),
    "--cache": ("cache=", "keep|low|shared"),
    "--io-dtype": ("io_dtype=", "keep|low"),
    "--provider": ("provider=", _WORD),
    "--target": ("target=", _WORD),
    "--exclude": ("exclude=", _NAMES),
    "--include": ("include=", _NAMES),
    "--low-io": ("low_io=", _NAMES),
    **{name: (f"lists.move({field}=", _NAMES) for field, name in MOVES.items()},
    "--json": ("summary()", ""),
    "--save-plan": ("save_plan()", ""),
    "'amp-convert explain MODEL'": ("explain()", ""),
    "'amp-convert explain'": ("explain()", ""),
    "amp-convert verify": ("verify_model", ""),
    "verify --provider": ("verify_model with provider=", ""),
    "verify with --provider": ("verify_model with provider=", _WORD),
}
_FLAG = "|".join(
    rf"{re.escape(name)}(?: (?:{values}))?" if values else re.escape(name) for name, (_, values) in _ARGUMENTS.items()
)
# The other way: what Session and the API say of their own arguments, which the command passes on.
_FLAGS = {"custom_ops": "--custom-ops", "io_dtype": "--io-dtype", "use provider": "use --provider"}
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""
# The fields of a summary, a verdict or a row of `explain` that hold messages.
_MESSAGES = {"notices", "why", "missing", "remedies", "change", "rescaling", "fusion"}

_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5}|U0010[0-9a-f]{4}|[nrt])")
# A flag's value is split at commas and stripped, and a page or a terminal may show several spaces as one.
_FRAGILE = re.compile(r",|^ | \Z|(?<= ) ")

_caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


class RespelledError(Exception):
    """Reads as it was written while an entry point runs, and with arguments once it has reached a Python caller."""

    users_text: tuple[str, ...] = ()

    def __str__(self) -> str:
        return for_python(super().__str__(), self.users_text)


@contextmanager
def entry_point(*given: object, caller: Caller = "python") -> Iterator[list[str]]:
    """Within it, messages stay as written. Yields the user's own text, for the body to add to: the paths in `given`."""
    items = [item for each in given for item in (each if isinstance(each, list | tuple) else [each])]
    paths = [os.fspath(each) for each in items if isinstance(each, str | os.PathLike)]
    users_text = [*paths, *map(os.path.normpath, paths)]
    token = _caller.set(_caller.get() or caller)
    try:
        yield users_text
    except RespelledError as error:
        error.users_text += tuple(users_text)
        raise
    finally:
        _caller.reset(token)


def for_python(data: Any, users_text: Sequence[str] = ()) -> Any:
    """A message, or plain data with messages in it, as it is handed out. Within an entry point, it is unchanged."""
    if _caller.get():
        return data

    def visit(each: Any, is_message: bool) -> Any:
        if isinstance(each, dict):
            return {name: visit(value, name in _MESSAGES) for name, value in each.items()}
        if isinstance(each, list | tuple):
            return type(each)(visit(item, is_message) for item in each)
        return as_arguments(each, users_text) if is_message and isinstance(each, str) else each

    return visit(data, True)


def warn(message: str, stacklevel: int = 2) -> None:
    """A warning goes straight to the outermost caller, so it is spelled at once."""
    spell = as_flags if _caller.get() == "command" else as_arguments
    warnings.warn(spell(message), RuntimeWarning, stacklevel=stacklevel + 1)


def as_arguments(message: str, users_text: Sequence[str] = ()) -> str:
    return _replaced(message, _FLAG, _argument, [each for each in users_text if "--" in each])


def as_flags(message: str, users_text: Sequence[str] = ()) -> str:
    return _replaced(message, "|".join(_FLAGS), lambda name, _: _FLAGS[name], users_text)


def _replaced(message: str, pattern: str, respell: Callable[[str, str], str], users_text: Sequence[str]) -> str:
    """The leftmost match wins, so a remedy such as "give --data" is respelled even beside a file of that name."""
    theirs = "|".join(map(re.escape, sorted(filter(None, users_text), key=len, reverse=True))) or "(?!)"
    ours = rf"(?P<verb>(?:give|other|or|with|use|out) )?(?P<ours>{pattern})"

    def replacement(match: re.Match[str]) -> str:
        return (match["verb"] or "") + respell(match["ours"], message[match.end() :]) if match["ours"] else match[0]

    return re.sub(rf"(?<![^\s(])(?:{theirs}|{ours})(?![\w/-]|\.\w)|{_QUOTED}", replacement, message)


def _argument(words: str, rest: str) -> str:
    """`words` are a flag with its value, if it has one. `rest` is what follows them."""
    name = max((each for each in _ARGUMENTS if words.startswith(each)), key=len)
    (argument, values), value = _ARGUMENTS[name], words[len(name) + 1 :]
    if not value and rest.startswith(":"):
        return argument.removesuffix("=")
    if value and values == _NAMES:
        text = value.replace("'\"'\"'", "'")[1:-1] if value.startswith("'") else value
        value = repr([text] if name == "--fp32-if" else [unescaped(each) for each in text.split(",")])
    elif value and values != _NUMBER:
        value = repr(value)
    bracket = ")" if argument.startswith("lists.move(") else ""
    return argument + value + bracket + ("," if rest.startswith(" --") else "")


def flag(name: str, *values: object) -> str:
    """A flag with its values, as a shell and then the command read it back."""
    return f"{name} {shlex.quote(','.join(escaped(str(each)) for each in values))}" if values else name


def escaped(name: str) -> str:
    """The name in a form that survives being shown, copied and given to a flag."""
    name = _ESCAPE.sub(lambda match: rf"\x5c{match[0][1:]}", name)
    return _FRAGILE.sub(lambda match: rf"\x{ord(match[0]):02x}", printable(name))


def unescaped(text: str) -> str:
    return _ESCAPE.sub(lambda match: match[0].encode().decode("unicode_escape"), text)


def printable(text: str) -> str:
    """Names come from the model, and must not move the cursor or start a line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def listed(names: Sequence[str | Path], most: int = 8) -> str:
    """The first few names or paths, in quotes."""
    shown = ", ".join(repr(each.as_posix() if isinstance(each, Path) else each) for each in names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
