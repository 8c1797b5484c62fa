"""How far near ties move the original's own results, as the measure for a converted model that makes its own decisions.

From sm80 a GPU rounds the operands of an fp32 product to 11 bits (TF32), so the original flips its near ties too. Whether
a single tie flips is chance, so before a result is called worse, the original is also rounded to one and two bits less.
"""

import math
from dataclasses import replace
from functools import cache

import onnx_ir as ir

from ..errors import CannotRunError
from ..graph.builder import Builder
from ..graph.edit import Editor
from ..graph.nodes import FLOAT, is_tensor, op, walk
from ..ops import HEAVY
from ..runtime.traits import uses
from .runner import TrialRunner
from .verdict import Verdict

_WORSE = 1.5  # Two draws of the same noise differ by about this factor.
_FP32_BITS, _TF32_BITS, _BF16_BITS = 24, 11, 8


class Noise:
    def __init__(self, runner: TrialRunner) -> None:
        self._runner, self._errors = runner, cache(self._measure)

    def weigh(self, own: Verdict, pinned: Verdict, model: ir.Model) -> Verdict:
        """The verdict on a model that missed with its `own` decisions. `pinned` is that with the original's."""
        verdict = replace(pinned, measured_on=f"{pinned.measured_on} ({own.error:.1e} with its own)")
        # An infinite error is another number of results, which only the share of flipped decisions can judge.
        misses = {name: each for name, each in own.errors.items() if own.tolerance < each < math.inf}
        if pinned.status == "failed" or not (misses := {n: e for n, e in misses.items() if n not in pinned.chaotic}):
            return verdict
        finest = _BF16_BITS if uses(model, ir.DataType.BFLOAT16) else _TF32_BITS
        worse = misses
        for bits in (finest, finest - 1, finest - 2):
            name, noise = max(worse, key=worse.__getitem__), self._errors(bits)
            if not (worse := {each: error for each, error in worse.items() if error > _WORSE * noise.get(each, 0)}):
                text = f"a noise like the original's: {_compared(name, misses[name], noise[name], bits)}"
                return replace(verdict, holds_for=(*verdict.holds_for, text))
        name = max(worse, key=worse.__getitem__)
        return replace(own, why=_compared(name, misses[name], self._errors(finest).get(name, 0), finest))

    def _measure(self, bits: int) -> dict[str, float]:
        reference = self._runner.reference
        model = reference.original.clone()
        builder = Builder(Editor(model))
        for node in [node for node in walk(model.graph) if op(node) in HEAVY]:
            for index, value in enumerate(node.inputs[:2]):
                if is_tensor(value, FLOAT):  # Veltkamp's splitting, which keeps fp32's range.
                    add = builder.at(node).add
                    large = add("Mul", value, 2.0 ** (_FP32_BITS - bits) + 1)
                    node.replace_input_with(index, add("Sub", large, add("Sub", large, value)))
        try:
            findings = reference.judge(self._runner.run(model, reference.trials))
        except CannotRunError:  # That leaves a miss a miss.
            return {}
        return {name: each.error for name, each in findings.items()}


def _compared(name: str, error: float, noise: float, bits: int) -> str:
    moved = f"moves by {noise:.2g}" if noise < math.inf else "changes its shape"
    gpu = ", as a GPU does in fp32" if bits == _TF32_BITS else ""
    return (
        f"near ties that flip move {name!r} by {error:.2g}, and the original's {moved} "
        f"when its products round to {bits} bits{gpu}"
    )
