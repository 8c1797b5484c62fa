"""The files of a folder of models, such as an encoder and a decoder with their config and tokenizer."""

import json
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import InputError
from ..spelling import listed
from .atomic import check_folder, temporary_name, writing
from .ownership import locations
from .text import TEXT_SUFFIX
from .weights import is_inside

MODELS = (".onnx", TEXT_SUFFIX)
# The same weights for other frameworks and runtimes, and data files that no model reads.
# fmt: off
WEIGHTS = (
    ".bin", ".ckpt", ".data", ".engine", ".gguf", ".h5", ".index.json", ".keras", ".mlmodel", ".msgpack", ".onnx_data",
    ".ort", ".ot", ".pb", ".pt", ".pth", ".safetensors", ".tflite",
)
# fmt: on
# These also hold voices, filters and vocabularies, which the result still needs. Only the name tells.
CONTAINERS = (".bin", ".pt")
_OF_A_MODEL = re.compile(
    r"model|weight|checkpoint|ckpt|consolidated|optimizer|scheduler|training|rng_state|onnx|coreml"
)
_OPTIMUM = 'pip install "optimum-onnx[onnxruntime]" && optimum-cli export onnx --model'
# Optimum's task, by how the name of the model's class ends.
_TASKS = {
    "CausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "MaskedLM": "fill-mask",
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "ImageClassification": "image-classification",
    "Model": "feature-extraction",
}


@dataclass(frozen=True)
class Folder:
    name: str
    """The path or the Hub id that the user gave."""
    root: Path
    files: Sequence[Path]
    """Relative to `root`, as are all the paths that the methods take and return."""
    is_on_hub: bool = False

    @classmethod
    def read(cls, root: Path) -> "Folder":
        def refuse(error: OSError) -> None:
            raise InputError(f"cannot read {error.filename}: {error.strerror}; check the path and its permissions")

        files: list[Path] = []
        for folder, subfolders, names in os.walk(root, onerror=refuse):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            files += [Path(folder, name).relative_to(root) for name in sorted(names) if not name.startswith(".")]
        return cls(str(root), root, files)

    def models(self, patterns: Sequence[str] = ()) -> list[Path]:
        """All of them, or those whose path or file name matches a pattern."""
        models = [path for path in self.files if has_suffix(path, MODELS)]
        if not models:
            raise InputError(f"{self.name} holds no .onnx file; {self._how_to_export()}")
        for pattern in patterns:
            if not any(_matches(path, pattern) for path in models):
                raise InputError(f"no model in {self.name} matches {pattern!r}; give --only one of {listed(models)}")
        return [path for path in models if not patterns or any(_matches(path, each) for each in patterns)]

    def is_weights(self, path: Path) -> bool:
        if not has_suffix(path, CONTAINERS):
            return has_suffix(path, WEIGHTS)
        return bool(_OF_A_MODEL.search(path.name.lower())) or path.with_suffix(".onnx") in self.files

    def data_files(self, model: Path) -> list[Path]:
        named = {Path(os.path.normpath(model.parent / name)) for name in locations(self.root / model)}
        return [path for path in self.files if path in named]

    def module_files(self) -> list[Path]:
        """Those of the layers that sentence-transformers runs after the ONNX model. Some have weights of their own."""
        folders = self.modules()
        return [path for path in self.files if path.parent in folders]

    def modules(self) -> dict[Path, str]:
        """The folder of each such layer, and its class."""
        try:
            modules = json.loads((self.root / "modules.json").read_bytes())
            return {Path(each["path"]): str(each.get("type")) for each in modules[1:] if each["path"]}
        except (OSError, ValueError, LookupError, TypeError):  # It is missing, or some other program's.
            return {}

    def companions(self, converted: Sequence[Path], replaced: Sequence[Path]) -> list[Path]:
        """What is copied: all but these models, their data files, and weights that nothing in the result reads."""
        gone = {*converted, *replaced}
        kept = [path for path in self.models() if path not in gone]
        needed = {*self.module_files(), *(path for model in kept for path in self.data_files(model))}
        spent = {path for model in gone for path in self.data_files(model)}
        wanted = (path for path in self.files if path in needed or not (path in spent or self.is_weights(path)))
        copied = [path for path in wanted if path not in gone]
        for path in (self.root / each for each in copied):
            is_readable = path.is_file() and os.access(path, os.R_OK)
            if not (is_readable and is_inside(path, self.root, self.root / converted[0])):
                raise InputError(
                    f"{path} is unreadable or links outside the folder; remove it or put the file in its place"
                )
        return copied

    def _how_to_export(self) -> str:
        if not any(Path(name) in self.files for name in ("config.json", "model_index.json")):
            return f"export the model with torch.onnx.export or, from Hugging Face, with `{_OPTIMUM} MODEL FOLDER`"
        export = f"{os.path.basename(os.path.abspath(self.name))}_onnx"
        # Optimum asks the Hub for the task, so it cannot tell that of a folder.
        words = [self.name, export] if self.is_on_hub else [self.name, export, "--task", _task(self.root)]
        return f"export it with `{_OPTIMUM} {shlex.join(words)}`, and convert {export}"


def _task(folder: Path) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        name = str(json.loads((folder / "config.json").read_bytes())["architectures"][0])
        return next((task for ending, task in _TASKS.items() if name.endswith(ending)), "TASK")
    return "TASK"


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    return path.name.lower().endswith(suffixes)


def _matches(path: Path, pattern: str) -> bool:
    pattern = Path(pattern).as_posix()
    return any(name == pattern or fnmatchcase(name, pattern) for name in (path.as_posix(), path.name))


@contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """A temporary folder, which becomes `destination` if all goes well."""
    with writing(destination):
        _require_free(destination)
        destination = Path(os.path.realpath(destination))
        check_folder(destination.parent)
    staging = temporary_name(destination.parent)
    try:
        with writing(destination):
            staging.mkdir()
        yield staging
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
