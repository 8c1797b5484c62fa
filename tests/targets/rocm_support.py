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
        ran = (Counter(each["on_gpu"]) + Counter(each["cpu_float"]) for each in self)
        before, after = (each.total() - each["Shape"] - each["Reshape"] for each in ran)  # These launch nothing.
        return after - before - self._float_ends

    @property
    def extra_launches(self):
        """Likewise. The first 16-bit Gemm with a bias fills a vector of ones, once for the session."""
        fills = "Gemm" in self.converted["on_gpu"]
        return self.converted["launches"] - self.original["launches"] - self._float_ends - fills

    @property
    def _float_ends(self):
        graph = load(self.original["model"]).graph
        return sum(each.dtype == ir.DataType.FLOAT for each in (*graph.inputs, *graph.outputs))

    @property
    def moved_to_the_cpu(self):
        return Counter(self.converted["cpu_float"]) - Counter(self.original["cpu_float"])


def compared(*models):
    """Each of `models` is the paths of an original, its conversion and their inputs."""
    results = rocm_dry_run(*((path, feed) for *paths, feed in models for path in paths))
    return list(map(Pair, results[::2], results[1::2]))
