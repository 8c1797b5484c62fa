"""The field's own measures, beside the error: the least cosine of embeddings, and how often the top class is kept.

They inform, and decide nothing: the top class flips at a near tie in any precision.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from ..analysis.roles import roles_of
from ..analysis.shapes import shapes_of
from ..graph.nodes import FLOAT, attribute, is_tensor, op, operands, rank, weight
from ..ops import MOVEMENT
from .compare import real_rows

_NARROWEST, _WIDEST = 8, 1 << 14  # Of an embedding.
_MANY_TOKENS = 1000
_LINEAR = ("Conv", "Gemm", "MatMul", "com.microsoft.FusedMatMul", "com.microsoft.MatMulNBits")


class Measure(NamedTuple):
    name: str
    axis: int | None = -1
    """Along which the classes or the features lie. None if the output is the top class itself."""


def measure_of(output: ir.Value) -> Measure | None:
    """By the op that makes it. The name only tells a linear layer that projects from one that classifies."""
    maker, name, axes = _maker(output), str(output.name).lower(), rank(output)
    if op(maker) == "ArgMax":
        return Measure("top1", None)
    if maker is None or output.dtype is None or not output.dtype.is_floating_point():
        return None
    if op(maker) in ("LogSoftmax", "Softmax"):
        if maker is output.producer():
            return Measure("top1", attribute(maker, "axis", -1))
        return None if axes == 4 else Measure("top1")
    if "logit" in name:
        return Measure("top1", 1 if axes == 4 else -1)
    # Maps, signals, and rows that are put together from boxes and scores are neither.
    if (axes or 0) > 3 or op(maker) == "Sigmoid" or (axes == 3 and op(maker) in ("Concat", "Conv", "ConvTranspose")):
        return None
    is_scores = op(maker) in _LINEAR and not re.search("embed|feature|hidden|pool|state", name)
    return Measure("top1" if is_scores else "cosine")


def is_over_tokens(output: ir.Value, model: ir.Model) -> bool:
    """Whether it holds a language model's logits: a layer may give very many, or one for each row of an ids' table."""
    tables = [role.rows for role in roles_of(model).values() if role.kind == "ids"]
    if not tables or not is_tensor(output, FLOAT) or op(_maker(output)) not in _LINEAR:
        return False
    width = (shapes_of(model)[output] or (None,))[-1]
    return not isinstance(width, int) or width >= _MANY_TOKENS or width in tables


def _maker(value: ir.Value) -> ir.Node | None:
    """The last node that does more than move it, or add or multiply by a constant."""
    while (node := value.producer()) is not None:
        computed = [each for each in operands(node) if weight(each) is None]
        if op(node) == "If":
            value = attribute(node, "then_branch").outputs[value.index()]
        elif op(node) in MOVEMENT - {"Concat", "Where"} or op(node) == "Cast":
            value = operands(node)[0]
        elif op(node) in ("Add", "Div", "Mul") and len(computed) == 1:
            value = computed[0]
        else:
            break
    return node


def measured(
    measure: Measure, expected: Sequence[Any], actual: Sequence[Any], real: Sequence[np.ndarray | None]
) -> float | None:
    """Over all samples, less the rows of padding. None where the output is no such thing, or is lost."""
    pairs = list(zip(expected, actual, strict=True))
    if not all(isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape for a, b in pairs):
        return None
    if measure.axis is not None:
        widths = {each.shape[measure.axis] if each.ndim else 0 for each in expected}
        is_embedding = len(widths) == 1 and _NARROWEST <= max(widths) <= _WIDEST
        if not (is_embedding if measure.name == "cosine" else min(widths) > 1):
            return None
    with np.errstate(all="ignore"):
        scores = np.concatenate(list(_by_row(measure, pairs, real)))
    if not scores.size or np.isnan(scores).any():
        return None
    return float(scores.min().clip(-1, 1) if measure.name == "cosine" else scores.mean())


def _by_row(
    measure: Measure, pairs: Sequence[tuple[np.ndarray, np.ndarray]], real: Sequence[np.ndarray | None]
) -> Iterator[np.ndarray]:
    for (wanted, found), tokens in zip(pairs, real, strict=True):
        if measure.axis is None:
            scores, counted = wanted == found, np.ones(wanted.shape, bool)
        elif measure.name == "top1":
            same = wanted.argmax(measure.axis) == found.argmax(measure.axis)
            scores, counted = same & ~np.isnan(found).any(measure.axis), ~np.isnan(wanted).any(measure.axis)
        else:
            wanted, found = wanted.astype(np.float64), found.astype(np.float64)
            length, other = np.linalg.norm(wanted, axis=-1), np.linalg.norm(found, axis=-1)
            scores = np.where(other == 0, 0, (wanted * found).sum(-1) / (length * other))
            counted = np.isfinite(length) & (length > 0)
        if np.ndim(scores) == 2 and (rows := real_rows(tokens, (*scores.shape, 1))) is not None:
            counted = counted & rows[..., 0]
        yield np.ravel(scores)[np.ravel(counted)]
