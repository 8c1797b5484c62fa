"""The user's sample inputs: an .npz or .npy file, a folder of them, ONNX test data, or dicts of arrays."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..analysis.decoder import Decoder, decoder_of
from ..analysis.roles import roles_of
from ..errors import InputError, one_line
from ..files.blame import blaming
from ..runtime.cpu import Feed
from ..runtime.feeds import Interface
from ..spelling import warn

Data = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]]

_COMPLEX = (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
# Words by which the name of an .npy file or a folder says that it holds what a model gives, or should give.
_RESULTS = {"expected", "label", "labels", "out", "output", "outputs", "target", "targets"}
_MOST_NAMED = 3


class Sample(Feed):
    def __init__(self, name: str, feed: Feed) -> None:
        super().__init__(feed)
        self.name = name


def read_samples(data: Data, model: ir.Model) -> list[Sample]:
    with blaming(model):
        samples, decoder = [], decoder_of(model, roles_of(model))
    is_path = isinstance(data, str | os.PathLike)
    for name, feed in _named(data, model):
        try:
            fitted = _fit(feed, model, decoder)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        # Copied before the next is drawn, since a generator may refill its buffers.
        samples.append(Sample(name, fitted if is_path else deepcopy(fitted)))
    if not samples:
        raise InputError(
            "the data holds no sample; give .npz or .npy files, test_data_set_N folders, or dicts of arrays"
        )
    return samples


def _named(data: Data, model: ir.Model) -> Iterable[tuple[str, Any]]:
    if isinstance(data, str | os.PathLike):
        return _read_path(Path(data), model)
    given = [data] if isinstance(data, Mapping) or not isinstance(data, Iterable) else data
    return ((f"sample {number}", feed) for number, feed in enumerate(given, start=1))


def _fit(feed: Any, model: ir.Model, decoder: Decoder | None) -> Feed:
    """Host arrays of the model's input types. Arrays that it does not take, such as labels, are dropped."""
    if not isinstance(feed, Mapping):
        raise InputError(f"a sample is a {type(feed).__name__}; give a dict from input names to arrays")
    inputs = {str(value.name): value for value in model.graph.inputs}
    by_lower = {str(name).casefold(): each for name, each in feed.items() if name not in inputs}
    taken: Feed = {}
    for name, value in inputs.items():
        tensor: Any = feed[name] if name in feed else by_lower.get(name.casefold())
        is_complex = "complex" in str(getattr(tensor, "dtype", ""))  # As numpy and torch both name it.
        if is_complex and value.dtype not in _COMPLEX:
            raise InputError(f"input {name!r} is complex, and the model takes real numbers; give those")
        if tensor is not None or name in feed:
            taken[name] = tensor.cpu() if hasattr(tensor, "cpu") else tensor
    return Interface(model).fit(taken if decoder is None else _as_first_step(taken, decoder))


def _as_first_step(feed: Feed, decoder: Decoder) -> Feed:
    """A decoder's sample may be a prompt, with no cache."""
    shape = np.shape(feed.get(str(decoder.tokens[0].name), ()))
    if len(shape) < 2 or any(value.name in feed for value in decoder.growing):
        return feed
    real = decoder.real(feed | {str(decoder.tokens[0].name): np.empty(shape[:1])}, shape[1])
    if real.shape != shape[:2]:
        real = np.ones(shape[:2], bool)
    return decoder.empty(shape[0]) | decoder.derived(real, shape[1]) | feed


def _read_path(path: Path, model: ir.Model) -> list[tuple[str, Any]]:
    if not path.exists():
        raise InputError(f"{path} does not exist; give an .npz file or a folder of samples")
    if not path.is_dir():
        return [(str(path), _read_file(path, _fed(model)))]
    skipped: list[Path] = []
    named = list(_read_folder(path, model, skipped, set()))
    if skipped:
        names = ", ".join(repr(str(each.relative_to(path))) for each in skipped[:_MOST_NAMED])
        more = f" and {len(skipped) - _MOST_NAMED} more" if len(skipped) > _MOST_NAMED else ""
        warn(f"no sample was taken from {names}{more} in {str(path)!r}; if they are inputs, name them after the inputs")
    return named


