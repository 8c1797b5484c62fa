"""The layout that transformers.js loads: `onnx/model_fp16.onnx`, with any data file in `onnx/model_fp16.onnx_data`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import onnx

from ..errors import InputError, one_line
from ..files.ownership import locations
from ..files.protos import scopes, tensors
from ..spelling import listed

_FOLDER, _SETTINGS, _DATA_FILES = "onnx", "transformers.js_config", "use_external_data_format"


def places(models: Sequence[Path], dtype: str) -> dict[Path, Path]:
    """Where each model's result goes."""
    found = {path: _place(path, dtype) for path in models}
    for place in found.values():
        if len(rivals := [path for path in models if found[path] == place]) > 1:
            raise InputError(f"{listed(rivals)} would each become {place.as_posix()}; give --only one of them")
    return found


def _place(model: Path, dtype: str) -> Path:
    folder = model.parent if model.parent.name == _FOLDER else model.parent / _FOLDER
    if quantised := re.fullmatch(r"(.*_q\d)(f16)?", model.stem):
        return folder / f"{quantised[1]}{dtype.replace('fp', 'f')}.onnx"
    return folder / f"{re.sub('_(fp32|fp16|bf16)$', '', model.stem)}_{dtype}.onnx"


def declare_data_file(model: Path) -> None:
    """A browser cannot look for a data file. It must have a fixed name, and config.json must say if there is one."""
    names = locations(model)  # At most one.
    for name in names:
        _rename_data_file(model, name)
    path = model.parent.parent / "config.json"
    if not path.is_file():
        return
    try:
        config = json.loads(path.read_bytes())
        settings = config.setdefault(_SETTINGS, {})
        counts = settings.get(_DATA_FILES) or {}
    except (ValueError, AttributeError) as error:
        raise InputError(f"config.json is no model's config ({one_line(error):.200}); correct it") from error
    if names or counts:
        if not isinstance(counts, dict):  # One number for all the models.
            counts = {each.name: counts for each in sorted(model.parent.glob("*.onnx"))}
        settings[_DATA_FILES] = counts | {model.name: len(names)}
        path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _rename_data_file(model: Path, name: str) -> None:
    data = model.with_name(f"{model.name}_data")
    if data.exists():
        raise InputError(f"{data.name} is needed for {model.name}, but another model reads it; move that model away")
    proto = onnx.load(model, load_external_data=False)
    for entry in (each for scope in scopes(proto) for tensor in tensors(scope) for each in tensor.external_data):
        if entry.key == "location":
            entry.value = data.name
    model.with_name(name).rename(data)
    model.write_bytes(proto.SerializeToString())
