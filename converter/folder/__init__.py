"""`convert_folder`: from a folder or a Hub repository to a converted folder."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..api import Names
from ..conversion import AnyPath
from ..errors import AmpConvertError, InputError
from ..files.atomic import writing
from ..files.folder import Folder, staged_folder
from ..files.hub import fetch, repository_of
from ..files.load import load
from ..spelling import entry_point, for_python, listed, warn
from ..targets import TARGETS
from . import transformers_js
from .arguments import arguments_by_model, in_one_form, options_of
from .variants import is_variant
from .writer import Writer


def convert_folder(
    source: AnyPath,
    destination: AnyPath | None = None,
    *,
    only: Names = (),
    report: AnyPath | Iterable[AnyPath] = (),
    save_plan: AnyPath | None = None,
    force: bool = False,
    require_check: bool = False,
    **arguments: Any,
) -> list[dict[str, Any]]:
    """Convert the models of a folder and copy its other files, into a folder that appears whole or not at all.

    Args:
        source: A folder, or a string with the id of a model on the Hugging Face Hub: `OWNER/NAME[@REVISION]`.
        destination: A new or empty folder. By default NAME_fp16: beside the source, or here for a Hub id.
        only: Names or globs of the model files to convert. By default, those that are not quantised or 16-bit.
        report: The path of an .html or .json report, or several. For one model only, as are `plan` and `save_plan`.
        save_plan: The path to write the plan to.
        force: Write a model that misses the tolerance, or that no sample could judge.
        require_check: Write the folder only if every model's status is `passed`.
        arguments: Those of `convert_model`. What names a node, an input or an axis goes to the models that have it.

    Returns:
        For each model, its `Conversion.summary()` with its `model` and `output` paths.

    Raises:
        InputError: The source, the destination, the data or an argument cannot be used.
        ToleranceError: A model fails its check.
    """
    reports = [report] if isinstance(report, str | os.PathLike) else list(report)
    patterns = [only] if isinstance(only, str) else list(only)
    with entry_point(source, destination, reports, save_plan, arguments.get("data")) as users_text:
        arguments = in_one_form(arguments, require_check)
        options, repository = options_of(arguments), repository_of(source)
        if repository is None and not os.path.isdir(source):
            raise InputError(f"{os.fspath(source)} is no folder; give a folder or a Hub id, or a file to convert_model")
        beside = os.path.abspath(repository.name if repository else source)
        destination = Path(destination or os.path.relpath(f"{beside}_{options.dtype}"))
        writer = Writer(destination, reports, save_plan, force, require_check)
        with staged_folder(destination) as staging:
            folder = fetch(repository, patterns) if repository else Folder.read(Path(source))
            models = _chosen(folder, patterns)
            if len(models) > 1 and (writer.extras or "plan" in arguments):
                raise InputError(f"a plan or a report is for one model; give --only one of {listed(models)}")
            writer.protect([folder.root / path for path in folder.files], arguments)
            is_for_web = TARGETS[options.target].for_transformers_js
            places = transformers_js.places(models, options.dtype) if is_for_web else {path: path for path in models}
            by_model = arguments_by_model([folder.root / path for path in models], arguments)
            with writing(destination):
                _copy_companions(folder, places, staging)
            summaries = []
            for path, place in places.items():
                name, model = str(folder.name / path), folder.root / path
                try:
                    summaries.append(writer.convert(name, model, staging / place, destination / place, by_model[model]))
                except AmpConvertError as error:
                    if str(model) not in str(error):
                        error.args = (f"{name}: {error}",)
                    raise
                if is_for_web:
                    with writing(destination):
                        transformers_js.declare_data_file(staging / place)
    return for_python(summaries, users_text)


def _chosen(folder: Folder, patterns: Sequence[str]) -> list[Path]:
    """Each is loaded, so that a bad model is found before any time is spent on the others."""
    models = folder.models(patterns)
    variants = [path for path in models if is_variant(load(folder.root / path))]
    if patterns or len(variants) in (0, len(models)):
        return models
    warn(f"left alone, as quantised or 16-bit already: {listed(variants)}; to choose the models, give --only")
    return [path for path in models if path not in variants]


def _copy_companions(folder: Folder, places: Mapping[Path, Path], staging: Path) -> None:
    replaced = [path for path in folder.models() if path in places.values() and path not in places]
    if replaced:
        warn(f"in the new folder, a converted model takes the place of {listed(replaced)}")
    copied = folder.companions(list(places), replaced)
    for path in (*copied, *places.values()):
        (staging / path).parent.mkdir(parents=True, exist_ok=True)
    for path in copied:
        shutil.copyfile(folder.root / path, staging / path)
