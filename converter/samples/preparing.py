"""What sentences, pictures and sound share: the configs beside a model, and making whole samples of prepared rows."""

import importlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ..analysis.decoder import decoder_of
from ..analysis.roles import roles_of
from ..errors import AmpConvertError, InputError, one_line
from ..files.load import source_of
from ..graph.nodes import rank
from ..runtime.cpu import Feed
from ..spelling import listed, warn
from .feeder import as_first_step
from .generate import Generator
from .sample import Item
from .sizes import SIZES, fixed_size

Config = dict[str, Any]

PROCESSORS = ("preprocessor_config.json", "processor_config.json")


def library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:
        raise InputError(
            f"reading {extra} needs {name.partition('.')[0]}; run: pip install 'amp-convert[{extra}]'"
        ) from error


def find_config(model: ir.Model, *names: str) -> Path | None:
    """In the model's folder, or the one above."""
    folders = [folder for file in source_of(model).files[:1] for folder in Path(os.path.abspath(file)).parents[:2]]
    return next((folder / name for folder in folders for name in names if os.path.isfile(folder / name)), None)


def require_config(model: ir.Model, *names: str) -> Path:
    if (path := find_config(model, *names)) is not None:
        return path
    if files := source_of(model).files:
        raise InputError(f"there is no {names[0]} in {files[0].parent} or the folder above; copy the model's own there")
    raise InputError(f"a model in memory has no {names[0]} to prepare the data with; give the model's path")


def read_config(path: Path) -> Config:
    """A setting that is null is left out. A file that is not there has none."""
    with following(path):
        contents = json.loads(path.read_bytes()) if path.exists() else {}
        return {name: value for name, value in contents.items() if value is not None}


def preprocessor(model: ir.Model, part: str) -> tuple[Path, Config]:
    """Since version 5, transformers may save it as a `part` of the processor's config."""
    path = require_config(model, *PROCESSORS)
    config = read_config(path)
    with following(path):
        return path, {name: value for name, value in config.get(part, config).items() if value is not None}


@contextmanager
def following(config: Path) -> Iterator[None]:
    """Blames the config for what goes wrong while its settings are applied."""
    try:
        yield
    except AmpConvertError:
        raise
    except Exception as error:  # A setting may be of any type, and tokenizers raises plain Exceptions.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise InputError(f"{config} cannot be followed ({cause:.200}); restore it, or give arrays as .npz") from error


def input_for(model: ir.Model, name: str, kind: str) -> ir.Value | None:
    """The input with the name that transformers gives it, or else one that the graph shows to be of this kind."""
    roles = roles_of(model)
    of_kind = [value for value, role in roles.items() if role.kind == kind and rank(value)]
    named = (value for value in roles if value.name == name)
    return next(named, max(of_kind, key=lambda value: roles[value].rows, default=None))


def batches(rows: Sequence[Item], value: ir.Value, axes: int, fit: Callable[[list[Item]], bool]) -> list[list[Item]]:
    """Rows of so many `axes`, in order. If the input takes any number of them, a batch grows while they `fit`."""
    fixed = 1 if rank(value) == axes else fixed_size(value, 0)
    groups: list[list[Item]] = []
    for row in rows:
        if groups and (len(groups[-1]) < fixed if fixed else fit([*groups[-1], row])):
            groups[-1].append(row)
        else:
            groups.append([row])
    return groups


def stacked(rows: Sequence[Any], value: ir.Value) -> np.ndarray:
    """A batch of a fixed size is filled up with repeats."""
    batch = np.stack(rows)
    if rank(value) == batch.ndim - 1:
        return batch[0]
    return batch.take(range(fixed_size(value, 0) or len(rows)), 0, mode="wrap")


def completed(feeds: Sequence[Feed], model: ir.Model, *, is_quiet: bool = False) -> list[Feed]:
    """With generated values for the other inputs, such as a setting. Another model's results cannot be made up."""
    roles = roles_of(model)
    decoder = decoder_of(model, roles)
    if decoder is not None:
        feeds = [as_first_step(feed, decoder) for feed in feeds]
    rest = [value for value in roles if value.name not in feeds[0]]
    for value in rest:
        if roles[value].kind == "cache" or (roles[value].kind == "other" and (rank(value) or 0) > 2):
            raise InputError(
                f"the model also takes {value.name!r}, which another model makes; "
                "convert their folder, or give arrays as .npz"
            )
    made_up = [str(value.name) for value in rest if roles[value].kind != "mask"]
    if made_up and not is_quiet:
        warn(f"the data has nothing for {listed(made_up)}, so values are generated; to give them, use .npz files")
    return [_generated(feed, model, number) | feed if rest else feed for number, feed in enumerate(feeds)]


def _generated(feed: Mapping[str, np.ndarray], model: ir.Model, number: int) -> Feed:
    first = next(iter(feed.values()))
    sizes = SIZES[0][0]._replace(batch=len(first) if first.ndim > 1 else 1, pixels=224)
    generator = Generator(roles_of(model), {name: each.shape for name, each in feed.items()}, {}, is_bland=True)
    return generator.samples(sizes, number, count=1)[0]
