"""Which data files a new model may replace: only those that the model it replaces reads, and no other model does.

A model that was renamed or copied still names its old data file, so the folder's other files are asked.
"""

import filecmp
import mmap
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from . import wire
from .serialise import LARGE

TEMPORARY = ".amp-convert-"  # How the name of an unfinished file begins.
_EXTERNAL_DATA = onnx.TensorProto.EXTERNAL_DATA_FIELD_NUMBER
_START = re.compile(rb"\x08[\x01-\x7f][^\x08]")  # A model begins with its IR version, and has only one.


def data_path(model: Path, number: int = 1) -> Path:
    """The names of a model's data file, from the usual one on."""
    return model.with_name(f"{model.name}.data" if number == 1 else f"{model.name}.{number}.data")


class Ownership:
    """The data files around one output. Hold the folder's lock, and make this before the output is replaced."""

    def __init__(self, model: Path, inputs: Iterable[Path]) -> None:
        self._model, self._inputs = model, inputs
        ours = re.compile(rf"{re.escape(model.name)}(\.\d+)?\.data")
        named = (model.with_name(name) for name in locations(model) if ours.fullmatch(name))
        self.owned = {each for each in named if _is_plain(each) and _identity(each) not in self._claimed}
        """Those that were written for the model at this path, and that nothing else reads."""

    def place_for(self, new_data: Path) -> tuple[Path, bool]:
        """Where these weights go, and whether they are there already."""
        for data in (data_path(self._model, number) for number in count(1)):
            if data in self.owned or self._is_free(data):
                return data, False
            # Otherwise each round of deleting the model and converting again would leave a copy. onnx.load refuses a
            # data file with hard links.
            with suppress(OSError):
                if _is_plain(data) and data.stat().st_nlink == 1 and filecmp.cmp(data, new_data, shallow=False):
                    return data, True
        raise AssertionError

    def spare(self) -> Path:
        return next(filter(self._is_free, (data_path(self._model, number) for number in count(2))))

    def remove_all_but(self, kept: Path | None) -> None:
        for data in self.owned - {kept}:
            with suppress(OSError):  # The new model is whole. Windows cannot delete a file that is being served.
                data.unlink()

    def _is_free(self, data: Path) -> bool:
        """A model whose data file has gone must not find other weights in its place."""
        return not os.path.lexists(data) and _identity(data) not in self._claimed

    @cached_property
    def _claimed(self) -> set[str]:
        folder, claimed = self._model.parent, list(self._inputs)
        with suppress(PermissionError):  # A folder may take files without listing them.
            for other in folder.iterdir():
                if not other.name.startswith(TEMPORARY) and (names := locations(other)) and not self._is_model(other):
                    claimed += [folder / name for name in names]
        return set(map(_identity, claimed))

    def _is_model(self, other: Path) -> bool:
        """A symbolic link follows the model to its new contents. A hard link keeps the old ones."""
        with suppress(OSError):
            is_only_name = self._model.stat().st_nlink == 1
            return other.samefile(self._model) and (is_only_name or other.resolve() == self._model.resolve())
        return False


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _identity(path: Path) -> str:
    return os.path.realpath(path).casefold()  # The file system may ignore case.


def locations(path: Path) -> set[str]:
    """The data files that a file names, if it is a binary model. Its weights are not read."""
    found: set[str] = set()

    def may_name_one(start: int, end: int) -> bool:
        return end - start > LARGE or buffer.find(b"location", start, end) >= 0

    def note(start: int, end: int) -> list[wire.Piece]:
        for field in wire.fields(buffer, start, end):
            if field.number == _EXTERNAL_DATA:
                entry = onnx.StringStringEntryProto.FromString(buffer[field.start : field.end])
                if entry.key == "location" and isinstance(entry.value, str) and "\0" not in entry.value:
                    found.add(entry.value)
        return []

    with suppress(OSError, DecodeError):
        if path.is_file():
            with path.open("rb") as file:
                if _START.match(file.read(3)):
                    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
                        wire.edit_tensors(buffer, may_name_one, note)
    return found
