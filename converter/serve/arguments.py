"""Checking what a Session is given."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from ..errors import InputError


def is_count(number: Any) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool) and int(number) >= 0


def provider_options_of(given: Any, cuda_graphs: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise InputError(f'provider_options is a {type(given).__name__}: give a dict, such as {{"device_id": 1}}')
    if cuda_graphs is not None and not is_count(cuda_graphs):
        raise InputError(f"cuda_graphs is {cuda_graphs!r}: give a whole number of graphs, or 0 for none")
    if "enable_cuda_graph" in (options := dict(given or {})):
        raise InputError("Session captures CUDA graphs itself: set cuda_graphs to their number, or 0 for none")
    return options


def device_id(options: Mapping[str, Any]) -> int:
    if not (text := str(options.get("device_id", 0))).isdecimal():
        raise InputError(f"device_id is {text!r}: give the number of a GPU, such as 0")
    return int(text)
