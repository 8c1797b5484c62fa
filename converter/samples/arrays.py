"""Arrays in files, as people save them: .npz, .npy and ONNX test data, alone or in folders."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..errors import InputError, one_line
from ..runtime.cpu import Feed
from ..spelling import listed

# A sample's name, and how to read it.
Stored = tuple[str, Callable[[], Feed]]

# Words by which the name of a file or a folder says that it holds what a model gives, or should give.
RESULTS = {"expected", "label", "labels", "out", "output", "outputs", "target", "targets"}
# Words by which the name of an array says no more than that it is an input. numpy's own is `arr_0`.
_GENERIC = {
    "arr", "batch", "calib", "calibration", "data", "features", "image", "images", "img", "imgs", "input", "inputs",
    "sample", "samples", "test", "train", "val", "x",
}  # fmt: skip
_MOST_BYTES = 2 << 30


def contents(folder: Path) -> tuple[list[Path], list[Path]]:
    """Its files and its subfolders, but for hidden ones."""
    try:
        with os.scandir(folder) as entries:
            visible = sorted((each.name, each.is_dir()) for each in entries if not each.name.startswith("."))
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}; check its permissions") from error
    files = [folder / name for name, is_folder in visible if not is_folder]
    return files, [folder / name for name, is_folder in visible if is_folder]


def in_file(path: Path, model: ir.Model) -> Feed:
    """One input of several brings the others that lie beside it."""
    fed, suffix = _fed(model), path.suffix.lower()
    if suffix not in (".npy", ".pb"):
        return _read_archive(path, model)
    if len(fed) == 1:
        return _read_parts({fed[0]: path}, model)
    beside = [each for each in contents(path.parent)[0] if each.suffix.lower() == suffix]
    for parts in _by_sample(beside, fed):
        if path in parts.values():
            return _read_parts(parts, model)
    raise InputError(
        f"{path} holds one array, and the model takes {', '.join(fed) or 'none'}; "
        "name a file after each input, or write them with numpy.savez(path, input_name=array)"
    )


def in_folder(folder: Path, model: ir.Model, skipped: list[Path], seen: set[Path]) -> Iterator[Stored]:
    """The samples in it and below it. Arrays and subfolders that give none are added to `skipped`."""
    seen.add(folder.resolve())  # A link may lead back.
    (files, subfolders), fed = contents(folder), _fed(model)
    archives, arrays = ([each for each in files if each.suffix.lower() == suffix] for suffix in (".npz", ".npy"))
    taken = [each for each in archives if not _is_result(each, model) or _has_an_input(each, model)]
    groups = _by_sample([each for each in arrays if not _is_result(each, model)], fed) if len(fed) > 1 else []
    groups += _by_sample([each for each in files if each.match("input_*.pb")], fed)
    if len(fed) == 1 or not (groups or taken):
        taken += _input_arrays(arrays, model)
    skipped += sorted({*archives, *arrays}.difference(taken, *(parts.values() for parts in groups)))
    yield from ((str(each), partial(in_file, each, model)) for each in sorted(taken))
    for parts in groups:
        yield str(next(iter(parts.values())) if groups[1:] else folder), partial(_read_parts, parts, model)
    for each in subfolders:
        if each.resolve() not in seen:
            inside: list[Path] = []
            found = [] if each.name.casefold() in RESULTS else list(in_folder(each, model, inside, seen))
            skipped += inside if found else [each]
            yield from found


def _by_sample(files: Sequence[Path], fed: list[str]) -> list[dict[str, Path]]:
    """Files that are named after an input, or `input_N` for the Nth. The rest of the name tells the samples apart."""
    names = {f"_input_{index}_": name for index, name in enumerate(fed)} | {_plain(name): name for name in fed}
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in files:
        stem = _plain(path.stem)
        if path.suffix == ".pb" and (number := re.fullmatch(r"input_(\d+)", path.stem)):
            groups[""] |= dict.fromkeys(fed[int(number[1]) :][:1], path)  # Whatever the inputs are called.
        elif found := max((each for each in names if each in stem), key=len, default=None):
            groups[stem.replace(found, "_", 1)][names[found]] = path
    return [parts for parts in groups.values() if parts and len(parts) == max(map(len, groups.values()))]


def _plain(name: str) -> str:
    """A file's name cannot hold all that an input's can."""
    return re.sub(r"[\W_]+", "_", f"_{name.casefold()}_")


def _is_result(path: Path, model: ir.Model) -> bool:
    words = _words(path.stem)
    if not words or words in map(_words, ("input", "inputs", *_fed(model))):
        return False
    outputs = (_words(str(value.name)) for value in model.graph.outputs)
    return words in outputs or not words.isdisjoint({*RESULTS, "y"}.difference(*map(_words, _fed(model))))


def _input_arrays(arrays: list[Path], model: ir.Model) -> list[Path]:
    """An .npy file has only its name to say what it holds. Where some are named as inputs, the others are none."""
    inputs = [words for words in map(_words, ("input", "inputs", *_fed(model))) if words]
    rest = [each for each in arrays if not _is_result(each, model)]
    if not any(_words(each.stem) in inputs for each in rest):
        return rest
    return [each for each in rest if any(words <= _words(each.stem) for words in inputs)]


def _words(name: str) -> set[str]:
    """Without the numbers, which count the samples."""
    return set(re.findall(r"[^\W\d_]+", name.casefold()))


def _fed(model: ir.Model) -> list[str]:
    return [str(value.name) for value in model.graph.inputs if not value.is_initializer()]


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} declares an array that does not fit in memory; give smaller samples") from error
    except Exception as error:  # zipfile, numpy and each decompressor have errors of their own.
        remedy = "write it with numpy.savez(path, input_name=array), with plain arrays"
        if path.suffix.lower() != kind:
            remedy = "give arrays as .npz or .npy, sentences as .txt or .jsonl, or a folder of pictures or sound"
        raise InputError(f"{path} is not a readable {kind} file ({one_line(error):.200}); {remedy}") from error


def _named_as_inputs(archive: zipfile.ZipFile, model: ir.Model) -> list[str]:
    inputs = {str(value.name).casefold() for value in model.graph.inputs}
    return [name for name in archive.namelist() if name.removesuffix(".npy").casefold() in inputs]


def _has_an_input(path: Path, model: ir.Model) -> bool:
    with _reading(path, ".npz"), zipfile.ZipFile(path) as archive:
        return bool(_named_as_inputs(archive, model))


def _read_archive(path: Path, model: ir.Model) -> Feed:
    """Only the arrays that are inputs are read."""
    with _reading(path, ".npz"), zipfile.ZipFile(path) as archive:

        def read(name: str) -> np.ndarray:
            return _read_array(archive.open(name), name, archive.getinfo(name).file_size)

        fed, names = _fed(model), {name: name.removesuffix(".npy") for name in archive.namelist()}
        if (members := _named_as_inputs(archive, model)) or not fed:
            return {names[name]: read(name) for name in members}
        unnamed = [name for name in names if len(fed) == 1 and set() < _words(names[name]) <= _GENERIC]
        if len(unnamed) > 1:  # Labels have fewer axes than what they label.
            axes = {name: len(_read_header(archive.open(name), name)[0]) for name in unnamed}
            unnamed = [name for name in unnamed if axes[name] == max(axes.values())]
        if len(unnamed) != 1:
            raise InputError(
                f"{path}: input {fed[0]!r} is missing, and it holds {listed([*names.values()]) or 'nothing'}; "
                "name the arrays after the inputs, with numpy.savez(path, input_name=array)"
            )
        return {fed[0]: read(unnamed[0])}


def _read_parts(parts: dict[str, Path], model: ir.Model) -> Feed:
    """An ONNX tensor is the input of its own name, if the model has one."""
    feed, inputs = {}, {value.name for value in model.graph.inputs}
    for name, path in parts.items():
        if path.suffix.lower() == ".pb":
            own_name, array = _read_tensor(path)
            feed[own_name if own_name in inputs else name] = array
        else:
            with _reading(path, ".npy"), path.open("rb") as file:
                feed[name] = _read_array(file, path.name, path.stat().st_size)
    return feed


def _read_header(file: IO[bytes], name: str) -> tuple[tuple[int, ...], np.dtype]:
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = read_header(file)
    except Exception as error:  # numpy parses it as Python source, which can fail in many ways.
        raise ValueError(f"{name} has a damaged header") from error
    if min(shape, default=0) < 0 or not dtype.itemsize:
        raise ValueError(f"{name} has a damaged header")
    return shape, dtype


def _read_array(file: IO[bytes], name: str, size: int) -> np.ndarray:
    """Unlike `np.load`, it allocates nothing until the header is known to fit the file's `size`."""
    shape, dtype = _read_header(file, name)
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which are never loaded")
    if np.prod(shape, dtype=float) * dtype.itemsize > size:
        raise ValueError(f"{name} declares more data than it holds")
    if size > _MOST_BYTES:
        raise InputError(f"the array {name!r} is over {_MOST_BYTES >> 30} GiB; give smaller samples, or fewer")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_tensor(path: Path) -> tuple[str, np.ndarray]:
    try:
        tensor = onnx.load_tensor(path)
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError("its data is in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (OSError, ValueError, TypeError, KeyError, DecodeError) as error:
        raise InputError(f"{path} is not an ONNX tensor ({one_line(error):.200}); give the samples as .npz") from error
