"""Building an engine with TensorRT-RTX, which needs no GPU for that. The engine is never run, and is thrown away."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..errors import CannotRunError, one_line

_MODULES = ("tensorrt_rtx_libs", "tensorrt_rtx_bindings")  # The first loads the libraries that the second links to.
_LONGEST_MESSAGE = 300
_MOST_SIZES = 64  # TensorRT takes no larger input as a shape.


@dataclass(frozen=True)
class Profile:
    """The sizes of one sample, from which the builder's optimisation profile is made."""

    shapes: Mapping[str, tuple[int, ...]]
    contents: Mapping[str, list[int]]
    """Of the small inputs, any of which may decide a shape."""

    @classmethod
    def of(cls, sample: Mapping[str, Any]) -> "Profile":
        arrays = {name: each for name, each in sample.items() if isinstance(each, np.ndarray | np.generic)}
        small = {name: each for name, each in arrays.items() if each.size <= _MOST_SIZES and each.dtype.kind in "biu"}
        contents = {name: [int(number) for number in each.flat] for name, each in small.items()}
        return cls({name: each.shape for name, each in arrays.items()}, contents)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


@dataclass(frozen=True)
class Build:
    refusal: str = ""
    """In the builder's words. Empty if an engine came out."""
    op: str = ""
    """With `node`, where the parser stopped."""
    node: str = ""
    quoted: tuple[str, ...] = ()
    """If the builder proper refused: each word of its message, among which are names from the model."""
    activation_bytes: int | None = None
    weight_bytes: int | None = None


def is_installed() -> bool:
    return all(map(find_spec, _MODULES))


def import_builder() -> Any:
    try:
        return [import_module(name) for name in _MODULES][-1]
    except (ImportError, OSError) as error:
        remedy = "install amp-convert with its extra [tensorrt] again"
        raise CannotRunError(f"TensorRT-RTX cannot be imported ({one_line(error)}): {remedy}") from error


def build_engine(path: str, sizes: Profile) -> Build:
    """Some models crash the builder, so call this in a process of its own."""
    trt = import_builder()
    errors: list[str] = []
    totals: dict[str, int] = {}

    class Log(trt.ILogger):  # type: ignore[name-defined]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)
            elif total := re.match(r"Total (Activation|Weights) Memory: (\d+)", message):
                totals[total[1]] = int(total[2])

    builder = trt.Builder(log := Log())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(path):
        if not parser.num_errors:
            return Build(_brief(errors))
        error = parser.get_error(0)
        # It quotes the assertion that failed, which for an op that it lacks is a bare `false`.
        why = "it has no such op" if error.desc() == "false" else error.desc().rpartition(' && "')[2].rstrip('"')
        return Build(_brief([why]), error.node_operator(), error.node_name())
    profile, config = builder.create_optimization_profile(), builder.create_builder_config()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            if tensor.name not in sizes.contents:
                return Build(f"input {tensor.name!r} decides a shape, and the samples give no integers for it")
            profile.set_shape_input(tensor.name, *[sizes.contents[tensor.name]] * 3)
        elif -1 in tensor.shape:
            if tensor.name not in sizes.shapes:
                return Build(f"the samples give no size for input {tensor.name!r}")
            profile.set_shape(tensor.name, *[sizes.shapes[tensor.name]] * 3)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        return Build(_brief(errors), quoted=tuple(re.findall(r"[\w/.:]*[\w/]", " ".join(errors))))
    return Build(activation_bytes=totals.get("Activation"), weight_bytes=totals.get("Weights"))


def _brief(messages: list[str]) -> str:
    text = " ".join(" ".join(messages).split()).rstrip(".") or "it gives no reason"
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