def _read_folder(folder: Path, model: ir.Model, skipped: list[Path], seen: set[Path]) -> Iterator[tuple[str, Feed]]:
    """The samples in it and below it. Arrays and subfolders that give none are added to `skipped`."""
    seen.add(folder.resolve())  # A link may lead back.
    try:
        visible = sorted(each for each in folder.iterdir() if not each.name.startswith("."))
        subfolders = dict.fromkeys(each for each in visible if each.is_dir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}; check its permissions") from error
    files, fed = [each for each in visible if each not in subfolders], _fed(model)
    archives, arrays = ([each for each in files if each.suffix.lower() == suffix] for suffix in (".npz", ".npy"))
    by_stem = {each.stem.casefold(): each for each in arrays}
    # With several inputs, the arrays that have their names are one sample together.
    parts = {name: by_stem[name.casefold()] for name in fed if len(fed) > 1 and name.casefold() in by_stem}
    singles = [] if parts else _input_arrays(arrays, model)
    skipped += sorted(set(arrays) - {*singles, *parts.values()})
    yield from ((str(each), _read_file(each, fed)) for each in sorted([*archives, *singles]))
    if parts:
        yield str(folder), {name: _read_file(each, [name])[name] for name, each in parts.items()}
    if any(folder.glob("input_*.pb")):
        yield str(folder), _read_test_data(folder, model)
    for each in subfolders:
        if each.resolve() not in seen:
            inside: list[Path] = []
            found = [] if each.name.casefold() in _RESULTS else list(_read_folder(each, model, inside, seen))
            skipped += inside if found else [each]
            yield from found


def _input_arrays(arrays: list[Path], model: ir.Model) -> list[Path]:
    """An .npy file has only its name to say what it holds. Where some are named as inputs, the others are none."""
    inputs = [words for words in map(_words, ("input", "inputs", *_fed(model))) if words]
    outputs = [_words(str(value.name)) for value in model.graph.outputs if _words(str(value.name))]

    def is_result(words: set[str]) -> bool:
        return words not in inputs and (words in outputs or not _RESULTS.isdisjoint(words))

    rest = [each for each in arrays if not is_result(_words(each.stem))]
    if not any(_words(each.stem) in inputs for each in rest):
        return rest
    return [each for each in rest if any(words <= _words(each.stem) for words in inputs)]


def _words(name: str) -> set[str]:
    """Without the numbers, which count the samples."""
    return set(re.findall(r"[^\W\d_]+", name.casefold()))


def _fed(model: ir.Model) -> list[str]:
    return [str(value.name) for value in model.graph.inputs if not value.is_initializer()]


def _read_file(path: Path, fed: list[str]) -> Feed:
    kind = ".npy" if path.suffix.lower() == ".npy" else ".npz"
    remedy = "write it with numpy.savez(path, input_name=array), with plain arrays"
    if kind == ".npy" and len(fed) != 1:
        raise InputError(f"{path} holds one array, and the model takes {', '.join(fed) or 'none'}; {remedy}")
    try:
        if kind == ".npy":
            with path.open("rb") as file:
                return {fed[0]: _read_array(file, path.name, path.stat().st_size)}
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy"): _read_array(archive.open(name), name, archive.getinfo(name).file_size)
                for name in archive.namelist()
            }
    except MemoryError as error:
        raise InputError(f"{path} declares an array that does not fit in memory; give smaller samples") from error
    except Exception as error:  # zipfile, numpy and each decompressor have errors of their own.
        raise InputError(f"{path} is not a readable {kind} file ({one_line(error):.200}); {remedy}") from error


def _read_array(file: IO[bytes], name: str, size: int) -> np.ndarray:
    """Unlike `np.load`, it allocates nothing until the header is known to fit the file's `size`."""
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        shape, _, dtype = read_header(file)
    except Exception as error:  # numpy parses it as Python source, which can fail in many ways.
        raise ValueError(f"{name} has a damaged header") from error
    if min(shape, default=0) < 0 or not dtype.itemsize:
        raise ValueError(f"{name} has a damaged header")
    if dtype.hasobject:
        raise ValueError(f"{name} holds pickled objects, which are never loaded")
    if np.prod(shape, dtype=float) * dtype.itemsize > size:
        raise ValueError(f"{name} declares more data than it holds")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_test_data(folder: Path, model: ir.Model) -> Feed:
    """`input_N.pb` is the input of its own name if the model has one, else the Nth input that must be fed."""
    names = {value.name for value in model.graph.inputs}
    feed = {}
    for index, name in enumerate(_fed(model)):
        if (path := folder / f"input_{index}.pb").exists():
            try:
                tensor = onnx.load_tensor(path)
                if onnx.external_data_helper.uses_external_data(tensor):
                    raise ValueError("its data is in another file")
                feed[tensor.name if tensor.name in names else name] = onnx.numpy_helper.to_array(tensor)
            except (OSError, ValueError, TypeError, KeyError, DecodeError) as error:
                raise InputError(
                    f"{path} is not an ONNX tensor ({one_line(error):.200}); give the samples as .npz"
                ) from error
    return feed
