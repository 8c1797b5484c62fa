"""The user's samples: arrays, sentences, pictures or sound, in files or from Python."""

import os
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import chain, islice
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..errors import InputError
from ..files.blame import blaming
from ..spelling import listed, warn
from ..transforms.normalise import normalise
from . import arrays, pictures, sound, text
from .fitting import Fitter
from .sample import Sample, at_most

Data = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]] | Iterable[text.Text]

# Text comes last, since a folder of pictures or sound often has its labels in a .txt file.
_MEDIA = (pictures, sound, text)
_LITTER = ("desktop.ini", "thumbs.db")
_MOST_RUNS, _MOST_BYTES = 4096, 1 << 30
_MOST_LISTED = 1 << 16


def read_samples(data: Data, model: ir.Model) -> list[Sample]:
    fitter, samples, size = Fitter(model), list[Sample](), 0
    for sample in _fitted(_read(data, model), fitter):
        if len(samples) == _MOST_RUNS or size > _MOST_BYTES:
            count = sum(each.count for each in samples)
            warn(f"only the first {count} samples are used, since there are so many; to choose others, give fewer")
            break
        # Copied before the next is drawn, since a generator may refill its buffers.
        samples.append(sample if isinstance(data, str | os.PathLike) else deepcopy(sample))
        size += sum(getattr(each, "nbytes", 0) for each in sample.values())
    if not samples:
        raise InputError(
            "the data holds no sample; give .npz or .npy files, test_data_set_N folders, sentences in .txt or .jsonl "
            "files, pictures such as .jpg or .png, or sound such as .wav, .flac or .mp3"
        )
    return samples


def _fitted(named: Iterable[tuple[str, Any]], fitter: Fitter) -> Iterator[Sample]:
    for name, given in named:
        try:
            for number, feed in enumerate(fitter.fit(given), start=1):
                if isinstance(given, Sample):
                    yield Sample(name, feed, given.count, given.unit)
                else:
                    yield Sample(name if number == 1 else f"{name}, part {number}", feed, fitter.rows(feed))
        except InputError as error:
            raise InputError(f"{name}: {error}") from error


def _read(data: Data, model: ir.Model) -> Iterable[tuple[str, Any]]:
    if isinstance(data, str | os.PathLike):
        return _read_path(Path(data), model)
    items = iter([data] if isinstance(data, Mapping) or not isinstance(data, Iterable) else data)
    first = list(islice(items, 1))
    named = ((f"sample {number}", item) for number, item in enumerate(chain(first, items), start=1))
    if not first or text.as_text(first[0]) is None:
        return named
    if isinstance(first[0], str) and os.path.isfile(first[0]):
        raise InputError(f"a list holds sentences or dicts of arrays, and {first[0]!r} is a file; give its folder")
    texts = []
    for name, item in at_most(list(islice(named, _MOST_LISTED)), text.MOST, "sentence"):
        if (found := text.as_text(item)) is None:
            raise InputError(f"{name} is a {type(item).__name__}; give a string or a pair of them, like the first")
        texts.append((name, found))
    return ((each.name, each) for each in text.tokenized(texts, _normalised(model)))


def _read_path(path: Path, model: ir.Model) -> Iterable[tuple[str, Any]]:
    if not path.exists():
        raise InputError(f"{path} does not exist; give an .npz file, a file of sentences, or a folder of samples")
    if not path.is_dir():
        return _read_media([path], path, model) or [(str(path), arrays.in_file(path, model))]
    skipped: list[Path] = []
    stored = list(arrays.in_folder(path, model, skipped, set()))
    if not stored and (media := _read_media(list(_files_below(path, set())), path, model)):
        return media
    _note_skipped(skipped, path, "; if they are inputs, name them after the inputs")
    return ((name, read()) for name, read in stored)


def _files_below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())  # A link may lead back.
    files, subfolders = arrays.contents(folder)
    yield from (each for each in files if each.name.casefold() not in _LITTER)
    for each in subfolders:
        if each.resolve() not in seen and each.name.casefold() not in arrays.RESULTS:
            yield from _files_below(each, seen)


def _read_media(files: list[Path], root: Path, model: ir.Model) -> list[tuple[str, Sample]]:
    """Of several kinds, the one that the model takes."""
    by_kind = {kind: [each for each in files if each.suffix.lower() in kind.SUFFIXES] for kind in _MEDIA}
    if not (kinds := [kind for kind in _MEDIA if by_kind[kind]]):
        return []
    model = _normalised(model)
    kind = next((each for each in kinds if each.input_of(model) is not None), kinds[0])
    samples = kind.read(by_kind[kind], model)
    _note_skipped(sorted(set(files).difference(by_kind[kind])), root)
    return [(each.name, each) for each in samples]


def _normalised(model: ir.Model) -> ir.Model:
    """An input's role shows in the types of what is made from it."""
    with blaming(model):
        normalise(model := model.clone())
    return model


def _note_skipped(skipped: list[Path], root: Path, remedy: str = "") -> None:
    if skipped:
        names = listed([str(each.relative_to(root)) for each in skipped])
        warn(f"no sample was taken from {names} in {str(root)!r}{remedy}")
