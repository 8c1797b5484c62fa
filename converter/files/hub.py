"""A repository of the Hugging Face Hub as a folder of models. Only what a conversion needs is fetched."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from ..errors import InputError, one_line
from ..spelling import warn
from .folder import MODELS, WEIGHTS, Folder, has_suffix, listed

_SCHEME = "hf://"
_ID = re.compile(r"(?P<owner>\w[\w-]*)/(?P<name>\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)
# A path that starts with one of these was more likely typed in the wrong place than meant for the Hub.
_USUAL_FOLDERS = "artifacts build checkpoints data dist exports models onnx out outputs results runs src tmp weights"
# The words by which publishers mark a file as quantised, 16-bit, or optimised by Optimum.
_VARIANT = re.compile(r"(?:fp|bf|float)16|fp8|half|quant[a-z]*|(?:q|q?u?int|bnb)\d(?:f16)?|o[1-4]")
_CONFIGS = (".jinja", ".json", ".md", ".model", ".py", ".spm", ".tiktoken", ".txt", ".yaml", ".yml")
_LICENCES = ("LICENCE", "LICENSE", "NOTICE")


@dataclass(frozen=True)
class Repository:
    owner: str
    name: str
    revision: str | None

    @property
    def id(self) -> str:
        return f"{self.owner}/{self.name}"


def repository_of(source: str | os.PathLike[str]) -> Repository | None:
    """None for a path. What could be a mistyped path is never taken for an id, since that would send it to the Hub."""
    if not isinstance(source, str):
        return None
    match = _ID.fullmatch(source.removeprefix(_SCHEME))
    if source.startswith(_SCHEME):
        if match is None:
            raise InputError(f"{source} is no Hub id; write {_SCHEME}OWNER/NAME, and choose its files with --only")
    elif match is None or os.path.lexists(source) or has_suffix(Path(source), (*MODELS, *WEIGHTS)):
        return None
    elif _is_like_a_folder(match["owner"]):
        raise InputError(f"{source}: no such file or folder; check the path, or write {_SCHEME}{source} for the Hub")
    return Repository(**match.groupdict())


def _is_like_a_folder(name: str) -> bool:
    folders = _USUAL_FOLDERS.split()
    with suppress(OSError):
        folders += [each.casefold() for each in os.listdir() if os.path.isdir(each)]
    return bool(get_close_matches(name.casefold(), folders, cutoff=0.8))


def fetch(repository: Repository, patterns: Sequence[str]) -> Folder:
    """The models that match, or else the fp32 ones, with their data files and configs, in huggingface_hub's cache."""
    try:
        import huggingface_hub
    except ImportError as error:
        raise InputError(
            f"{repository.id} is no file or folder here; to fetch it from the Hub, run `pip install 'amp-convert[hub]'`"
        ) from error

    with _explained(repository):
        info = huggingface_hub.HfApi().model_info(repository.id, revision=repository.revision)

    def download(path: Path) -> Path:
        with _explained(repository):  # By its commit, so that all the files are of one version.
            return Path(huggingface_hub.hf_hub_download(repository.id, path.as_posix(), revision=info.sha))

    names = (each.rfilename for each in info.siblings or ())
    files = sorted(Path(name) for name in names if "/." not in f"/{name}")
    remote = Folder(repository.id, Path(), files, is_on_hub=True)
    models = remote.models(patterns) if patterns else _originals(remote)
    fetched = {path: download(path) for path in (*models, *_configs(remote, models))}
    remote = replace(remote, root=fetched[models[0]].parents[len(models[0].parts) - 1])
    # Only the models and the configs say which other files they need.
    needed = {*remote.module_files(), *(path for model in models for path in remote.data_files(model))}
    fetched |= {path: download(path) for path in sorted(needed - fetched.keys())}
    return replace(remote, files=sorted(fetched))


def _originals(remote: Folder) -> list[Path]:
    """Until a file is fetched, only its name says what it holds."""
    models = remote.models()
    variants = [path for path in models if any(map(_VARIANT.fullmatch, re.split(r"[\W_]", path.as_posix().lower())))]
    originals = [path for path in models if path not in variants]
    if not originals:
        raise InputError(f"{remote.name} has no fp32 model; give --only those to convert, of {listed(models)}")
    if lone := [path for path in variants if not path.stem.startswith(tuple(each.stem for each in originals))]:
        warn(f"{listed(lone)} has no fp32 form in {remote.name}, and was not fetched; to convert it, give --only")
    return originals


def _configs(remote: Folder, models: Sequence[Path]) -> list[Path]:
    """Small files, but for those in the folders of other models. A repository may have hundreds of these."""
    ours = {folder for path in models for folder in path.parents}
    theirs = {path.parent for path in remote.models()} - ours
    small = (path for path in remote.files if has_suffix(path, _CONFIGS) or path.name.upper().startswith(_LICENCES))
    return [path for path in small if not has_suffix(path, WEIGHTS) and theirs.isdisjoint(path.parents)]


@contextmanager
def _explained(repository: Repository) -> Iterator[None]:
    from huggingface_hub import errors

    name, log_in = repository.id, "log in with `hf auth login`"
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated; accept its terms on the Hub, and {log_in}") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{name} is no file or folder here, and no model on the Hub; check the name, or {log_in} if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no revision {repository.revision!r}; give a branch, a tag or a commit") from error
    except Exception as error:  # The HTTP client, the storage client and the disk each have errors of their own.
        raise InputError(
            f"{name} is no file or folder here, and fetching it from the Hub failed ({one_line(error):.200}); "
            "check the name and the connection, or give a folder that holds the model"
        ) from error
