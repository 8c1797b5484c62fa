"""Converting a folder of models, such as an encoder and a decoder with their config and tokenizer."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from .atomic import check_folder, temporary_name, writing
from .load import load, source_of
from .text import TEXT_SUFFIX
from .weights import is_inside

_MODELS = (".onnx", TEXT_SUFFIX)
# The same weights for other frameworks and runtimes, and data files that no model reads.
# fmt: off
_WEIGHTS = (
    ".bin", ".ckpt", ".data", ".engine", ".gguf", ".h5", ".index.json", ".keras", ".mlmodel", ".msgpack", ".onnx_data",
    ".ort", ".ot", ".pb", ".pt", ".pth", ".safetensors", ".tflite",
)
# fmt: on


def models_in(source: Path) -> list[Path]:
    return _contents(source)[0]


def convert_folder(source: Path, destination: Path, convert: Callable[[Path, Path], None]) -> None:
    """Call `convert(model, output)` for each model and copy the other files, into a folder that appears whole.

    Each `output` is in a temporary folder, which becomes `destination` at the end.
    """
    with writing(destination):
        _require_free(destination)
        destination = Path(os.path.realpath(destination))
        check_folder(destination.parent)
    models, others = _contents(source)
    staging = temporary_name(destination.parent)
    try:
        with writing(destination):
            for path in (*models, *others):
                (staging / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            for path in others:
                shutil.copyfile(path, staging / path.relative_to(source))
        for path in models:
            convert(path, staging / path.relative_to(source))
        with writing(destination):
            try:
                with suppress(FileNotFoundError):
                    destination.rmdir()
                staging.rename(destination)
            except OSError:
                _require_free(destination)  # Another process may have taken the name since.
                raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _require_free(destination: Path) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} already exists; name a new or empty folder")


def _contents(source: Path) -> tuple[list[Path], list[Path]]:
    """The models, and the files to copy."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}; check the path and its permissions")

    files: list[Path] = []
    for folder, subfolders, names in os.walk(source, onerror=refuse):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    models = [path for path in files if path.name.lower().endswith(_MODELS)]
    if not models:
        raise InputError(f"{source} holds no .onnx or {TEXT_SUFFIX} file; name a folder with an ONNX export in it")
    # Loading finds the data files, whatever their names, and a bad model before any time is spent on the others.
    used = {os.path.abspath(file) for model in models for file in source_of(load(model)).files}
    others = [path for path in files if os.path.abspath(path) not in used and not path.name.lower().endswith(_WEIGHTS)]
    for path in others:
        if not (is_inside(path, source, models[0]) and path.is_file() and os.access(path, os.R_OK)):
            raise InputError(
                f"{path} is unreadable or links outside the folder; remove it or put the file in its place"
            )
    return models, others
