"""Writing files whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError, one_line
from .lock import locked


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusals into one line."""
    try:
        yield
    except OSError as error:
        remedy = "free some space or " if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        reason = error.strerror or one_line(error)
        raise InputError(f"cannot write {path}: {reason}; {remedy}choose another place") from error


def temporary_name(folder: Path) -> Path:
    return folder / f".amp-convert-{secrets.token_hex(6)}.tmp"


def check_target(path: Path, protected: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot take a new file, or that is one of the protected files under any name."""
    with writing(path):
        if path.exists() and any(each.exists() and path.samefile(each) for each in protected):
            raise InputError(f"writing {path} would overwrite the input; choose another name")
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise InputError(f"{path} is a folder, a link or a device; name a plain file to write")
        check_folder(path.parent)


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"the folder {folder} does not exist; create it first")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"the folder {folder} is read-only; write the output somewhere else")


@contextmanager
def staged(path: Path, write: Callable[[BinaryIO], object]) -> Iterator[Path]:
    """A complete file beside `path`, under a temporary name. It is removed unless it has been moved."""
    temporary = temporary_name(path.parent)
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):  # There may be no earlier file, and some file systems have no modes.
                shutil.copymode(path, temporary)
            write(file)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: Path, write: Callable[[BinaryIO], object]) -> None:
    with staged(path, write) as temporary:
        os.replace(temporary, path)


def write_pair(
    path: Path, data: Path, model_bytes: Callable[[str], bytes], write_data: Callable[[BinaryIO], object]
) -> None:
    """Write a model and its data file so that, at every moment, the model at `path` has its own weights.

    `model_bytes` gives the model for a data file of a given name.
    """
    with (
        staged(data, write_data) as new_data,
        staged(path, lambda file: file.write(model_bytes(data.name))) as model,
        locked(path.parent),  # Otherwise the renames of two writers could interleave.
    ):
        if not (path.exists() and data.exists()):
            os.replace(new_data, data)
            os.replace(model, path)
            return
        # Two files cannot be replaced at once, so for a moment the new model reads a copy of its data under a spare
        # name. A hard link would be cheaper, but onnx.load refuses a data file that has one.
        spare = path.with_name(f"amp-convert-{secrets.token_hex(6)}.data")
        with (
            new_data.open("rb") as source,
            staged(data, lambda file: shutil.copyfileobj(source, file, 1 << 20)) as copy,
            staged(path, lambda file: file.write(model_bytes(spare.name))) as interim,
        ):
            source.close()  # Windows cannot move an open file.
            try:
                os.replace(copy, spare)
                os.replace(interim, path)
                os.replace(new_data, data)
                os.replace(model, path)
            finally:
                if interim.exists() or not model.exists():  # Otherwise the model at `path` reads the spare.
                    spare.unlink(missing_ok=True)
