"""A repository of the Hugging Face Hub as a folder of models. Only what a conversion needs is fetched."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from ..errors import InputError, one_line
from ..spelling import listed, warn
from .folder import CONTAINERS, MODELS, WEIGHTS, Folder, has_suffix

_SCHEME = "hf://"
_ID = re.compile(r"(?P<owner>\w[\w-]*)/(?P<name>\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?", re.ASCII)
# A path that starts with one of these was more likely typed in the wrong place than meant for the Hub.
_USUAL_FOLDERS = "artifacts build checkpoints data dist exports models onnx out outputs results runs src tmp weights"
# The words by which publishers mark a file as quantised, 16-bit, or optimised by Optimum.
_VARIANT = re.compile(r"(?:fp|bf|float)16|fp8|half|quant[a-z]*|(?:q|q?u?int|bnb)\d(?:f16)?|o[1-4]")
_CONFIGS = (".codes", ".jinja", ".json", ".md", ".model", ".py", ".spm", ".tiktoken", ".txt", ".yaml", ".yml")
_TABLES = (*CONTAINERS, ".npy", ".npz")  # Such as voices. They may be many, and large.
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
        try:
            info = huggingface_hub.HfApi().model_info(repository.id, revision=repository.revision)
        except Exception as error:
            is_refusal = isinstance(error, huggingface_hub.errors.HfHubHTTPError) and error.response.status_code < 500
            if is_refusal or (snapshot := _snapshot(repository)) is None:
                raise
            return _cached(repository, snapshot, patterns)

    def download(path: Path, revision: str | None = info.sha) -> Path:
        with _explained(repository):  # By its commit, so that all the files are of one version.
            return Path(huggingface_hub.hf_hub_download(repository.id, path.as_posix(), revision=revision))

    names = (each.rfilename for each in info.siblings or ())
    files = sorted(Path(name) for name in names if "/." not in f"/{name}")
    remote = Folder(repository.id, Path(), files, is_on_hub=True)
    models = remote.models(patterns) if patterns else _originals(remote)
    fetched = {path: download(path) for path in (*models, *_configs(remote, models))}
    remote = replace(remote, root=fetched[models[0]].parents[len(models[0].parts) - 1])
    fetched |= {path: download(path) for path in sorted(_needed(remote, models) - fetched.keys())}
    download(models[0], repository.revision)  # So the cache learns the branch's commit, for use offline.
    others = (path for path in _beside(remote, models) if path not in fetched and not remote.is_weights(path))
    if tables := [path for path in others if has_suffix(path, _TABLES)]:
        warn(f"not fetched: {listed(tables)}; if your program reads them, get them with `hf download {repository.id}`")
    return replace(remote, files=sorted(fetched))


def _snapshot(repository: Repository) -> Path | None:
    """The folder in the cache that holds what has been fetched of this revision."""
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError):
        return Path(
            snapshot_download(repository.id, revision=repository.revision, ignore_patterns="*", local_files_only=True)
        )
    return None


def _cached(repository: Repository, snapshot: Path, patterns: Sequence[str]) -> Folder:
    """The files that `fetch` would choose, of those in the cache. Another program may have fetched only a few."""
    cached = replace(Folder.read(snapshot), name=repository.id, is_on_hub=True)
    layers = {
        folder for folder, kind in cached.modules().items() if not kind.endswith("Normalize")
    }  # That has no file.
    absent = listed(sorted(layers - {path.parent for path in cached.files}))
    if absent or not any(has_suffix(path, MODELS) for path in cached.files):
        raise InputError(
            f"the Hub is out of reach, and the cache lacks {absent or 'the ONNX files'} of {repository.id}; "
            "convert it once with a connection, and with HF_HUB_OFFLINE unset"
        )
    warn(f"the Hub is out of reach, so only the files of {repository.id} that are in the cache are used")
    models = cached.models(patterns) if patterns else _originals(cached)
    return replace(cached, files=sorted({*models, *_configs(cached, models), *_needed(cached, models)}))


def _needed(folder: Folder, models: Sequence[Path]) -> set[Path]:
    """Only the models and the configs say which other files they need."""
    return {*folder.module_files(), *(path for model in models for path in folder.data_files(model))}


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


def _beside(remote: Folder, models: Sequence[Path]) -> list[Path]:
    """All files but those in the folders of other models. A repository may have hundreds of these."""
    ours = {folder for path in models for folder in path.parents}
    theirs = {path.parent for path in remote.models()} - ours
    return [path for path in remote.files if theirs.isdisjoint(path.parents)]


def _configs(remote: Folder, models: Sequence[Path]) -> list[Path]:
    files = (path for path in _beside(remote, models) if not remote.is_weights(path))
    return [path for path in files if has_suffix(path, _CONFIGS) or path.name.upper().startswith(_LICENCES)]


@contextmanager
def _explained(repository: Repository) -> Iterator[None]:
    from huggingface_hub import errors

    name, log_in = repository.id, "log in with `hf auth login`"
    try:
        yield
    except InputError:
        raise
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
