"""Whether values fit the 16-bit type's range: constants by their contents, and other tensors by the samples."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from ..analysis.flow import upstream
from ..graph.edit import in_chunks
from ..graph.nodes import FLOAT, attribute, is_tensor, op, operand, operand_orders, operands, readers, walk
from ..ops import DEQUANTISERS, LAYERS, NORMS
from ..ops.layers import GATHER_BLOCKS
from .plan import Ranges

# Up to this size a constant is taken to be written by hand, so that each of its entries matters.
_FEW = 16
# Samples understate real ranges.
_HEADROOM = 2
_STEEP = ("Div", "Log", "LpNormalization", "Pow", "Reciprocal", "Sign", "Sqrt")
_REAL_EPSILON = 1e-7  # A norm then magnifies the rounding of a subnormal number to 1e-4 at most.


class _Summary(NamedTuple):
    peak: float
    rms: float
    least: float


class ConstantFit:
    """Reads each constant once, however often the model is planned."""

    def __init__(self, dtype: ir.DataType) -> None:
        self.limits = ml_dtypes.finfo(dtype.numpy())
        self._summaries: dict[int, tuple[ir.TensorProtocol, _Summary]] = {}
        self._exponents: dict[int, tuple[ir.TensorProtocol, tuple[np.ndarray, ...] | None]] = {}

    def summary(self, tensor: ir.TensorProtocol) -> _Summary:
        if id(tensor) not in self._summaries:
            self._summaries[id(tensor)] = tensor, _summarise(tensor.numpy().reshape(-1))
        return self._summaries[id(tensor)][1]

    def exponents(self, tensor: ir.TensorProtocol) -> tuple[np.ndarray, ...] | None:
        """The powers of two to divide it by, so that each row and column keeps its digits. None if no scaling does.

        Each array runs along one axis, and broadcasts against the tensor. Most weights need none.
        """
        if id(tensor) not in self._exponents:
            self._exponents[id(tensor)] = tensor, _exponents(tensor.numpy(), self.limits)
        return self._exponents[id(tensor)][1]

    def misfit(self, tensor: ir.TensorProtocol, reader: ir.Node | None = None, factor: float = 1.0) -> str | None:
        """Why `factor` times the tensor does not fit, or None if it does."""
        peak, rms, least = (factor * number for number in self.summary(tensor))
        if peak > float(self.limits.max):
            return "too large"
        if op(reader) == "Add" and tensor.size == 1:  # A bias may round to nothing. An epsilon has its own rule.
            return None
        # Rounding among the subnormals is absolute. From here down it costs the tensor more than half a percent.
        if 0 < rms < 64 * float(self.limits.smallest_subnormal):
            return "too small"
        # One negligible weight among thousands is harmless, but not as a divisor, as one of a few factors, or as the
        # scale of a row that is picked alone.
        is_few = op(reader) in ("Mul", "Max", "Clip") and tensor.size <= _FEW
        each_matters = op(reader) == "Div" or is_few or _dequantises_table(reader)
        return "too small" if each_matters and least < 64 * float(self.limits.smallest_subnormal) else None


def _dequantises_table(node: ir.Node | None) -> bool:
    if node is not None and op(node) in DEQUANTISERS:
        return "Gather" in map(op, readers(node.outputs[0]))
    return op(node) == GATHER_BLOCKS


def _summarise(contents: np.ndarray) -> _Summary:
    """Of the finite, non-zero entries: infinities and zeros are exact in any type."""

    def part(chunk: slice) -> tuple[float, float, float, int]:
        sizes = np.abs(contents[chunk])
        top, bottom = sizes.max(), sizes.min()
        if not (np.isfinite(top) and bottom > 0):
            sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
            top, bottom = sizes.max(initial=0), sizes.min(initial=np.inf)
        with np.errstate(under="ignore"):
            sizes /= top or 1  # The squares of tiny weights would vanish.
            return float(top), float(bottom), float(np.einsum("i,i", sizes, sizes)) * float(top) ** 2, sizes.size

    tops, bottoms, squares, counts = zip((0.0, np.inf, 0.0, 0), *in_chunks(part, contents.size), strict=True)
    return _Summary(max(tops), (sum(squares) / max(sum(counts), 1)) ** 0.5, min(bottoms))


def _exponents(contents: np.ndarray, limits: ml_dtypes.finfo) -> tuple[np.ndarray, ...] | None:
    sizes, largest, least = np.abs(contents), float(limits.max), float(limits.smallest_normal)
    if not np.isfinite(peak := sizes.max()):
        peak = np.nan_to_num(sizes, copy=False, posinf=0).max()
    if peak >= 2.0**127:  # It might be rounded up to infinity.
        return None
    found = []
    # Channels lie along these axes, in the weights of any op.
    for axis in dict.fromkeys((0, min(1, sizes.ndim - 1), sizes.ndim - 1)):
        others = tuple(each for each in range(sizes.ndim) if each != axis)
        peaks = sizes.max(others) if others else np.array([peak])
        if peak > largest or ((peaks > 0) & (peaks < least)).any():
            # To between 2^13 and 2^14, by a factor that is a normal float32.
            powers = np.maximum(np.frexp(peaks)[1] - 14, -126)
            found.append(powers.reshape(-1, *[1] * (sizes.ndim - axis - 1)))
            np.ldexp(sizes, -found[-1], out=sizes)
    # Scaling an outlier down must not take its neighbours' digits.
    if peak > largest and ((sizes > 0) & (sizes < least)).any():
        return None
    return tuple(found)


def out_of_range(
    model: ir.Model, ranges: Ranges, dtype: ir.DataType, masks: Container[ir.Value]
) -> Iterator[tuple[ir.Node, str]]:
    """A tensor that leaves the type's range stays fp32, with the nodes at both its ends."""
    limits = ml_dtypes.finfo(dtype.numpy())
    for value in (*model.graph.inputs, *(value for node in walk(model.graph) for value in node.outputs)):
        if value.name not in ranges or not is_tensor(value, FLOAT) or value in masks:
            continue
        peak = ranges[str(value.name)].peak
        if peak * _HEADROOM > float(limits.max):
            trouble = (
                "grows too large with the sizes" if ranges[str(value.name)].is_grown else "is too large on the samples"
            )
        elif 0 < peak < float(limits.smallest_normal):
            trouble = "is too small on the samples"
        else:
            continue
        if (producer := value.producer()) is not None:
            yield producer, f"its result {trouble}"
        for reader in readers(value):
            yield reader, f"its input {trouble}"


def negligible_biases(model: ir.Model) -> set[tuple[ir.Node, str | None]]:
    """The biases that may round to nothing, by reader and name. Training leaves one near 0 if it has no effect.

    A row of zeros comes out as the bias alone. So one counts if it may reach a norm with no real epsilon, or a divisor.
    """

    def magnifies(node: ir.Node) -> bool:
        return attribute(node, "epsilon", 1e-5) < _REAL_EPSILON if op(node) in NORMS else op(node) in _STEEP

    def passes_on(node: ir.Node) -> bool:
        return op(node) not in (*NORMS, "Sigmoid", "Softmax")

    def biases(node: ir.Node) -> list[ir.Value | None]:
        if op(node) == "Add":
            return [bias for data, bias in operand_orders(node) if op(data.producer()) in LAYERS]
        return [operand(node, 2)] if op(node) in (*LAYERS, *NORMS) else []

    nodes = list(walk(model.graph))
    ends = {operands(node)[op(node) == "Div"] for node in nodes if magnifies(node)}
    ends.update(value for node in upstream(list(ends), passes_on) for value in operands(node))
    return {(node, bias.name) for node in nodes if ends.isdisjoint(node.outputs) for bias in biases(node) if bias}
