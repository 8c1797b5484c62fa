"""How far near ties move the original's own results, as the measure for a converted model that makes its own decisions.

From sm80 a GPU rounds the operands of an fp32 product to 11 bits (TF32), so the original flips its near ties too.
Whether one tie flips is chance, so before a result is called worse, the original is also given one and two bits less.
Where ties are so rare that one of those runs flips none, it gets several more draws.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import onnx_ir as ir

from ..errors import CannotRunError
from ..graph.builder import Builder
from ..graph.edit import Editor
from ..graph.nodes import FLOAT, MASKING, is_tensor, op, walk
from ..ops import HEAVY
from ..runtime.distance import relative_error
from ..runtime.traits import uses
from .compare import FLIPS
from .runner import TrialRunner, runnable
from .verdict import Verdict

_WORSE = 1.5  # Two draws of the same noise differ by about this factor.
_DRAWS = 16
_FP32_BITS, _TF32_BITS, _BF16_BITS = 24, 11, 8


class Noise:
    def __init__(self, runner: TrialRunner) -> None:
        self._runner, self._of_original = runner, cache(self._with_rounded_products)

    def weigh(self, own: Verdict, pinned: Verdict, model: ir.Model) -> Verdict:
        """The verdict on a model that missed with its `own` decisions. `pinned` is that with the original's."""
        verdict = replace(pinned, measured_on=f"{pinned.measured_on} ({own.error:.1e} with its own)")
        if pinned.status == "failed":
            return verdict
        # An infinite distance is another number of results, which only the share of flipped decisions can judge.
        distances = {name: each for name, each in self._distances(runnable(model)).items() if own.tolerance < each}
        misses = {name: each for name, each in distances.items() if each < math.inf and name not in pinned.chaotic}
        if not misses:
            return verdict
        finest, worse = _BF16_BITS if uses(model, ir.DataType.BFLOAT16) else _TF32_BITS, misses
        for bits, noise in self._noises(finest, misses, own.tolerance):
            name = max(worse, key=worse.__getitem__)
            if not (worse := {each: error for each, error in worse.items() if error > _WORSE * noise.get(each, 0)}):
                text = f"a noise like the original's: {_compared(name, misses[name], noise[name], bits)}"
                return replace(verdict, holds_for=(*verdict.holds_for, text))
        name = max(worse, key=worse.__getitem__)
        return replace(own, why=_compared(name, misses[name], self._of_original(finest, 0).get(name, 0), finest))

    def _noises(self, finest: int, names: Iterable[str], tolerance: float) -> Iterator[tuple[int, dict[str, float]]]:
        are_rare = False
        for bits in (finest, finest - 1, finest - 2):
            yield bits, (noise := self._of_original(bits, 0))
            are_rare |= any(noise.get(name, math.inf) <= tolerance for name in names)
        for draw in range(1, _DRAWS) if are_rare else ():
            yield bits, self._of_original(bits, draw)

    def _with_rounded_products(self, bits: int, draw: int) -> dict[str, float]:
        """Each draw rounds at another scale, and so makes other errors."""
        model, scale = self._runner.reference.original.clone(), 2 ** (draw / _DRAWS)
        builder = Builder(Editor(model))
        for node in [node for node in walk(model.graph) if op(node) in HEAVY]:
            for index, value in enumerate(node.inputs[:2]):
                if is_tensor(value, FLOAT):  # Veltkamp's splitting, which keeps fp32's range.
                    add = builder.at(node).add
                    scaled = add("Mul", value, scale)
                    large = add("Mul", scaled, 2.0 ** (_FP32_BITS - bits) + 1)
                    node.replace_input_with(index, add("Div", add("Sub", large, add("Sub", large, scaled)), scale))
        try:
            return self._distances(model)
        except CannotRunError:  # That leaves a miss a miss.
            return {}

    def _distances(self, model: ir.Model) -> dict[str, float]:
        """From the original, for each output over all trials. The worst trial or row would only show that one flips."""
        reference = self._runner.reference
        runs = list(zip(reference.expected, self._runner.run(model, reference.trials), strict=True))
        names = (name for name in reference.partitions if isinstance(reference.expected[0][name], np.ndarray))
        return {name: _distance([(wanted[name], found[name]) for wanted, found in runs]) for name in names}


def _distance(pairs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    if any(wanted.shape != found.shape for wanted, found in pairs):
        return math.inf
    expected, actual = (np.concatenate([each.ravel() for each in side]) for side in zip(*pairs, strict=True))
    if expected.dtype.kind != "f":
        return np.count_nonzero(expected != actual) / max(expected.size, 1) / FLIPS
    counted = np.isfinite(expected) & np.isfinite(actual) & (expected > MASKING) & (actual > MASKING)
    return relative_error(expected[counted], actual[counted])


def _compared(name: str, error: float, noise: float, bits: int) -> str:
    moved = f"moves by {noise:.2g}" if noise < math.inf else "changes its shape"
    gpu = ", as a GPU does in fp32" if bits == _TF32_BITS else ""
    return (
        f"near ties that flip move {name!r} by {error:.2g}, and the original's {moved} "
        f"when its products round to {bits} bits{gpu}"
    )
