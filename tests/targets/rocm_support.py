"""A conversion for ROCm beside its original, in the dry run of that provider."""

from collections import Counter
from typing import NamedTuple

import onnx_ir as ir

from amp_convert.files.load import load
from helpers import rocm_dry_run


class Pair(NamedTuple):
    original: dict
    converted: dict

    @property
    def extra_nodes(self):
        """How many more nodes the conversion ran, past one Cast for each float input and output."""
        graph = load(self.original["model"]).graph
        floats = sum(each.dtype == ir.DataType.FLOAT for each in (*graph.inputs, *graph.outputs))
        ran = (Counter(each["on_gpu"]) + Counter(each["cpu_float"]) for each in self)
        before, after = (each.total() - each["Shape"] - each["Reshape"] for each in ran)  # These launch nothing.
        return after - before - floats

    @property
    def moved_to_the_cpu(self):
        return Counter(self.converted["cpu_float"]) - Counter(self.original["cpu_float"])


def compared(*models):
    """Each of `models` is the paths of an original, its conversion and their inputs."""
    results = rocm_dry_run(*((path, feed) for *paths, feed in models for path in paths))
    return list(map(Pair, results[::2], results[1::2]))
