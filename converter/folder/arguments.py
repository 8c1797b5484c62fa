"""The arguments for each model of a folder, whose models feed one another."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from itertools import tee
from pathlib import Path
from typing import Any

import onnx_ir as ir

from amp_lists import OpLists

from ..analysis.links import Ends
from ..api import convert_model, options_from
from ..errors import InputError
from ..files.load import load
from ..graph.metadata import DTYPE
from ..options import Options
from ..pipeline.plan_file import read_plan
from ..precision.selection import float_interface, mark_choices, named
from ..samples.feeder import Feeder
from ..samples.given import Data, Sample, read_samples
from ..samples.sizes import symbol
from ..spelling import printable, warn
from ..transforms.normalise import normalise


def in_one_form(arguments: Mapping[str, Any], require_check: bool) -> dict[str, Any]:
    """Those of `convert_model`, with no None, and with a list in place of a lone name or an iterator of names."""
    inspect.signature(convert_model).bind(None, **arguments)
    given = {name: each for name, each in arguments.items() if each is not None}
    for name, each in given.items():
        if isinstance(each, Iterator) and name != "data":
            given[name] = list(each)
        elif isinstance(each, str) and name in ("exclude", "excluded_sym_names", "include", "low_io"):
            given[name] = [each]
    given["exclude"] = [*given.get("exclude", ()), *given.pop("excluded_sym_names", ())]
    return {"check": True} | given if require_check else given


def options_of(arguments: Mapping[str, Any]) -> Options:
    """As far as the names of the outputs depend on them: the type and the target."""
    if "plan" in arguments:
        return read_plan(arguments["plan"]).options
    names = arguments.keys() & {"dtype", "target_dtype", "lists", "target"}
    return options_from(**{name: arguments[name] for name in names})


def arguments_by_model(paths: Sequence[Path], arguments: Mapping[str, Any]) -> dict[Path, dict[str, Any]]:
    """What names a node, an input or an axis goes to the models that have it."""
    if len(paths) == 1:
        return {paths[0]: dict(arguments)}
    if isinstance(arguments.get("data"), Iterator):
        arguments = {**arguments, "data": _Repeatable(arguments["data"])}
    ends = {path: Ends(model) for path in paths if not DTYPE.of(model := _read(path))}
    found = {path: dict(arguments) for path in paths}
    low = _low_values(ends, arguments)
    samples = _samples(ends, arguments["data"]) if "data" in arguments else {}
    is_checked = arguments.get("check", "data" in arguments or not arguments.get("lists_only"))
    patterns = (*arguments.get("exclude", ()), *arguments.get("include", ()))
    matched = {each: [path for path in ends if _matches(each, ends[path].model)] for each in patterns}
    for path, own in found.items():
        own.pop("data", None)
        if path not in ends:
            continue
        own["low_io"] = [str(value.name) for value in float_interface(ends[path].model) if value in low]
        if not ends[path].caches.values and any(each.caches.values for each in ends.values()):
            own.pop("cache", None)
        for flag in (each for each in ("shapes", "ranges") if each in own):
            unknown = own[flag].keys() - {name for each in ends.values() for name in _names(each.model)}
            own[flag] = {name: each for name, each in own[flag].items() if name in unknown | _names(ends[path].model)}
        for choice in ("exclude", "include"):
            own[choice] = [each for each in own.get(choice, ()) if path in matched[each] or not matched[each]]
        if path in samples:
            own["data"] = arguments["data"]
        elif is_checked:
            own["data"] = _feeder(path, ends, samples)
    return found


class _Repeatable:
    """A generator's samples, for each model in turn. It may be endless, and may refill its buffers."""

    def __init__(self, samples: Iterator[Any]) -> None:
        self._samples: Iterator[Any] = map(deepcopy, samples)

    def __iter__(self) -> Iterator[Any]:
        self._samples, copy = tee(self._samples)
        return copy


def _read(path: Path) -> ir.Model:
    model = load(path)
    try:
        normalise(model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return model


def _names(model: ir.Model) -> set[str | None]:
    return {name for value in model.graph.inputs for name in (value.name, *map(symbol, value.shape or ()))}


def _beside(path: Path, ends: Mapping[Path, Ends]) -> list[Path]:
    return [other for other in ends if other != path and other.parent == path.parent]


def _low_values(ends: Mapping[Path, Ends], arguments: Mapping[str, Any]) -> set[ir.Value]:
    """Those that the user names, and the other end of each."""
    floats = [value for each in ends.values() for value in float_interface(each.model)]
    low = {value for pattern in arguments.get("low_io", ()) for value in named(pattern, floats)}
    pairs = [pair for path in ends for other in _beside(path, ends) for pair in ends[path].twins(ends[other]).items()]
    if arguments.get("io_dtype") == "low":
        low.update(value for pair in pairs for value in pair)
    if arguments.get("cache", "keep") != "keep":
        low.update(value for each in ends.values() for value in each.caches.values)
    # A past that is 16-bit in one model is so in the next, and then that one's present must be too.
    fed_back = [(past, present) for each in ends.values() for past, present in each.caches.pasts.items() if present]
    while odd := [pair for pair in (*pairs, *(fed_back if pairs else ())) if len(low.intersection(pair)) == 1]:
        low.update(value for pair in odd for value in pair)
    return low


def _samples(ends: Mapping[Path, Ends], data: Data) -> dict[Path, list[Sample]]:
    """For each model whose inputs are all there."""
    found, refusals = {}, []
    for path, each in ends.items():
        try:
            found[path] = read_samples(data, each.model)
        except InputError as error:
            if _feeder(path, ends, {}) is None:
                refusals.append(f"{path.name} does not take the data: {error}")
    if refusals and not found:
        raise InputError(refusals[0])
    for refusal in refusals:
        warn(printable(f"{refusal}. It is checked on generated samples."))
    return found


def _matches(pattern: str, model: ir.Model) -> bool:
    try:
        mark_choices(model.clone(), Options(OpLists.preset(), include=(pattern,)))
    except InputError:
        return False
    return True


def _feeder(path: Path, ends: Mapping[Path, Ends], samples: Mapping[Path, list[Sample]]) -> Feeder | None:
    for other in _beside(path, ends):
        if links := {str(ours.name): str(theirs.name) for ours, theirs in ends[path].taken_from(ends[other]).items()}:
            rest = {each: ends[each] for each in ends if each != path}
            return Feeder(other.name, ends[other].model, links, samples.get(other), _feeder(other, rest, samples))
    return None
