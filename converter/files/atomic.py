"""Writing files whole or not at all."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError, one_line
from .lock import locked
from .ownership import TEMPORARY, Ownership, data_path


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
    return folder / f"{TEMPORARY}{secrets.token_hex(6)}.tmp"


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


def write_single(path: Path, inputs: Iterable[Path], write: Callable[[BinaryIO], object]) -> None:
    """Write a model that has no data file, and remove that of the model which it replaces."""
    with staged(path, write) as model, locked(path.parent):
        ownership = Ownership(path, inputs)
        os.replace(model, path)
        ownership.remove_all_but(None)


def write_pair(
    path: Path, inputs: Iterable[Path], model_bytes: Callable[[str], bytes], write_data: Callable[[BinaryIO], object]
) -> Path:
    """Write a model and its data file so that, at every moment, each model in the folder has its own weights.

    `model_bytes` gives the model for a data file of a given name. Returns the data file.
    """

    def model_for(data: Path) -> AbstractContextManager[Path]:
        return staged(path, lambda file: file.write(model_bytes(data.name)))

    # Without the lock, two writers could choose one name, or their renames could interleave.
    with staged(data_path(path), write_data) as new_data, locked(path.parent):
        ownership = Ownership(path, inputs)
        data, is_there = ownership.place_for(new_data)
        with model_for(data) as model:
            if is_there:
                os.replace(model, path)
            elif data not in ownership.owned:
                _move_pair(new_data, data, model, path)
            else:
                # Two files cannot be replaced at once, so for a moment the new model reads a copy of its data under a
                # spare name. A hard link would be cheaper, but onnx.load refuses a data file that has one.
                spare = ownership.spare()
                with (
                    new_data.open("rb") as source,
                    staged(data, lambda file: shutil.copyfileobj(source, file, 1 << 20)) as copy,
                    model_for(spare) as interim,
                ):
                    source.close()  # Windows cannot move an open file.
                    _move_pair(copy, spare, interim, path)
                    _move_pair(new_data, data, model, path)
                    spare.unlink()
        ownership.remove_all_but(data)
    return data


def _move_pair(new_data: Path, data: Path, new_model: Path, model: Path) -> None:
    """Nothing reads `data` yet, so it is removed again if its model does not arrive."""
    try:
        os.replace(new_data, data)
        os.replace(new_model, model)
    finally:
        if new_model.exists():
            data.unlink(missing_ok=True)
