"""Samples that push given tensors towards their bounds: the tokens, and the corners of a range, that best suit them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..analysis.bounds import Bounds
from ..analysis.flow import upstream
from ..analysis.tables import aligned_keys
from ..graph.nodes import op
from ..ops import NORMS
from ..runtime.cpu import Feed
from ..runtime.traits import weight_bytes
from .generate import InputRanges, with_keys

_MOST_AIMS, _MOST_SAMPLES = 256, 16
_MOST_READS = 1 << 35  # The bytes of the weights, times the tokens of all samples.


def aims_at(bounds: Bounds, suspects: Iterable[ir.Value]) -> list[np.ndarray]:
    """The directions that make the products largest from which these tensors come, back to the last norm."""
    values = list(suspects)
    makers = [node for value in values if (node := value.producer()) is not None]
    starts = [*values, *(each for node in makers for each in node.inputs)]
    nodes = dict.fromkeys([*makers, *upstream(starts, lambda node: op(node) not in NORMS)])
    return [aim for node in nodes for aim in bounds.aims.get(node, ()) if aim.any()][:_MOST_AIMS]


def aimed_samples(model: ir.Model, usual: Feed, aims: Sequence[np.ndarray], ranges: InputRanges) -> list[Feed]:
    """Changes of a sample that the model runs."""
    changed: dict[str, list[np.ndarray]] = {}
    for value in model.graph.inputs:
        if isinstance(contents := usual.get(str(value.name)), np.ndarray):
            found = _tokens(model, value, contents, aims, ranges) or _corners(value, contents, aims, ranges)
            changed |= {str(value.name): found} if found else {}
    return [
        usual | {name: np.array(each[index % len(each)], usual[name].dtype) for name, each in changed.items()}
        for index in range(max(map(len, changed.values()), default=0))
    ]


def _tokens(
    model: ir.Model, value: ir.Value, usual: np.ndarray, aims: Sequence[np.ndarray], ranges: InputRanges
) -> list[np.ndarray]:
    if not usual.size or not aims:
        return []
    count = int(np.clip(_MOST_READS // (max(weight_bytes(model), 1) * usual.size), 1, _MOST_SAMPLES))
    keys = aligned_keys(value, aims, count * usual.size)
    if ends := ranges.get(str(value.name)):
        keys = tuple(tuple(key for key in column if ends[0] <= float(key) <= ends[1]) for column in keys)
    if not any(keys):
        return []
    # Columns that share their keys share the work.
    step = len(keys) if len(set(keys)) > 1 else 1
    places, rows = np.arange(usual.size).reshape(-1, len(keys)) // step, usual.size // step
    return [with_keys(usual, keys, places + start) for start in range(0, max(map(len, keys)), rows)][:count]


def _corners(value: ir.Value, usual: np.ndarray, aims: Sequence[np.ndarray], ranges: InputRanges) -> list[np.ndarray]:
    if usual.dtype.kind != "f" or (ends := ranges.get(str(value.name))) is None:
        return []
    fitting = (aim for aim in aims if aim.shape == usual.shape[-1:])
    rows: list[Any] = [*ends, *(np.where(sign * aim > 0, ends[1], ends[0]) for aim in fitting for sign in (1, -1))]
    return [np.broadcast_to(row, usual.shape) for row in rows[:_MOST_SAMPLES]]
