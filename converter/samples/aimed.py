"""Samples that push given tensors towards their bounds: the tokens, and the corners of a range, that best suit them."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from ..analysis.bounds import Bounds
from ..analysis.flow import downstream, upstream
from ..analysis.tables import aligned_keys
from ..graph.nodes import attribute, op, operands, rank
from ..ops import NORMS, RESHAPES
from ..runtime.cpu import Feed
from ..runtime.traits import weight_bytes
from .generate import InputRanges, with_keys

_MOST_PRODUCTS, _MOST_AIMS, _MOST_SAMPLES = 64, 2048, 16
_MOST_READS = 1 << 35  # The bytes of the weights, times the tokens of all samples.


def aims_at(bounds: Bounds, suspects: Iterable[ir.Value]) -> list[np.ndarray]:
    """The directions that most enlarge the products before these tensors, back to the last norm. Best first."""
    values = list(suspects)
    makers = [node for value in values if (node := value.producer()) is not None]
    starts = [*values, *(each for node in makers for each in node.inputs)]
    nodes = dict.fromkeys([*makers, *upstream(starts, lambda node: op(node) not in NORMS)])
    products = [aims for node in nodes if (aims := bounds.aims.get(node))][:_MOST_PRODUCTS]
    ranks = zip_longest(*(aims(_MOST_AIMS // len(products)) for aims in products))
    return [aim for each in ranks for aim in each if aim is not None and aim.any()]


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
    shapes = {math.prod(usual.shape[axis:]): usual.shape[axis:] for axis in range(usual.ndim)}
    places = _places(value)
    parts = (aim[span] for aim in aims for width, span in places if width in (None, aim.size))
    fitting = (part.reshape(shapes[part.size]) for part in parts if part.size in shapes)
    rows: list[Any] = [*ends, *(np.where(sign * aim > 0, ends[1], ends[0]) for aim in fitting for sign in (1, -1))]
    return [np.broadcast_to(row, usual.shape) for row in rows[:_MOST_SAMPLES]]


def _places(value: ir.Value) -> list[tuple[int | None, slice]]:
    """Where an input may lie in a product's rows, by their width: it is all of them, or one part of a Concat."""
    forms = [value, *(node.outputs[0] for node in downstream([value], lambda node: op(node) in (*RESHAPES, "Cast")))]
    places: list[tuple[int | None, slice]] = [(None, slice(None))]
    for node, index in (use for form in forms for use in form.uses() if op(use.node) == "Concat"):
        sizes = [size for each in operands(node) if each.shape and isinstance(size := each.shape[-1], int)]
        if len(sizes) == len(node.inputs) and attribute(node, "axis") in (-1, (rank(node.outputs[0]) or 0) - 1):
            places.append((sum(sizes), slice(sum(sizes[:index]), sum(sizes[: index + 1]))))
    return places
