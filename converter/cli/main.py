"""The `amp-convert` command."""

import gc
import io
import signal
import sys
from collections.abc import Sequence
from typing import Any

import click

from amp_lists import ListError

from ..errors import AmpConvertError, ToleranceError
from ..spelling import as_flags, entry_point, printable
from ..version import __version__
from .convert import convert, explain, tune
from .options import list_options, lists_from
from .run import bench, run, verify


class _Terminated(BaseException):
    pass


@click.command()
@list_options
def lists(**flags: Any) -> None:
    """Print the op lists in force, as a file that --lists loads again."""
    click.echo(lists_from(flags).to_toml(), nl=False)


@click.group(
    commands=[convert, verify, explain, lists, run, bench, tune],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="amp-convert")
def commands() -> None:
    """Convert an ONNX model to fp16 or bf16, and check the result.

    \b
        amp-convert model.onnx -o model_fp16.onnx

    That is short for 'amp-convert convert ...'; 'amp-convert convert --help' lists its flags.
    Exit codes: 0 done, 1 check not passed, 2 bad input.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if words[0] not in (*commands.commands, "-h", "--help", "--version"):
        words.insert(0, "convert")
    with entry_point(caller="command"):
        return _exit_code(words)


def _exit_code(words: list[str]) -> int:
    try:
        return commands.main(words, "amp-convert", standalone_mode=False) or 0
    except click.Abort:
        return _fail("interrupted; no unfinished file was left", 130)
    except _Terminated as error:
        return _fail("terminated; no unfinished file was left", 128 + error.args[0])
    except click.ClickException as error:
        return _fail(f"{error.format_message()} (see --help)", 2)
    except (AmpConvertError, ListError) as error:
        return _fail(as_flags(str(error), words), 1 if isinstance(error, ToleranceError) else 2)
    except MemoryError:
        return _fail("out of memory; convert with --no-check, or check on fewer or smaller samples", 2)


def script() -> int:
    """`main` as a whole process. A graph is a great many objects that live to the end, so collecting them is waste."""
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows, a pipe or a file would get a code page that lacks most letters.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    for number in (each for each in signal.Signals if each.name in ("SIGHUP", "SIGTERM")):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has SIGHUP ignored.
            signal.signal(number, _terminate)
    code = main()
    gc.freeze()
    return code


def _terminate(number: int, _frame: object) -> None:
    """Unwind as for Ctrl-C, so that the worker is stopped and the scratch files go."""
    raise _Terminated(number)


def _fail(message: str, code: int) -> int:
    click.echo(f"amp-convert: {printable(message)}", err=True)
    return code
